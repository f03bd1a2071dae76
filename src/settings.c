/*
 * settings.c
 *	  The mqstore.* configuration parameters.
 */
#include "postgres.h"

#include <limits.h>
#include <sys/statvfs.h>

#include "utils/guc.h"

#include "settings.h"
#include "store/layout.h"
#include "store/record.h"

int mq_flush_disk_type;
int mq_flush_interval_ms;
int mq_commitlog_file_mb;
int mq_consumequeue_file_entries;
int mq_index_slots;
int mq_index_entries;
int mq_retention_s;
int mq_max_retention_s;
int mq_erase_within_s;
int mq_restore_timeout_s;
int mq_max_size_mb;
int mq_min_free_disk_mb;
int mq_max_message_bytes;
int mq_max_pull_bytes;
int mq_max_pending;
int mq_shared_memory_mb;
int mq_max_handler_workers;
bool mq_skip_damaged;
bool mq_accept_store;
int mq_unknown_outcome;

typedef struct IntSetting
{
	const char *name;
	const char *description;
	int *variable;
	int initial;
	int min;
	int max;
	GucContext context;
	int unit;
} IntSetting;

static const IntSetting int_settings[] = {
	{"mqstore.flush_interval",
	 "Sets how often the worker starts writing the commitlog back.",
	 &mq_flush_interval_ms, 500, 1, 3600 * 1000, PGC_SIGHUP, GUC_UNIT_MS},
	{"mqstore.commitlog_file_size",
	 "Sets the size of a new store's commitlog files.", &mq_commitlog_file_mb,
	 1024, MQ_MIN_LOG_FILE_MB, MQ_MAX_LOG_FILE_MB, PGC_SIGHUP, GUC_UNIT_MB},
	{"mqstore.consumequeue_file_entries",
	 "Sets the number of entries in a new store's consumequeue files.",
	 &mq_consumequeue_file_entries, 300000, MQ_MIN_FILE_ENTRIES,
	 MQ_MAX_FILE_ENTRIES, PGC_SIGHUP, 0},
	{"mqstore.index_slots",
	 "Sets the number of hash slots in a new store's index files.",
	 &mq_index_slots, 5000000, MQ_MIN_INDEX_SLOTS, MQ_MAX_FILE_ENTRIES,
	 PGC_SIGHUP, 0},
	{"mqstore.index_entries",
	 "Sets the number of entries in a new store's index files.",
	 &mq_index_entries, 20000000, MQ_MIN_FILE_ENTRIES, MQ_MAX_FILE_ENTRIES,
	 PGC_SIGHUP, 0},
	{"mqstore.retention", "Sets how long messages are kept at least.",
	 &mq_retention_s, 72 * 3600, 1, INT_MAX, PGC_SIGHUP, GUC_UNIT_S},
	{"mqstore.max_retention",
	 "Sets how long unread messages are kept at most (-1 for no limit).",
	 &mq_max_retention_s, -1, -1, INT_MAX, PGC_SIGHUP, GUC_UNIT_S},
	{"mqstore.erase_within",
	 "Sets how long the bytes of a message that has gone may stay in the files.",
	 &mq_erase_within_s, 24 * 3600, 1, INT_MAX, PGC_SIGHUP, GUC_UNIT_S},
	{"mqstore.restore_timeout",
	 "Sets how long a restored topic keeps everything while it waits for the rest of its dump.",
	 &mq_restore_timeout_s, 72 * 3600, 1, INT_MAX, PGC_SIGHUP, GUC_UNIT_S},
	{"mqstore.max_size",
	 "Sets the store size past which sends are refused (-1 for no limit).",
	 &mq_max_size_mb, -1, -1, INT_MAX, PGC_SIGHUP, GUC_UNIT_MB},
	{"mqstore.max_message_size", "Sets the largest message body.",
	 &mq_max_message_bytes, 4 * 1024 * 1024, 1, MQ_MAX_BODY_BYTES, PGC_SUSET,
	 GUC_UNIT_BYTE},
	{"mqstore.max_pull_bytes", "Sets how many bytes one pull may return.",
	 &mq_max_pull_bytes, 64 * 1024 * 1024, 1, INT_MAX, PGC_USERSET,
	 GUC_UNIT_BYTE},
	{"mqstore.max_pending",
	 "Sets how many leased, retrying and dead messages a group may have.",
	 &mq_max_pending, 1000000, 1, 100000000, PGC_SUSET, 0},
	{"mqstore.max_handler_workers",
	 "Sets how many processes may run handlers (0 turns them off).",
	 &mq_max_handler_workers, 4, 0, 1024, PGC_SIGHUP, 0},
	{"mqstore.shared_memory",
	 "Sets the shared memory for topics, groups, consumers and pending messages.",
	 &mq_shared_memory_mb, 256, 1, 256 * 1024, PGC_POSTMASTER, GUC_UNIT_MB},
};

static const struct config_enum_entry flush_types[] = {
	{"sync_flush", MQ_SYNC_FLUSH, false},
	{"async_flush", MQ_ASYNC_FLUSH, false},
	{NULL, 0, false},
};

static const struct config_enum_entry assumptions[] = {
	{"error", MQ_ASSUME_NOTHING, false},
	{"aborted", MQ_ASSUME_ABORTED, false},
	{"committed", MQ_ASSUME_COMMITTED, false},
	{NULL, 0, false},
};

/* 2 GB, or on a small disk a tenth of it. */
static int
default_min_free_disk_mb(void)
{
	struct statvfs fs;

	if (statvfs(MQ_DIR, &fs) != 0 && statvfs(".", &fs) != 0)
		return 2048;
	return Min((uint64) fs.f_blocks * fs.f_frsize / 10 / MQ_MEGABYTE, 2048);
}

void
mq_define_settings(void)
{
	for (size_t i = 0; i < lengthof(int_settings); i++)
	{
		const IntSetting *s = &int_settings[i];

		DefineCustomIntVariable(s->name, s->description, NULL, s->variable,
								s->initial, s->min, s->max, s->context,
								s->unit, NULL, NULL, NULL);
	}
	DefineCustomIntVariable(
		"mqstore.min_free_disk",
		"Sets the free disk space below which sends are refused.", NULL,
		&mq_min_free_disk_mb, default_min_free_disk_mb(), 0, INT_MAX,
		PGC_SIGHUP, GUC_UNIT_MB, NULL, NULL, NULL);
	DefineCustomEnumVariable(
		"mqstore.flush_disk_type",
		"Sets whether a commit that wrote only to the store waits for the disk.",
		NULL, &mq_flush_disk_type, MQ_SYNC_FLUSH, flush_types, PGC_USERSET, 0,
		NULL, NULL, NULL);
	DefineCustomBoolVariable(
		"mqstore.accept_store",
		"Opens a message store that does not match its cluster.", NULL,
		&mq_accept_store, false, PGC_SIGHUP, 0, NULL, NULL, NULL);
	DefineCustomBoolVariable(
		"mqstore.skip_damaged",
		"Steps over damaged messages with a warning instead of an error.",
		NULL, &mq_skip_damaged, false, PGC_SUSET, 0, NULL, NULL, NULL);
	DefineCustomEnumVariable(
		"mqstore.unknown_outcome",
		"Sets what to assume of a transaction whose outcome is no longer known.",
		NULL, &mq_unknown_outcome, MQ_ASSUME_NOTHING, assumptions, PGC_SIGHUP,
		0, NULL, NULL, NULL);
	MarkGUCPrefixReserved("mqstore");
}

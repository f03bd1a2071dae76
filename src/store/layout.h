/*
 * layout.h
 *	  Where the store's files are, how large they get, and how a fault in one
 *	  is described.  docs/internals/file-format.md specifies their bytes.
 */
#ifndef MQ_LAYOUT_H
#define MQ_LAYOUT_H

#define MQ_DIR "mqstore"
#define MQ_COMMITLOG_DIR MQ_DIR "/commitlog"
#define MQ_QUEUE_DIR MQ_DIR "/consumequeue"
#define MQ_INDEX_DIR MQ_DIR "/index"
#define MQ_ARCHIVE_DIR MQ_DIR "/archive"
#define MQ_CONFIG_DIR MQ_DIR "/config"
#define MQ_CHECKPOINT_FILE MQ_DIR "/checkpoint"
#define MQ_RESERVE_FILE MQ_DIR "/ballast"
#define MQ_SPARE_FILE MQ_DIR "/spare"
#define MQ_ABORT_FILE MQ_DIR "/abort"

/* pg_basebackup refuses a path of more than 99 bytes. */
#define MQ_PATH_SIZE 100
#define MQ_TOPIC_PREFIX_BYTES 16
#define MQ_TOPIC_DIR_SIZE 56

#define MQ_MAX_QUEUES 1024

/* Each topic also has three internal queues, with negative numbers. */
#define MQ_DELAYED_QUEUE (-1)
#define MQ_PREPARED_QUEUE (-2)
#define MQ_PENDING_QUEUE (-3)
#define MQ_FIRST_QUEUE MQ_PENDING_QUEUE
#define MQ_INTERNAL_QUEUES 3

#define MQ_MIN_LOG_FILE_MB 1
#define MQ_MAX_LOG_FILE_MB 2048
#define MQ_MIN_INDEX_SLOTS 16
#define MQ_MIN_FILE_ENTRIES 100
#define MQ_MAX_FILE_ENTRIES 100000000

/* Keeps arithmetic on stored positions and offsets from overflowing. */
#define MQ_MAX_COUNTER (INT64CONST(1) << 58)

/* Fixed when the store is created. */
typedef struct MqGeometry
{
	uint32 log_file_size;
	uint32 queue_file_entries;
	uint32 index_slots;
	uint32 index_entries;
} MqGeometry;

extern const MqGeometry *mq_geometry;

typedef struct MqDamage
{
	char path[MQ_PATH_SIZE];
	uint64 offset;
	const char *problem;
} MqDamage;

extern bool mq_avoid_temp_prefix(char *name);
extern const char *mq_linked_path(const char *data_directory);
extern void mq_damage_set(MqDamage *damage, const char *path, uint64 offset,
						  const char *problem);
extern void mq_damage_report(int elevel, const MqDamage *damage);

#endif

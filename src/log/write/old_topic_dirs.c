/*
 * old_topic_dirs.c
 *	  Getting a topic's directory out of a name that backups skip.
 *
 * Format 1 let a directory be named like the server's temporary files.  The
 * worker renames it after the conversion and makes a mark, and redo follows
 * that mark.  The files are never renamed back: an older MARK, replayed after
 * a crash or from a backup, finds them under the new name.  A store of
 * format 1 has no archive, whose directories have the same names.
 */
#include "postgres.h"

#include "storage/fd.h"

#include "fault.h"
#include "log/write/old_topic_dirs.h"
#include "store/files/directory.h"
#include "store/files/mapped_file.h"

typedef struct Names
{
	char mended[MQ_TOPIC_DIR_SIZE];
	char old_path[MQ_PATH_SIZE];
	char new_path[MQ_PATH_SIZE];
} Names;

/* False if the name is good as it is. */
static bool
find_names(const char *dir, Names *names)
{
	strlcpy(names->mended, dir, sizeof(names->mended));
	if (!mq_avoid_temp_prefix(names->mended))
		return false;
	snprintf(names->old_path, MQ_PATH_SIZE, MQ_QUEUE_DIR "/%s", dir);
	snprintf(names->new_path, MQ_PATH_SIZE, MQ_QUEUE_DIR "/%s", names->mended);
	return true;
}

bool
mq_is_same_topic_dir(const char *a, const char *b)
{
	Names left;
	Names right;

	(void) find_names(a, &left);
	(void) find_names(b, &right);
	return strcmp(left.mended, right.mended) == 0;
}

/* For the writer.  Readers see one byte of the name change. */
static void
move(MqTopic *topic, const Names *names)
{
	/* What is due for a sync is known by its path. */
	mq_file_sync_all();
	MQ_FAULT("rename_before");
	if (!mq_path_exists(names->new_path) &&
		rename(names->old_path, names->new_path) != 0 && errno != ENOENT)
		ereport(ERROR, (errcode_for_file_access(),
						errmsg("could not rename file \"%s\" to \"%s\": %m",
							   names->old_path, names->new_path)));
	MQ_FAULT("rename_after");
	memcpy(topic->dir, names->mended, strlen(names->mended));
	mq_sync_later(MQ_QUEUE_DIR);
	mq_announce_file_changes();
	mq_notice_file_changes();
}

/* Give a topic the directory that an image names, unless it has moved on. */
void
mq_topic_dir_restore(MqTopic *topic, const char *named)
{
	Names names;

	if (!find_names(topic->dir, &names))
		return;
	if (strcmp(named, names.mended) == 0)
		move(topic, &names);
	else if (mq_path_exists(names.new_path))
		memcpy(topic->dir, names.mended, strlen(names.mended));
}

/* For the worker, before it opens the store.  True if a mark must follow. */
bool
mq_topic_dirs_convert(void)
{
	bool any = false;

	mq_foreach_topic(topic)
	{
		Names names;

		if (!find_names(topic->dir, &names))
			continue;
		move(topic, &names);
		any = true;
	}
	return any;
}

/*
 * checkpoint.c
 *	  The checkpoint file and the abort file.
 *
 * After a clean stop the checkpoint file is the only record of the groups'
 * bookmarks, so it has a twin.  A twin that cannot be brought up to date is
 * removed: an old one would pass for the truth.
 */
#include "postgres.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "storage/fd.h"
#include "utils/memutils.h"

#include "fault.h"
#include "store/checkpoint.h"
#include "store/files/directory.h"
#include "yield.h"

#define TWIN_FILE MQ_CHECKPOINT_FILE ".bak"

/* The next checkpoint is written here; it holds the space for a full disk. */
#define NEXT_FILE MQ_CHECKPOINT_FILE ".next"
#define SPARE_BYTES 16384

static const char *const copies[MQ_CHECKPOINT_COPIES] = {MQ_CHECKPOINT_FILE,
														 TWIN_FILE};

bool
mq_store_exists(void)
{
	return mq_path_exists(copies[0]) || mq_path_exists(copies[1]) ||
		   mq_path_exists(MQ_COMMITLOG_DIR) || mq_path_exists(MQ_ARCHIVE_DIR);
}

/*
 * Read the checkpoint file (copy 0) or its twin, in the current format.  NULL,
 * with *damage set, if it cannot be used.
 */
const MqImage *
mq_checkpoint_read(int copy, MqDamage *damage)
{
	int fd = OpenTransientFile(copies[copy], O_RDONLY);
	const char *problem = "the file cannot be read";
	const MqImage *image = NULL;
	struct stat st;

	if (fd < 0 && errno == ENOENT)
		problem = "the file is missing";
	else if (fd >= 0 && fstat(fd, &st) == 0 && AllocSizeIsValid(st.st_size))
	{
		MqImage *stored = palloc(st.st_size);

		if (read(fd, stored, st.st_size) == st.st_size)
			image = mq_image_decode(stored, st.st_size, &problem);
		if (image != stored)
			pfree(stored);
	}
	if (fd >= 0)
		(void) CloseTransientFile(fd);
	if (!image)
		mq_damage_set(damage, copies[copy], 0, problem);
	return image;
}

static bool
replace(const char *path, const MqImage *image, int elevel)
{
	if (!mq_write_whole_file(NEXT_FILE, image, image->size, elevel))
		return false;
	mq_yield();
	MQ_FAULT("checkpoint_before_rename");
	if (MQ_FAULT_SKIPS("sync"))
		return rename(NEXT_FILE, path) == 0;
	return durable_rename(NEXT_FILE, path, elevel) == 0;
}

/*
 * For the writer, once the image's MARK is flushed.  Yields.  A crash leaves
 * each copy whole, old or new, and the first never older than its twin.
 */
bool
mq_checkpoint_write(const MqImage *image, int elevel)
{
	bool written;

	mq_prepare_directory_of(MQ_CHECKPOINT_FILE);
	written = replace(copies[0], image, elevel);
	if (written && !replace(copies[1], image, LOG))
		(void) durable_unlink(copies[1], DEBUG1);
	if (written)
		(void) mq_preallocate(NEXT_FILE,
							  image->size + image->size / 2 + SPARE_BYTES);
	return written;
}

/* Leave files that no later start can take for a sound or an empty store. */
void
mq_checkpoint_invalidate(void)
{
	mq_prepare_directory_of(MQ_CHECKPOINT_FILE);
	for (int i = 0; i < MQ_CHECKPOINT_COPIES; i++)
		if (mq_write_whole_file(copies[i], "", 0, WARNING))
			mq_sync_now(copies[i]);
}

/*
 * Note that the files may disagree with the checkpoint file.  Redo repairs the
 * store even without that note, so a failure is only logged.
 */
void
mq_abort_file_create(void)
{
	mq_prepare_directory_of(MQ_ABORT_FILE);
	(void) mq_write_whole_file(MQ_ABORT_FILE, "", 0, LOG);
}

void
mq_abort_file_remove(void)
{
	(void) durable_unlink(MQ_ABORT_FILE, DEBUG1);
}

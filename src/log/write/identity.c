/*
 * identity.c
 *	  Making sure that the store is this cluster's, as of this moment.
 *
 * A store that is older than its cluster has lost messages and delivers others
 * again, and nothing in it shows that.  So every mark gives the store a new
 * identity, which goes into the image and into a file outside the store, and
 * at a start the two must agree.
 *
 * A backup copies them at different times, so there the WAL decides instead:
 * the store must be as new as the first MARK, and recovery must get as far as
 * the store was.
 *
 * A store that is refused is not changed.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "common/controldata_utils.h"
#include "common/pg_prng.h"
#include "miscadmin.h"

#include "fault.h"
#include "log/write/identity.h"
#include "settings.h"
#include "shared/shared.h"
#include "store/checkpoint.h"
#include "store/files/directory.h"
#include "store/identity_file.h"

/* Whether this process, a worker, has made a mark. */
static bool has_marked;

static uint64
random_id(void)
{
	return pg_prng_uint64(&pg_global_prng_state) | 1;
}

/* Whether recovery from a backup or pg_rewind has yet to become consistent. */
static bool
is_restoring_backup(void)
{
	bool is_sound;
	ControlFileData *control;
	bool result;

	if (!RecoveryInProgress())
		return false;
	control = get_controlfile(DataDir, &is_sound);
	result = is_sound && control->backupStartPoint != InvalidXLogRecPtr;
	pfree(control);
	return result;
}

static bool
are_strangers(MqIdentity a, MqIdentity b)
{
	return a.cluster != 0 && b.cluster != 0 && a.cluster != b.cluster;
}

static MqRefusal
compare(const MqIdentityFile *file, MqIdentity store)
{
	if (are_strangers(store, file->next))
		return MQ_STORE_FOREIGN;
	if (mq_shared->lineage.is_backup)
		return MQ_NOT_REFUSED;
	if (mq_identity_file_names(file, store))
		return file->due > store.generation && !RecoveryInProgress() ?
				   MQ_STORE_NEWER :
				   MQ_NOT_REFUSED;
	if (file->next.cluster == 0 || store.generation == file->next.generation)
		return MQ_STORE_FOREIGN;
	return store.generation < file->next.generation ? MQ_STORE_OLDER :
													  MQ_STORE_NEWER;
}

/* Leave a gap in the generations, at which a standby closes its own store. */
static void
break_lineage(MqIdentity store)
{
	MqLineage *lineage = &mq_shared->lineage;
	uint64 newest = Max(Max(lineage->saved.generation, store.generation),
						lineage->due);

	lineage->current = (MqIdentity){.cluster = lineage->saved.cluster,
									.generation = newest + 2,
									.nonce = random_id()};
	if (lineage->current.cluster == 0)
		lineage->current.cluster = random_id();
	lineage->is_broken = true;
}

static bool
refuse(MqRefusal refusal)
{
	mq_shared->lineage.refusal = refusal;
	mq_report_refusal(WARNING);
	return false;
}

/* Whether mqstore.accept_store opens the store that has been refused. */
bool
mq_identity_may_be_accepted(void)
{
	return mq_accept_store && mq_shared->lineage.refusal != MQ_STORE_MISSING &&
		   !RecoveryInProgress();
}

/*
 * Whether the store may be loaded.  The image is that of its checkpoint file,
 * or NULL if there is none that can be read.
 */
bool
mq_identity_admit(const MqImage *image)
{
	MqLineage *lineage = &mq_shared->lineage;
	MqIdentityFile file;
	bool is_damaged = !mq_identity_file_read(MQ_IDENTITY_PATH, &file) &&
					  mq_path_exists(MQ_IDENTITY_PATH);
	MqIdentity store;

	*lineage = (MqLineage){.saved = file.next,
						   .due = file.due,
						   .has_topics = file.has_topics || is_damaged,
						   .is_backup = is_restoring_backup()};

	/* Without topics nothing is lost.  pg_upgrade may have left a part. */
	if (!image)
		return !lineage->has_topics ||
			   (mq_store_exists() && file.upgrading_to == 0) ||
			   refuse(MQ_STORE_MISSING);

	store = mq_image_identity(image);
	if (is_damaged)
		ereport(LOG,
				(errmsg("file \"%s\" is damaged, and will be written again",
						MQ_IDENTITY_PATH)));
	else
		lineage->refusal = compare(&file, store);

	if (lineage->refusal == MQ_NOT_REFUSED)
	{
		lineage->current = lineage->saved = store;
		if (lineage->is_backup)
			lineage->due = Max(lineage->due, store.generation);
		return true;
	}
	if (!mq_identity_may_be_accepted())
		return refuse(lineage->refusal);
	ereport(
		WARNING,
		(errmsg("%s, and is opened as it is", mq_refusal_message()),
		 errdetail("Messages may be missing, or be delivered again."),
		 errhint(
			 "Turn \"mqstore.accept_store\" off again, and make each standby anew from a base backup.")));
	lineage->refusal = MQ_NOT_REFUSED;
	break_lineage(store);
	return true;
}

/*
 * For crash recovery, which has WAL for a store that is not there.  The file
 * only knows of topics up to the last mark, and the first may have come since.
 */
void
mq_identity_miss_store(void)
{
	MqIdentityFile file;

	/* Until a checkpoint file has been written, the WAL has the whole store. */
	if (!mq_identity_file_read(MQ_IDENTITY_PATH, &file) ||
		file.previous.cluster == 0)
		return;

	/* Later starts will not see that WAL. */
	file.has_topics = mq_shared->lineage.has_topics = true;
	(void) mq_identity_file_write(MQ_IDENTITY_PATH, &file, ERROR);
	(void) refuse(MQ_STORE_MISSING);
	mq_set_state(MQ_REFUSED);
}

/* For the worker, as it makes an empty store. */
void
mq_identity_begin_store(void)
{
	if (mq_path_exists(MQ_IDENTITY_PATH))
		break_lineage((MqIdentity){0});
}

/*
 * For a new MARK.  It counts on from the checkpoint file, which is therefore
 * never more than one behind, however often writing it fails.
 */
void
mq_identity_advance(void)
{
	MqLineage *lineage = &mq_shared->lineage;

	if (lineage->current.cluster == 0)
		lineage->current.cluster = random_id();
	if (lineage->current.generation > lineage->saved.generation)
		lineage->current.retried = lineage->current.generation;
	lineage->current.generation = lineage->saved.generation + 1;
	lineage->current.nonce = random_id();
	if (!has_marked)
		lineage->current.opened = lineage->current.generation;
	has_marked = true;
}

static bool
write_file(MqIdentity next, bool has_topics, int elevel)
{
	MqIdentityFile file = {.has_topics = has_topics,
						   .previous = mq_shared->lineage.saved,
						   .next = next,
						   .due = mq_shared->lineage.due};

	/*
	 * An earlier release's store has no identity, and needs no file for that.
	 */
	if (next.cluster == 0 && !mq_path_exists(MQ_IDENTITY_PATH))
		return true;
	mq_identity_file_claim(&file);
	return mq_identity_file_write(MQ_IDENTITY_PATH, &file, elevel);
}

/* Replace the checkpoint file; see mq_checkpoint_write(). */
bool
mq_identity_save(const MqImage *image, int elevel)
{
	MqLineage *lineage = &mq_shared->lineage;
	MqIdentity next = mq_image_identity(image);

	/* 1. Allow both, since a crash may leave either. */
	if (!write_file(next, lineage->has_topics || image->topics > 0, elevel))
		return false;
	MQ_FAULT("identity_both");

	/* 2. Replace it. */
	if (!mq_checkpoint_write(image, elevel))
		return false;
	lineage->saved = next;
	lineage->has_topics = image->topics > 0;
	if (next.generation >= lineage->due)
		lineage->due = 0;
	MQ_FAULT("identity_before_last");

	/* 3. From here on, a copy of the store that was made before is too old. */
	return write_file(next, lineage->has_topics, elevel);
}

/*
 * For the first MARK of a backup, whose store is one mark behind it.  The WAL
 * between the two is not replayed, so the files must be whole without it.  A
 * backup's checkpoint waits for its mark, and only these leave such a store.
 */
static bool
may_be_one_behind(const MqImage *image)
{
	MqIdentity mark = mq_image_identity(image);
	MqIdentityFile file;

	/* The worker was away, and nothing has happened since its last mark. */
	if (mark.opened == mark.generation &&
		image->log_end == mq_get(&mq_shared->applied))
		return true;

	/* The mark synced the files, but could not replace the checkpoint file. */
	return !mq_identity_file_read(MQ_IDENTITY_PATH, &file) ||
		   mq_identity_file_names(&file, mq_shared->lineage.current) ||
		   file.next.retried >= mark.generation;
}

static bool
is_too_old_for(const MqImage *image, bool is_first)
{
	uint64 wanted = mq_image_identity(image).generation;
	uint64 present = mq_shared->lineage.current.generation;

	if (wanted == present + 1 && is_first && mq_shared->lineage.is_backup)
		return !may_be_one_behind(image);
	return wanted > present + 1;
}

/*
 * Whether a MARK may be replayed, which takes the files for durable up to it.
 * If not, the cluster goes on without the store, and is then ahead of it.
 */
bool
mq_identity_admit_mark(const MqImage *image, bool is_first)
{
	MqLineage *lineage = &mq_shared->lineage;
	MqIdentity mark = mq_image_identity(image);
	MqState state = mq_state();
	MqRefusal refusal = MQ_NOT_REFUSED;

	/* A store begins with an empty MARK.  A damaged one has no identity. */
	if (state == MQ_REFUSED)
		refusal = image->log_end == 0 && !mq_store_exists() ? MQ_NOT_REFUSED :
															  lineage->refusal;
	else if (image->log_end == 0 || state == MQ_DAMAGED)
		refusal = MQ_NOT_REFUSED;
	else if (state == MQ_ABSENT)
		refusal = MQ_STORE_MISSING;
	else if (are_strangers(mark, lineage->current))
		refusal = MQ_STORE_FOREIGN;
	else if (is_too_old_for(image, is_first))
		refusal = MQ_STORE_OLDER;

	if (refusal == MQ_NOT_REFUSED)
	{
		lineage->refusal = MQ_NOT_REFUSED;
		lineage->current = mark;
		return true;
	}
	if (state != MQ_REFUSED)
		(void) refuse(refusal);
	mq_set_state(MQ_REFUSED);

	/*
	 * No store has this identity, so none that is put back is taken for whole.
	 */
	lineage->saved = (MqIdentity){.cluster = mark.cluster != 0 ? mark.cluster :
																 random_id(),
								  .generation = mark.generation + 1};
	(void) write_file(lineage->saved, true, ERROR);
	return false;
}

/* A store from after the end of recovery has lost what was consumed since. */
void
mq_identity_end_recovery(void)
{
	if (mq_state() != MQ_RECOVERING ||
		mq_shared->lineage.due <= mq_shared->lineage.current.generation)
		return;
	(void) refuse(MQ_STORE_NEWER);
	mq_set_state(MQ_REFUSED);
}

/* Whether there is no store, because it is lost or was never created. */
bool
mq_store_is_missing(void)
{
	return mq_state() == MQ_ABSENT ||
		   (mq_state() == MQ_REFUSED &&
			mq_shared->lineage.refusal == MQ_STORE_MISSING);
}

const char *
mq_refusal_message(void)
{
	switch (mq_shared->lineage.refusal)
	{
		case MQ_STORE_MISSING:
			return "the message store is missing";
		case MQ_STORE_OLDER:
			return "the message store is older than its cluster";
		case MQ_STORE_NEWER:
			return "the message store is newer than its cluster";
		default:
			return "the message store belongs to another cluster";
	}
}

static const char *
remedy(void)
{
	MqIdentityFile file;

	if (RecoveryInProgress())
		return "Put the right directory in place and restart the server, or make this standby anew from a base backup.";
	if (mq_shared->lineage.refusal != MQ_STORE_MISSING)
		return "Put the right directory in place and restart the server. To go on with this one as it is, turn on \"mqstore.accept_store\".";
	(void) mq_identity_file_read(MQ_IDENTITY_PATH, &file);
	if (file.upgrading_to != 0)
		return psprintf(
			"pg_upgrade did not finish. Go back to the cluster in \"%s\", and run it again.",
			file.data_directory);
	return psprintf(
		"Stop the server and bring the directory here from %s. To go on with empty topics instead, call mq_rebuild().",
		file.data_directory[0] && strcmp(file.data_directory, DataDir) != 0 ?
			psprintf("\"%s\"", file.data_directory) :
			"where it is, such as a volume that is not mounted or the data directory before pg_upgrade");
}

void
mq_report_refusal(int elevel)
{
	const char *hint = remedy();

	ereport(
		elevel,
		(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
		 errmsg("%s", mq_refusal_message()),
		 errdetail(
			 "Directory \"%s\" does not hold the store that file \"%s\" names. Topics are closed, and tables work.",
			 MQ_DIR, MQ_IDENTITY_PATH),
		 errhint("%s", hint)));
}

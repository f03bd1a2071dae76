/*
 * state.c
 *	  Between the state in shared memory and its image.
 *
 * An image may hold bookmarks that backends have published and no verdict has
 * repeated yet.  That is safe: their commit records precede the MARK.
 */
#include "postgres.h"

#include "utils/timestamp.h"

#include "group/subscriber_image.h"
#include "log/undecided.h"
#include "log/write/apply.h"
#include "log/write/archive_state.h"
#include "log/write/identity.h"
#include "log/write/indexer.h"
#include "log/write/old_topic_dirs.h"
#include "log/write/state.h"
#include "log/xact_status.h"
#include "shared/key_floors.h"
#include "shared/log_extent.h"
#include "shared/removal_set.h"
#include "shared/store_clock.h"
#include "shared/time_runs.h"
#include "shared/topic.h"
#include "shared/usage.h"
#include "shared/verdicts.h"
#include "store/checkpoint.h"
#include "store/files/directory.h"

#define append_struct(buffer, value) \
	appendBinaryStringInfo(buffer, (const char *) &(value), sizeof(value))

static void
capture_topic(StringInfo buffer, MqTopic *topic)
{
	MqTopicImage image = {.id = topic->id, .head = topic->head};
	int start = mq_section_begin(buffer, MQ_SECTION_TOPIC);
	int image_at = buffer->len;
	Oid owner = topic->subscribers.owner;

	memcpy(image.dir, topic->dir, sizeof(image.dir));
	append_struct(buffer, image);

	mq_foreach_queue(q, topic)
	{
		MqQueueImage queue = {mq_queue_min(topic, q), mq_queue_next(topic, q),
							  mq_queue(topic, q)->messages,
							  mq_queue(topic, q)->bytes};

		append_struct(buffer, queue);
	}
	mq_archive_capture(buffer, topic);
	mq_time_runs_capture(buffer, topic);
	if (OidIsValid(owner))
		mq_section_add(buffer, MQ_SECTION_OWNER, &owner, sizeof(owner));
	image.subscribers = mq_subscribers_capture(&topic->subscribers, buffer);
	memcpy(buffer->data + image_at, &image, sizeof(image));
	mq_section_end(buffer, start);
}

/* The state at "applied".  For the writer only. */
MqImage *
mq_state_capture(void)
{
	MqImage image = {.geometry = mq_shared->geometry,
					 .log_start = mq_get(&mq_shared->log_start),
					 .log_end = mq_get(&mq_shared->applied),
					 .decided = mq_get(&mq_shared->decided),
					 .last_stored_at = mq_shared->last_stored_at,
					 .flushed_at = GetCurrentTimestamp(),
					 .indexed_at = mq_indexer_time(),
					 .next_topic_id = mq_shared->next_topic_id};
	StringInfoData buffer;

	initStringInfo(&buffer);
	append_struct(&buffer, image);
	mq_section_add(&buffer, MQ_SECTION_IDENTITY, &mq_shared->lineage.current,
				   sizeof(MqIdentity));
	mq_log_extent_capture(&buffer);
	mq_usage_capture(&buffer);
	mq_clock_capture(&buffer);
	mq_verdicts_capture(&buffer);
	if (mq_shared->format != MQ_FORMAT_VERSION)
		mq_section_add(&buffer, MQ_SECTION_OLD_FORMAT, &mq_shared->format,
					   sizeof(uint32));
	if (mq_shared->index_is_invalid)
		mq_section_add(&buffer, MQ_SECTION_REINDEX, &image.log_end,
					   sizeof(uint64));
	mq_foreach_topic(topic)
	{
		capture_topic(&buffer, topic);
		((MqImage *) buffer.data)->topics++;
	}
	return mq_image_seal(&buffer);
}

static void
restore_topic(MqTopic *topic, const MqTopicImage *image,
			  TimestampTz last_stored_at)
{
	const Oid *owner = mq_section_find(mq_topic_sections(image),
									   MQ_SECTION_OWNER);

	LWLockAcquire(&topic->lock, LW_EXCLUSIVE);
	topic->head = image->head;
	mq_archive_restore(topic, image);
	mq_foreach_queue(q, topic)
	{
		const MqQueueImage *from = mq_image_queue(image, q);
		MqQueue *queue = mq_queue(topic, q);

		mq_publish(&queue->min_offset, from->min_offset);
		mq_publish(&queue->next_offset, from->next_offset);
		queue->messages = from->messages;
		queue->bytes = from->bytes;
	}
	mq_time_runs_restore(topic, image, last_stored_at);
	LWLockRelease(&topic->lock);
	if (owner)
		mq_topic_note_owner(topic, *owner);
	mq_subscribers_restore(&topic->subscribers, image);
}

static bool
is_same_topic(const MqTopic *topic, const MqTopicImage *image)
{
	return image && image->id == topic->id &&
		   image->head.queues == topic->head.queues &&
		   mq_is_same_topic_dir(image->dir, topic->dir);
}

static void
drop_other_topics(const MqImage *image)
{
	MqSections sections = mq_image_sections(image);
	const MqTopicImage *wanted = mq_section_find(sections, MQ_SECTION_TOPIC);
	List *others = NIL;

	mq_foreach_topic(topic)
	{
		while (wanted && wanted->id < topic->id)
			wanted = mq_section_next(sections, MQ_SECTION_TOPIC, wanted);
		if (!is_same_topic(topic, wanted))
			others = lappend(others, topic);
	}

	/*
	 * Drop them after the walk, which would otherwise sort the list again for
	 * each.
	 */
	for (; others != NIL; others = list_delete_last(others))
		mq_topic_drop(llast(others));
}

static void
find_newest_xid(const MqRecord *record, void *newest)
{
	*(uint64 *) newest = Max(*(uint64 *) newest, record->xid);
}

/*
 * A standby's snapshot can be older than a commit whose records came before the
 * image, and so are never applied here.  A dump must look for what they changed.
 */
static void
assume_undecided_changes(void)
{
	uint64 newest = 0;

	mq_each_undecided(find_newest_xid, &newest);
	mq_foreach_topic(topic)
		mq_topic_note_changer(topic, newest, true);
}

/*
 * Replace the state in shared memory by an image.  Topics that stay are
 * changed in place, since a standby has readers.
 */
void
mq_state_restore(const MqImage *image)
{
	const uint32 *old_format = mq_section_find(mq_image_sections(image),
											   MQ_SECTION_OLD_FORMAT);
	bool is_continued = mq_get(&mq_shared->applied) == image->log_end;

	mq_shared->format = old_format ? *old_format : MQ_FORMAT_VERSION;
	mq_shared->geometry = image->geometry;
	drop_other_topics(image);
	(void) mq_topic_after(0); /* so that mq_topic_pinned() forgets them */
	mq_topics_free_dropped(); /* the area need not hold both states */

	/* Adding only after all lookups keeps them from sorting each time. */
	mq_foreach_topic_image(from, image)
	{
		MqTopic *topic = mq_topic_pinned(from->id);

		if (!topic || !is_same_topic(topic, from))
			topic = mq_topic_add(from->id, &from->head, from->dir);
		mq_topic_dir_restore(topic, from->dir);
		restore_topic(topic, from, image->last_stored_at);
	}

	mq_usage_restore(image);
	mq_shared->next_topic_id = image->next_topic_id;
	mq_clock_restore(image);
	mq_log_extent_restore(image);
	mq_verdicts_restore(image);
	mq_publish(&mq_shared->steps_end, 0);
	mq_publish(&mq_shared->applied, image->log_end);
	mq_apply_restart();
	if (!is_continued)
		assume_undecided_changes();
	mq_key_floors_clear();
}

/*
 * Read the checkpoint file, or its twin if it is damaged.  One from a newer
 * version is not damaged, and a twin that we can read would be out of date.
 */
static const MqImage *
read_checkpoint(void)
{
	MqDamage *damage = &mq_shared->damage;
	const MqImage *image = mq_checkpoint_read(0, damage);
	MqDamage twin;

	if (!image && damage->problem != mq_newer_format)
	{
		mq_damage_report(LOG, damage);
		image = mq_checkpoint_read(1, &twin);
		if (!image && twin.problem == mq_newer_format)
			*damage = twin;
	}
	return image;
}

/* Whether the store is closed only because this library is too old for it. */
bool
mq_store_is_newer(void)
{
	return mq_state() == MQ_DAMAGED &&
		   mq_shared->damage.problem == mq_newer_format;
}

void
mq_report_newer_store(int elevel)
{
	ereport(elevel,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 errmsg("file \"%s\" was written by a newer version of mqstore",
					mq_shared->damage.path),
			 errdetail(
				 "This is version %s. The message store has not been changed.",
				 MQ_VERSION),
			 errhint("Upgrade mqstore on this server, and start it again.")));
}

static MqState
load_checkpoint(void)
{
	bool exists = mq_store_exists();
	const MqImage *image;

	mq_find_oldest_outcome();
	mq_shared->format = MQ_FORMAT_VERSION;
	image = exists ? read_checkpoint() : NULL;
	if (exists && !image && mq_shared->damage.problem == mq_newer_format)
		mq_report_newer_store(LOG);
	if (!mq_identity_admit(image))
		return MQ_REFUSED;
	if (!image)
		return exists ? MQ_DAMAGED : MQ_ABSENT;

	mq_state_restore(image);
	mq_publish(&mq_shared->flushed, image->log_end);
	mq_publish(&mq_shared->trusted, image->log_end);
	mq_removals_load(image->decided, image->log_end);
	if (mq_section_find(mq_image_sections(image), MQ_SECTION_REINDEX))
		mq_indexer_invalidate();
	pfree(unconstify(MqImage *, image));
	mq_indexer_load();
	mq_shared->needs_repair = mq_path_exists(MQ_ABORT_FILE);
	if (mq_shared->needs_repair)
		ereport(LOG, (errmsg("mqstore was not shut down cleanly"),
					  errdetail("File \"%s\" exists.", MQ_ABORT_FILE)));
	return MQ_RECOVERING;
}

static bool
needs_loading(void)
{
	MqState state = mq_state();

	return state == MQ_UNLOADED ||
		   (state == MQ_REFUSED && mq_identity_may_be_accepted());
}

/* Attach to shared memory, and load the checkpoint file if nobody has. */
void
mq_state_load(void)
{
	mq_area_attach();
	if (likely(!needs_loading()))
		return;
	LWLockAcquire(&mq_shared->load_lock, LW_EXCLUSIVE);
	if (needs_loading())
		mq_set_state(load_checkpoint());
	LWLockRelease(&mq_shared->load_lock);
}

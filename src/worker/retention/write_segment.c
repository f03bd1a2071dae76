/*
 * write_segment.c
 *	  Writing one new segment, from the commitlog or from older segments.
 *
 * Archiving, merging, and dropping what has gone are all this:
 *
 * 1. Read the messages that are left, in order of position, and write them.
 * 2. If segments are replaced, copy forward the pending messages that only
 *	  they still have.  That is also tried first, in case it is blocked.
 * 3. In one slice, repeat in it the tombstones made meanwhile, and publish.
 *
 * One segment is written at a time.  A crash or an ERROR before the end leaves
 * a file that no list names, and a later mark deletes it.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "clock.h"
#include "fault.h"
#include "log/read/archive.h"
#include "log/read/block_cache.h"
#include "log/ring.h"
#include "log/write/upkeep.h"
#include "shared/usage.h"
#include "store/segment_builder.h"
#include "worker/retention/relocate.h"
#include "worker/retention/walk.h"
#include "worker/retention/write_segment.h"
#include "worker/space.h"
#include "yield.h"

#define OUTPUT_BYTES (256 * 1024)
#define STEPS_PER_LOOK 16

typedef enum Phase
{
	RELOCATE_FIRST,
	COPY,
	FINISH,
	RELOCATE_LAST,
	PUBLISH
} Phase;

typedef struct SegmentJob
{
	const void *owner;
	uint32 topic;
	Phase phase;

	/* The segments that it replaces, and their positions; or none. */
	uint64 first;
	uint64 count;
	MqRelocation relocation;
	bool damage_is_final;

	MqWalk *walk;
	int64 *starts;
	MqHandover *handovers; /* what has been copied of each queue */
	int64 *ends;
	uint64 tombstone_version; /* the topic's, when it began */
	bool is_cut;
	MqRecord last; /* has the position and time of the last message */

	MqBuilder *builder; /* NULL until there is a message */
	StringInfoData output;
	uint64 written;
} SegmentJob;

static MemoryContext context;
static SegmentJob *job;

/* When files last became garbage, if no mark has been asked for since. */
static MqInstant left_files_at;

bool
mq_segment_job_is_free(void)
{
	return job == NULL;
}

bool
mq_segment_job_is_for(const void *owner)
{
	return job && job->owner == owner;
}

/* Whether files have waited for a mark since before a time.  Says so once. */
bool
mq_segment_job_has_left_files(MqInstant before)
{
	bool is_time = left_files_at != 0 && left_files_at <= before;

	if (is_time)
		left_files_at = 0;
	return is_time;
}

static void
end(bool has_left_files)
{
	if (has_left_files && left_files_at == 0)
		left_files_at = mq_instant();
	job = NULL;
	if (context)
		MemoryContextReset(context);
	mq_archive_release();
}

/* Also for what an earlier worker left. */
void
mq_segment_job_cancel(void)
{
	bool has_written = mq_shared->upkeep.settled_file !=
					   mq_shared->upkeep.last_file;

	mq_upkeep_abandon();
	end(has_written);
}

static const MqList *
list_of(MqTopic *topic)
{
	MqDamage damage;
	const MqList *list = mq_archive_list(topic, &damage);

	if (!list)
		mq_damage_report(ERROR, &damage);
	return list;
}

static SegmentJob *
create(const void *owner, MqTopic *topic)
{
	int queues = topic->head.queues;
	MemoryContext caller;
	SegmentJob *new;

	Assert(!job);
	if (!context)
		context = AllocSetContextCreate(TopMemoryContext, "mqstore segment",
										ALLOCSET_DEFAULT_SIZES);
	MemoryContextReset(context);
	caller = MemoryContextSwitchTo(context);
	new = palloc0(sizeof(SegmentJob));
	new->owner = owner;
	new->topic = topic->id;
	new->starts = palloc0(queues * sizeof(int64));
	new->ends = palloc(queues * sizeof(int64));
	new->handovers = palloc0(queues * sizeof(MqHandover));
	new->tombstone_version = topic->archive.tombstone_version;
	initStringInfo(&new->output);
	MemoryContextSwitchTo(caller);
	return new;
}

static void
begin(SegmentJob *new, MqTopic *topic, uint64 position)
{
	MemoryContext caller = MemoryContextSwitchTo(context);

	new->walk = mq_walk_begin(topic, new->starts, new->ends, position, false);
	MemoryContextSwitchTo(caller);
	job = new;
}

/*
 * Begin to archive what the commitlog has of a topic before a position.  Unless
 * damage is final, the job is given up at an entry that may be repaired.
 */
void
mq_write_segment_from_log(const void *owner, MqTopic *topic, uint64 position,
						  bool damage_is_final)
{
	SegmentJob *new = create(owner, topic);

	Assert(position <= mq_get(&mq_shared->covered));
	new->phase = COPY;
	new->damage_is_final = damage_is_final;
	new->last.position = mq_get(&mq_shared->cleaned);
	for (int q = 0; q < topic->head.queues; q++)
	{
		new->starts[q] = mq_queue_logged(topic, q);
		new->ends[q] = mq_queue_next(topic, q);
	}
	begin(new, topic, position);
}

/* Begin to replace some neighbours in a topic's list, with one or with none. */
void
mq_write_segment_replacing(const void *owner, MqTopic *topic, uint64 first,
						   uint64 count)
{
	SegmentJob *new = create(owner, topic);
	const MqList *list = list_of(topic);
	const MqSegmentHead *oldest = mq_list_segment(list, first);
	const MqSegmentHead *newest = mq_list_segment(list, first + count - 1);

	Assert(count > 0 && first + count <= list->segments);
	new->phase = RELOCATE_FIRST;
	new->first = first;
	new->count = count;
	new->damage_is_final = true;
	new->relocation = mq_relocation_of_archived(topic, oldest->first_position,
												newest->last_position + 1);
	new->last.position = oldest->first_position;
	new->last.stored_at = oldest->first_at;
	for (int q = 0; q < topic->head.queues; q++)
	{
		if (first > 0)
			new->starts[q] = mq_list_segment(list, first - 1)->ends[q];
		new->ends[q] = newest->ends[q];
	}
	begin(new, topic, PG_UINT64_MAX);
}

static void
write_output(MqTopic *topic)
{
	StringInfo output = &job->output;

	mq_claim_room_to_move(output->len);
	mq_upkeep_write(topic, MQ_SEGMENT_FILE,
					mq_builder_head(job->builder)->number, job->written,
					output->data, output->len);
	job->written += output->len;
	resetStringInfo(output);
}

static void
add(MqTopic *topic, const MqRecord *record, uint32 size)
{
	if (!job->builder)
	{
		MemoryContext caller;

		/* Fail now: without a sound list, no mark deletes what we would leave. */
		(void) list_of(topic);
		caller = MemoryContextSwitchTo(context);
		job->builder = mq_builder_begin(topic->id, topic->head.queues,
										mq_upkeep_new_file(), &job->output);
		MemoryContextSwitchTo(caller);
	}
	mq_builder_add(job->builder, record, size);
	job->handovers[record->queue].bytes += size;
	job->last = *record;
	if (job->output.len >= OUTPUT_BYTES)
		write_output(topic);
}

/* In place of what cannot be read, something that goes on saying so. */
static void
add_loss(MqTopic *topic, const MqStep *step)
{
	struct
	{
		MqRecord header;
		MqMessageHead head;
	} loss = {{.size = sizeof(loss),
			   .type = MQ_RECORD_MESSAGE,
			   .flags = MQ_ERASED,
			   .queue = step->queue,
			   .topic = topic->id,
			   .position = job->last.position,
			   .stored_at = job->last.stored_at,
			   .offset = step->offset},
			  {.queue = step->queue, .tag_hash = step->entry.tag_hash}};

	mq_damage_report(WARNING, &step->damage);
	add(topic, &loss.header, step->entry.size);
}

/* Whether it is the record that is damaged, which no rebuild would mend. */
static bool
is_beyond_repair(MqTopic *topic, const MqStep *step)
{
	MqFileQueue files = mq_queue_files(topic, step->queue);

	return job->damage_is_final ||
		   (step->entry.size > 0 &&
			mq_entry_is_confirmed(&files, step->offset, &step->entry));
}

/* False if it has to be given up. */
static bool
copy_one(MqTopic *topic, MqStep *step)
{
	const MqRecord *record;

	if (step->found == MQ_FOUND)
		step->found = mq_queue_record(topic, step->queue, step->offset,
									  &step->entry, &record, &step->damage);
	if (step->found == MQ_FOUND)
		add(topic, record, step->entry.size);
	else if (step->found == MQ_FOUND_DAMAGE && is_beyond_repair(topic, step))
		add_loss(topic, step);
	else if (step->found == MQ_FOUND_DAMAGE)
	{
		mq_damage_report(WARNING, &step->damage);
		return false;
	}
	return true;
}

static MqSegmentResult
copy_some(MqTopic *topic)
{
	MqStep step;

	for (int steps = 1; !job->is_cut; steps++)
	{
		if (!mq_walk_step(job->walk, topic, &step))
			break;
		if (!copy_one(topic, &step))
			return MQ_SEGMENT_JOB_GIVEN_UP;
		job->is_cut = job->count == 0 && job->builder &&
					  mq_builder_is_full(job->builder);
		if (steps % STEPS_PER_LOOK == 0 && mq_yield_is_due())
			return MQ_SEGMENT_JOB_RUNNING;
	}
	for (int q = 0; q < topic->head.queues; q++)
		job->handovers[q].end = job->ends[q] = mq_walk_offset(job->walk, q);
	job->phase = FINISH;
	return MQ_SEGMENT_JOB_RUNNING;
}

static void
finish_some(MqTopic *topic)
{
	bool is_whole = !job->builder;

	while (!is_whole && !mq_yield_is_due())
	{
		is_whole = mq_builder_finish(job->builder, job->ends);
		if (is_whole || job->output.len >= OUTPUT_BYTES)
			write_output(topic);
	}
	if (!is_whole)
		return;
	MQ_FAULT("archive_written");
	job->phase = job->count > 0 ? RELOCATE_LAST : PUBLISH;
}

/* Copies of a block of the new segment, and of its slots. */
static MqBlockEntry
read_back(MqTopic *topic, uint32 number, MqSlot *slots)
{
	MqList of_topic = {.topic = topic->id, .queues = topic->head.queues};
	const MqBlockEntry *block = NULL;
	const MqSlot *stored = NULL;
	MqSegment segment;
	MqDamage damage;

	if (mq_segment_open(topic->dir, &of_topic, mq_builder_head(job->builder),
						&segment, &damage))
		block = mq_segment_block(&segment, number, &damage);
	if (block)
		stored = mq_segment_slots(&segment, block, &damage);
	if (!stored)
	{
		mq_damage_report(ERROR, &damage);
		pg_unreachable();
	}
	memcpy(slots, stored, block->count * sizeof(MqSlot));
	return *block;
}

static void
write_states(MqTopic *topic, uint32 first, const char *states, uint32 count)
{
	const MqSegmentHead *head = mq_builder_head(job->builder);

	mq_upkeep_write(topic, MQ_SEGMENT_FILE, head->number,
					mq_segment_states_at(head) + first, states, count);
}

static bool
is_unchanged(MqTopic *topic, const MqBlockEntry *block)
{
	MqAmount left = {0};

	if (block->first_offset < mq_queue_min(topic, block->queue))
		return false;
	if (job->tombstone_version == topic->archive.tombstone_version)
		return true;
	for (int64 offset = block->first_offset; offset <= block->last_offset;)
		offset = mq_queue_measure(topic, block->queue, offset,
								  block->last_offset + 1, &left);
	return left.messages == block->count && left.bytes == (int64) block->bytes;
}

/* Make tombstones of a block's messages that have gone since; true if any has. */
static bool
update_block(MqTopic *topic, uint32 number)
{
	MqSlot slots[MQ_MAX_BLOCK_SLOTS];
	char states[MQ_MAX_BLOCK_SLOTS];
	MqBlockEntry block = read_back(topic, number, slots);
	bool any = false;

	if (is_unchanged(topic, &block))
		return false;
	for (int i = 0; i < block.count; i++)
	{
		bool stays = mq_queue_has(topic, block.queue,
								  block.first_offset + slots[i].distance);

		states[i] = stays ? MQ_STATE_LIVE : (char) MQ_STATE_TOMBSTONE;
		if (stays)
			continue;
		job->handovers[block.queue].bytes -= slots[i].size;
		topic->archive.dead_bytes += slots[i].size;
		any = true;
	}
	if (any)
		write_states(topic, block.first_state, states, block.count);
	return any;
}

static bool
anything_has_gone(MqTopic *topic)
{
	for (int q = 0; q < topic->head.queues; q++)
		if (mq_queue_min(topic, q) > job->starts[q])
			return true;
	return job->tombstone_version != topic->archive.tombstone_version;
}

/* It may yield, since that makes no tombstone in a numbered queue. */
static void
update_states(MqTopic *topic)
{
	const MqSegmentHead *head = mq_builder_head(job->builder);
	const char tombstone = (char) MQ_STATE_TOMBSTONE;
	bool any = false;

	/*
	 * A job that has just failed may have left tombstones in the ring.  Redo meets
	 * those before this segment is published, so they must be written into it.
	 */
	mq_ring_drain();
	if (!anything_has_gone(topic))
		return;
	for (uint32 number = 0; number < head->blocks; number++)
	{
		any |= update_block(topic, number);
		mq_yield();
	}
	if (any)
	{
		write_states(topic, head->messages, &tombstone, 1);
		mq_note_garbage(0, 0);
	}
}

static MqList *
make_list(MqTopic *topic)
{
	const MqList *old = list_of(topic);
	int queues = topic->head.queues;
	uint64 size = mq_segment_head_size(queues);
	uint64 first = job->count > 0 ? job->first : old->segments;
	uint64 later = old->segments - first - job->count;
	uint64 added = job->builder ? 1 : 0;
	MqList *list = palloc(mq_list_size(queues, first + added + later));
	char *heads = (char *) (list + 1);

	*list = (MqList){.topic = topic->id,
					 .queues = queues,
					 .segments = first + added + later};
	memcpy(heads, old + 1, first * size);
	if (added)
		memcpy(heads + first * size, mq_builder_head(job->builder), size);
	memcpy(heads + (first + added) * size,
		   (const char *) (old + 1) + (first + job->count) * size,
		   later * size);
	return list;
}

static MqSegmentResult
publish(MqTopic *topic)
{
	bool is_cut = job->is_cut;
	bool has_list = job->builder || job->count > 0;
	bool has_moved = false;

	if (job->builder)
		update_states(topic);
	for (int q = 0; q < topic->head.queues; q++)
		has_moved |= job->ends[q] > mq_queue_logged(topic, q);
	if (has_list || has_moved)
		mq_upkeep_publish(topic, has_list ? make_list(topic) : NULL,
						  job->count == 0 ? job->handovers : NULL);
	if (job->builder)
		topic->archive.is_tidy = false;
	end(job->count > 0);
	return is_cut ? MQ_SEGMENT_JOB_CUT : MQ_SEGMENT_JOB_DONE;
}

static MqSegmentResult
run_phase(MqTopic *topic)
{
	MqRelocated relocated;

	switch (job->phase)
	{
		case COPY:
			return copy_some(topic);
		case FINISH:
			finish_some(topic);
			return MQ_SEGMENT_JOB_RUNNING;
		case PUBLISH:
			return publish(topic);
		default:
			relocated = mq_relocate_some(&job->relocation);
			if (relocated == MQ_RELOCATION_BLOCKED)
				return MQ_SEGMENT_JOB_GIVEN_UP;
			if (relocated == MQ_RELOCATED_ALL)
				job->phase++;
			return MQ_SEGMENT_JOB_RUNNING;
	}
}

static MqSegmentResult
run_slice(void)
{
	MqSegmentResult result;

	do
	{
		MqTopic *topic = mq_topic_by_id(job->topic);

		result = topic ? run_phase(topic) : MQ_SEGMENT_JOB_GIVEN_UP;
	} while (result == MQ_SEGMENT_JOB_RUNNING && !mq_yield_is_due());
	return result;
}

/* One slice.  With any other result, or an ERROR, the job is over. */
MqSegmentResult
mq_segment_job_step(void)
{
	volatile MqSegmentResult result = MQ_SEGMENT_JOB_GIVEN_UP;

	Assert(job);
	PG_TRY();
	{
		result = run_slice();
	}
	PG_CATCH();
	{
		mq_segment_job_cancel();
		PG_RE_THROW();
	}
	PG_END_TRY();
	if (result == MQ_SEGMENT_JOB_GIVEN_UP)
		mq_segment_job_cancel();
	return result;
}

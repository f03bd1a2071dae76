/*
 * lookup.c
 *	  The messages with some ids or keys that a snapshot sees.
 *
 * Each key's come newest first.  So to know where a page stops, the keys have to
 * be searched once beforehand.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "backend/read/cursor.h"
#include "backend/read/locator.h"
#include "backend/read/lookup.h"
#include "backend/read/parallel.h"
#include "backend/read/visibility.h"
#include "backend/serializable.h"
#include "log/read/recall.h"

struct MqLookup
{
	Oid relation;
	MqTopic *topic;
	MqScanBounds bounds;
	MqVisibility visibility;
	MqRecall recall;
	uint64 end; /* the position at which a page stops */

	const MqSought *sought;
	int left;		/* keys that have not been begun */
	bool is_inside; /* of a key, with the locator */
	MqLocator locator;
	MemoryContext context; /* reset for each key; NULL if there is only one */
};

static void
begin_key(MqLookup *lookup, int places)
{
	MqSought sought = lookup->sought[--lookup->left];
	MemoryContext caller;

	if (lookup->context)
		MemoryContextReset(lookup->context);
	caller = MemoryContextSwitchTo(
		lookup->context ? lookup->context : GetMemoryChunkContext(lookup));
	sought.since = lookup->bounds.since;
	sought.until = lookup->bounds.until;
	mq_serializable_will_look_up(lookup->relation, lookup->topic,
								 lookup->visibility.snapshot, &sought);
	mq_locator_begin(&lookup->locator, lookup->topic, &sought,
					 lookup->topic ? places : 0);
	lookup->locator.visibility = &lookup->visibility;
	MemoryContextSwitchTo(caller);
}

/* The next message that is visible, or not yet; MQ_GONE at the end. */
static MqSight
next_message(MqLookup *lookup, int places, MqMessage *message)
{
	Snapshot snapshot = lookup->visibility.snapshot;

	for (;;)
	{
		MqRemover remover;
		MqSight sight;

		if (!lookup->is_inside && lookup->left == 0)
			return MQ_GONE;
		if (!lookup->is_inside)
			begin_key(lookup, places);
		lookup->locator.command = snapshot->curcid;
		lookup->is_inside = mq_locator_next(&lookup->locator, message) &&
							(message->is_own_send ||
							 (int64) message->address.position >=
								 lookup->bounds.from_position);
		if (!lookup->is_inside || message->address.queue == MQ_DELAYED_QUEUE)
			continue;
		sight = mq_message_visibility(&lookup->visibility, snapshot->curcid,
									  lookup->topic, message, &remover);
		if (sight == MQ_NOT_YET)
			mq_serializable_missed(lookup->topic, snapshot, message->xid);
		else if (sight == MQ_VISIBLE && remover.xid != 0)
			mq_serializable_missed(lookup->topic, snapshot, remover.xid);
		if (sight != MQ_GONE)
			return sight;
	}
}

static void
find_end_of_page(MqLookup *lookup)
{
	int count = lookup->left;
	MqMessage message;
	MqSight sight;

	lookup->end = mq_readable_position(lookup->topic);
	while ((sight = next_message(lookup, MQ_QUEUED, &message)) != MQ_GONE)
		if (sight == MQ_NOT_YET)
			lookup->end = Min(lookup->end, message.address.position);
	lookup->left = count;
}

/*
 * The topic is NULL if the store has never heard of it.  Of the bounds, only the
 * mode, the times, the first position, the filter and skips_removed count.  The
 * keys are not copied.
 */
MqLookup *
mq_lookup_begin(Oid relation, MqTopic *topic, const MqScanBounds *bounds,
				Snapshot snapshot, const MqSought *sought, int count)
{
	MqLookup *lookup = palloc(sizeof(MqLookup));

	*lookup = (MqLookup){.relation = relation,
						 .topic = topic,
						 .bounds = *bounds,
						 .visibility.snapshot = snapshot,
						 .end = PG_UINT64_MAX,
						 .sought = sought,
						 .left = count};
	if (count > 1)
		lookup->context = AllocSetContextCreate(CurrentMemoryContext,
												"mqstore lookup",
												ALLOCSET_SMALL_SIZES);
	if (topic)
		mq_check_parallel_read(topic);
	if (topic && !bounds->skips_removed)
		mq_recall_begin(&lookup->visibility, &lookup->recall, topic);
	if (topic && bounds->mode != MQ_READ_ALL)
		find_end_of_page(lookup);
	return lookup;
}

bool
mq_lookup_next(MqLookup *lookup, Snapshot snapshot, MqMessage *message)
{
	int places = mq_bounds_admit_own_sends(&lookup->bounds) ?
					 MQ_IN_BUFFER | MQ_QUEUED :
					 MQ_QUEUED;
	MqSight sight;

	lookup->visibility.snapshot = snapshot;
	while ((sight = next_message(lookup, places, message)) != MQ_GONE)
	{
		if (sight == MQ_NOT_YET ||
			!mq_filter_matches(&lookup->bounds.filter, message))
			continue;
		if (message->is_own_send || message->address.position < lookup->end)
			return true;
		mq_serializable_withheld(lookup->topic, snapshot, message);
	}
	return false;
}

/* A common key is taken to be as common in the rest as among the newest. */
double
mq_lookup_estimate(MqTopic *topic, const MqSought *sought)
{
	MqScanBounds newest = MQ_WHOLE_TOPIC;
	uint64 stopped_at;
	double count = mq_search_probe(topic, sought, &stopped_at);
	double passed;

	if (stopped_at == 0)
		return count;
	newest.from_position = stopped_at;
	passed = mq_bounds_size(topic, &newest);
	return count / Max(passed, count) * mq_bounds_size(topic, &MQ_WHOLE_TOPIC);
}

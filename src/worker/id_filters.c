/*
 * id_filters.c
 *	  Giving an id filter to each topic that is sent to once at a high rate.
 *
 * Filling one reads the whole topic, so it is begun only when the lookups have
 * cost about as much.  It goes when it is too full, when the topic is no longer
 * busy, or when the budget gets tight.  Nothing of it is logged or stored.
 */
#include "postgres.h"

#include "clock.h"
#include "log/read/reader.h"
#include "log/ring.h"
#include "worker/id_filters.h"
#include "yield.h"

#define REVIEW_MS 250

/* A topic is busy with so many lookups between two reviews. */
#define BUSY_LOOKUPS 500
#define MAX_IDLE_REVIEWS (60 * 1000 / REVIEW_MS)

#define MIN_LOOKUPS 10000
#define MESSAGES_PER_LOOKUP 32

/* With these, about 1 lookup in 200, 30 and 10 still has to search. */
#define IDS_PER_WORD 4
#define TIGHT_IDS_PER_WORD 8
#define MAX_IDS_PER_WORD 12
#define MIN_WORDS 8192

static uint64
count_messages(MqTopic *topic)
{
	uint64 count = 0;

	mq_foreach_queue(q, topic)
		count += q == MQ_PENDING_QUEUE ? 0 : mq_queue(topic, q)->messages;
	return count;
}

/* A filter only saves time, so it must leave an eighth of the budget free. */
static bool
budget_can_spare(uint64 words)
{
	return mq_area_has_room(MQ_SHARE_PENDING,
							words * sizeof(uint64) + mq_area_budget() / 8);
}

static bool
create(MqIdFilter *filter, uint64 words)
{
	words = Max(words, MIN_WORDS);
	return budget_can_spare(words) && mq_id_filter_create(filter, words);
}

static void
begin_queue(MqTopic *topic, int queue)
{
	MqFilterBuild *build = &topic->id_filter.build;

	build->queue = queue;
	build->offset = 0;
	build->end = -1;
}

static void
give_up(MqIdFilter *filter)
{
	mq_id_filter_drop(filter);
	filter->build = (MqFilterBuild){0};
}

static void
review(MqTopic *topic)
{
	MqIdFilter *filter = &topic->id_filter;
	MqFilterBuild *build = &filter->build;
	uint32 lookups = pg_atomic_exchange_u32(&filter->lookups, 0);
	uint64 messages;

	if (lookups >= BUSY_LOOKUPS)
	{
		build->busy_lookups += lookups;
		build->idle_runs = 0;
	}
	if (build->busy_lookups == 0)
		return;
	if (build->idle_runs++ > MAX_IDLE_REVIEWS || !budget_can_spare(0))
		give_up(filter);
	if (mq_get(&filter->added) > (uint64) MAX_IDS_PER_WORD * filter->words)
		mq_id_filter_drop(filter);

	messages = count_messages(topic);
	if (filter->words > 0 ||
		build->busy_lookups < Max(messages / MESSAGES_PER_LOOKUP, MIN_LOOKUPS))
		return;
	begin_queue(topic, MQ_PREPARED_QUEUE);
	if (!create(filter, messages / IDS_PER_WORD) &&
		!create(filter, messages / TIGHT_IDS_PER_WORD))
		give_up(filter);
}

/*
 * Add one message, or move on.  The queues are read in the order in which a
 * message passes through them, and the delayed one to its very end, since its
 * messages may be relocated there.
 */
static void
step(MqTopic *topic)
{
	MqIdFilter *filter = &topic->id_filter;
	MqFilterBuild *build = &filter->build;
	MqMessage message;
	MqDamage ignored;
	MqFound found;

	if (build->end < 0 || build->queue == MQ_DELAYED_QUEUE)
		build->end = mq_queue_next(topic, build->queue);
	if (build->offset >= build->end)
	{
		if (build->queue + 1 < topic->head.queues)
			begin_queue(topic, build->queue + 1);
		else
			mq_id_filter_complete(filter);
		return;
	}
	found = mq_read_queued(topic, build->queue, build->offset, &message,
						   &ignored);
	if (found == MQ_FOUND && mq_id_is_filtered(&message.head.id))
		mq_id_filter_add(filter, &message.head.id, 1);
	if (found == MQ_FOUND_DAMAGE)
		give_up(filter);
	else
		build->offset = found == MQ_FOUND ? build->offset + 1 :
											mq_queue_skip(topic, build->queue,
														  build->offset, 1);
}

static bool
is_filling(const MqIdFilter *filter)
{
	return filter->words > 0 && !filter->is_complete;
}

/* A job.  It does not yield, so no message moves within a slice. */
bool
mq_tend_id_filters(bool asked)
{
	static MqInstant reviewed_at;
	MqInstant now = mq_instant();
	uint64 steps = 0;

	(void) asked;
	if (mq_ms_since(reviewed_at) >= REVIEW_MS)
	{
		reviewed_at = now;
		mq_foreach_topic(topic)
			review(topic);
	}

	/* A sender who has appended and found no filter counts on this. */
	mq_ring_drain();
	mq_foreach_topic(topic)
		while (is_filling(&topic->id_filter))
		{
			if (++steps % 16 == 0 && mq_yield_is_due())
				return false;
			step(topic);
		}
	return true;
}

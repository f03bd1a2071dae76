/*
 * fdw_statistics.c
 *	  What the planner knows of the values in a topic's columns.
 *
 * Autovacuum never analyzes a foreign table.  So a session samples a topic when
 * a plan first depends on how many keys or tags it has, and again once it has
 * had many more messages.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/pg_class.h"
#include "catalog/pg_statistic.h"
#include "common/pg_prng.h"
#include "miscadmin.h"
#include "utils/rel.h"
#include "utils/selfuncs.h"

#include "api/fdw/fdw_statistics.h"
#include "backend/read/bounds.h"
#include "log/read/reader.h"
#include "schema/topics.h"
#include "store/files/readers.h"
#include "store/hash.h"

#define SAMPLE_MESSAGES 300
#define SAMPLE_BYTES (INT64CONST(4) * 1024 * 1024)
#define CACHED_TOPICS 64

/* The hashes of the values that are not NULL. */
typedef struct Sample
{
	int count;
	uint32 hashes[SAMPLE_MESSAGES];
} Sample;

typedef struct Values
{
	double null_share;
	double distinct;
} Values;

typedef struct Statistics
{
	uint32 topic;
	int64 size; /* these two as they were when it was sampled */
	int64 sent;
	Values keys;
	Values tags;
} Statistics;

static Statistics cache[CACHED_TOPICS];
static get_relation_stats_hook_type next_stats_hook;

static int
compare_hashes(const void *a, const void *b)
{
	return MQ_COMPARE(*(const uint32 *) a, *(const uint32 *) b);
}

/*
 * By the estimator of Haas and Stokes, as in ANALYZE.  In so small a sample one
 * common value would hide all the rare ones, so those are counted apart.
 */
static Values
summarize(Sample *sample, int messages, int64 size)
{
	double sampled_share = Min((double) messages / Max(size, 1), 1);
	double times[3] = {
		0}; /* values that were seen once, twice, and more often */
	double rare;
	double distinct;

	if (sample->count == 0)
		return (Values){messages > 0, 1};
	qsort(sample->hashes, sample->count, sizeof(uint32), compare_hashes);
	for (int i = 0, end; i < sample->count; i = end)
	{
		for (end = i + 1;
			 end < sample->count && sample->hashes[end] == sample->hashes[i];)
			end++;
		times[Min(end - i, 3) - 1]++;
	}
	rare = times[0] + 2 * times[1];
	distinct = times[2];
	if (rare > 0)
		distinct += rare * (times[0] + times[1]) /
					(rare - times[0] + times[0] * sampled_share);
	return (Values){1 - (double) sample->count / messages, distinct};
}

static void
take_sample(MqTopic *topic, int64 size, Statistics *result)
{
	int64 wanted = SAMPLE_BYTES * size / Max(mq_topic_bytes(topic), 1);
	int64 step = 1 + size / Max(Min(wanted, SAMPLE_MESSAGES), 1);
	Sample keys = {0};
	Sample tags = {0};
	pg_prng_state random;
	int messages = 0;
	int64 skip = 0;

	/* Uneven gaps, since keys often take turns; the same ones each time. */
	pg_prng_seed(&random, 0);
	for (int q = 0; q < topic->head.queues; q++)
	{
		MqOffsetRange range = mq_bounds_range(topic, q, &MQ_WHOLE_TOPIC);
		int64 at = range.from + skip;

		for (; at < range.to && messages < SAMPLE_MESSAGES;
			 at += pg_prng_uint64_range(&random, 1, 2 * step - 1))
		{
			MqMessage message;
			MqDamage ignored;

			CHECK_FOR_INTERRUPTS();
			mq_begin_reading();
			if (mq_read_queued(topic, q, at, &message, &ignored) == MQ_FOUND)
			{
				messages++;
				if (message.key)
					keys.hashes[keys.count++] =
						mq_key_hash(message.key, message.head.key_length);
				if (message.tag)
					tags.hashes[tags.count++] = message.head.tag_hash;
			}
			mq_end_reading();
		}
		skip = Max(at - range.to, 0);
	}
	result->keys = summarize(&keys, messages, size);
	result->tags = summarize(&tags, messages, size);
}

/* Of the key or the tag. */
static Values
values_of(MqTopic *topic, MqColumn column)
{
	Statistics *cached = &cache[topic->id % CACHED_TOPICS];
	int64 size = mq_bounds_size(topic, &MQ_WHOLE_TOPIC);
	int64 sent = 0;

	for (int q = 0; q < topic->head.queues; q++)
		sent += mq_queue_next(topic, q);
	if (cached->topic != topic->id || sent - cached->sent > cached->size / 4 ||
		size < cached->size / 2)
	{
		Statistics fresh = {.topic = topic->id, .size = size, .sent = sent};

		take_sample(topic, size, &fresh);
		*cached = fresh;
	}
	return column == MQ_COL_KEY ? cached->keys : cached->tags;
}

/* Of the messages, those that have one key or tag which is not known yet. */
double
mq_share_of_one_value(MqTopic *topic, MqColumn column)
{
	Values values = values_of(topic, column);

	return (1 - values.null_share) / values.distinct;
}

/* A row of pg_statistic that shows no values. */
static HeapTuple
statistics_tuple(Values values)
{
	Relation catalog = table_open(StatisticRelationId, AccessShareLock);
	Datum columns[Natts_pg_statistic] = {0};
	bool nulls[Natts_pg_statistic] = {0};
	HeapTuple tuple;

	columns[Anum_pg_statistic_stanullfrac - 1] = Float4GetDatum(
		values.null_share);
	columns[Anum_pg_statistic_stadistinct - 1] = Float4GetDatum(
		values.distinct);
	for (int i = Anum_pg_statistic_stanumbers1 - 1; i < Natts_pg_statistic;
		 i++)
		nulls[i] = true;
	tuple = heap_form_tuple(RelationGetDescr(catalog), columns, nulls);
	table_close(catalog, AccessShareLock);
	return tuple;
}

/* Without this, a join or a grouping assumes 200 distinct values. */
static bool
describe_column(PlannerInfo *root, RangeTblEntry *entry, AttrNumber number,
				VariableStatData *statistics)
{
	int column = number - 1;
	bool is_unique = column == MQ_COL_ID || column == MQ_COL_LOG_OFFSET;
	bool is_sampled = column == MQ_COL_KEY || column == MQ_COL_TAG;
	int queues = 0;
	MqTopic *topic;

	if (entry->rtekind == RTE_RELATION &&
		entry->relkind == RELKIND_FOREIGN_TABLE &&
		(is_unique || is_sampled || column == MQ_COL_QUEUE))
		queues = mq_topic_queues(entry->relid);
	if (queues > 0 && is_unique)
		statistics->isunique = true;
	else if (queues > 0 && (topic = mq_topic_for_reading(entry->relid)))
	{
		statistics->statsTuple = statistics_tuple(
			is_sampled ? values_of(topic, column) : (Values){0, queues});
		statistics->freefunc = heap_freetuple;
		return true;
	}
	return next_stats_hook && next_stats_hook(root, entry, number, statistics);
}

void
mq_fdw_install_statistics(void)
{
	next_stats_hook = get_relation_stats_hook;
	get_relation_stats_hook = describe_column;
}

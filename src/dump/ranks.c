/*
 * ranks.c
 *	  Turning the offsets that groups refer to into ranks in a dump.
 *
 * Those offsets are known before the messages are read, and each is given its
 * rank as the dump goes by.  So the memory follows the groups' state, however
 * many messages and gaps the queues have.
 */
#include "postgres.h"

#include "array.h"
#include "dump/item.h"
#include "dump/ranks.h"

static void
add_landmark(MqQueueRanks *ranks, int64 offset, const MqStoredPending *pending)
{
	ranks->landmarks = mq_grow_array(CurrentMemoryContext, ranks->landmarks,
									 ranks->count, sizeof(MqLandmark));
	ranks->landmarks[ranks->count++] =
		(MqLandmark){.offset = offset,
					 .rank = MQ_NONE,
					 .pending = pending,
					 .is_retried = pending &&
								   pending->info.delivery.state != MQ_DEAD,
					 .number = MQ_NONE};
}

static int
compare_landmarks(const void *a, const void *b)
{
	return MQ_COMPARE(((const MqLandmark *) a)->offset,
					  ((const MqLandmark *) b)->offset);
}

/* Leaves one for each offset. */
static void
sort_landmarks(MqQueueRanks *ranks)
{
	MqLandmark *last = ranks->landmarks;

	if (ranks->count == 0)
		return;
	qsort(ranks->landmarks, ranks->count, sizeof(MqLandmark),
		  compare_landmarks);
	for (size_t i = 1; i < ranks->count; i++)
	{
		const MqLandmark *next = &ranks->landmarks[i];

		if (next->offset != last->offset)
			*++last = *next;
		else if (next->pending && !last->is_retried)
			*last = *next;
	}
	ranks->count = last - ranks->landmarks + 1;
}

/* The rows of the topic's table, if the dump has those, are counted at once. */
static void
count_scanned(MqQueueRanks *ranks, const MqScanned *scanned, int queue)
{
	for (; ranks->next < ranks->count; ranks->next++)
	{
		MqLandmark *landmark = &ranks->landmarks[ranks->next];

		if (landmark->offset >= scanned->queues[queue].end)
			break;
		landmark->rank = mq_scanned_rank(scanned, queue, landmark->offset);
		landmark->is_dumped = mq_was_scanned(scanned, queue, landmark->offset);
	}
	ranks->dumped = scanned->queues[queue].count;
	ranks->expired = mq_offset_set_copy(&scanned->queues[queue].overtaken);
	mq_offset_set_add(&ranks->expired, CurrentMemoryContext, 0,
					  scanned->queues[queue].from);
}

MqQueueRanks *
mq_ranks_begin(MqPast *past)
{
	int queues = past->topic->head.queues;
	MqQueueRanks *all = palloc0(queues * sizeof(MqQueueRanks));
	ListCell *cell;

	for (size_t i = 0; i < past->pending_count; i++)
	{
		const MqAddress *address = &past->pending[i].info.delivery.address;

		add_landmark(&all[address->queue], address->offset, &past->pending[i]);
	}
	for (int q = 0; q < queues; q++)
	{
		foreach(cell, past->all)
		{
			const MqOffsetSet *passed =
				&((MqPastSubscriber *) lfirst(cell))->places[q].passed;

			for (size_t i = 0; i < passed->count; i++)
			{
				add_landmark(&all[q], passed->ranges[i].from, NULL);
				add_landmark(&all[q], passed->ranges[i].to, NULL);
			}
		}
		sort_landmarks(&all[q]);
		if (past->scanned)
			count_scanned(&all[q], past->scanned, q);
	}
	return all;
}

/* The next pending message before an offset that is not dumped yet, or NULL. */
MqLandmark *
mq_ranks_pending_before(MqQueueRanks *ranks, int64 offset)
{
	for (; ranks->next < ranks->count; ranks->next++)
	{
		MqLandmark *landmark = &ranks->landmarks[ranks->next];

		if (landmark->offset >= offset)
			break;
		if (landmark->pending)
			return landmark;
		landmark->rank = ranks->dumped;
	}
	return NULL;
}

/* The message at this offset is the queue's next in the dump. */
void
mq_ranks_count(MqQueueRanks *ranks, int64 offset)
{
	for (; ranks->next < ranks->count; ranks->next++)
	{
		MqLandmark *landmark = &ranks->landmarks[ranks->next];

		if (landmark->offset > offset)
			break;
		landmark->rank = ranks->dumped;
		landmark->is_dumped = landmark->offset == offset;
	}
	ranks->dumped++;
}

/* For a pending message, or either end of a range that was passed. */
MqLandmark *
mq_landmark_at(const MqQueueRanks *ranks, int64 offset)
{
	MqLandmark *landmark = bsearch(&(MqLandmark){.offset = offset},
								   ranks->landmarks, ranks->count,
								   sizeof(MqLandmark), compare_landmarks);

	Assert(landmark != NULL);
	return landmark;
}

/* Once the whole queue is dumped: how many of its messages came before. */
int64
mq_rank_at(const MqQueueRanks *ranks, int64 offset)
{
	int64 rank = mq_landmark_at(ranks, offset)->rank;

	return rank != MQ_NONE ? rank : ranks->dumped;
}

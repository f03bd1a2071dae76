/*
 * open_seek.c
 *	  Seeks that have yet to commit, as expiry sees them.
 *
 * A seek, or the start of a subscriber, moves a bookmark only when it commits.
 * Until then it stands beside the bookmark, and expiry treats it as another: it
 * waits for one that keeps unread messages, and else counts what it misses.  A
 * queue has more than one only while a savepoint can bring an earlier one back.
 * They are all one transaction's, which has claimed the queue.
 *
 * A seek opens and commits under the topic's expiry_lock, so each expiry finds
 * it wholly on one side.
 */
#include "postgres.h"

#include "group/open_seek.h"

typedef struct Amendment
{
	MqOp *op;
	int64 first_offset;
} Amendment;

static int
compare_seeks(const void *a, const void *b)
{
	const MqOpenSeek *left = a;
	const MqOpenSeek *right = b;

	if (left->queue != right->queue)
		return MQ_COMPARE(left->queue, right->queue);
	return MQ_COMPARE(left->number, right->number);
}

static const MqTreeOrder by_number = {offsetof(MqOpenSeek, links),
									  compare_seeks};

/* The last in a queue that has at most a number, or NULL. */
MqOpenSeek *
mq_open_seek_up_to(const MqSubscriber *subscriber, int queue, int32 number)
{
	MqOpenSeek *seek = mq_tree_previous(subscriber->open_seeks, &by_number,
										&(MqOpenSeek){.queue = queue,
													  .number = number + 1});

	return seek && seek->queue == queue ? seek : NULL;
}

/* NULL if it has ended, or has been replaced for good. */
MqOpenSeek *
mq_open_seek_find(const MqSubscriber *subscriber, int queue, int32 number)
{
	MqOpenSeek *seek = mq_open_seek_up_to(subscriber, queue, number);

	return seek && seek->number == number ? seek : NULL;
}

/*
 * A queue's first is never refused, since a seek is a way to free memory.  It is
 * smaller than the bookmark, which was paid for.
 */
MqOpenSeek *
mq_open_seek_add(MqSubscriber *subscriber, MqOpenSeek contents)
{
	MqOpenSeek *seek =
		mq_area_allocate_for(&subscriber->charge, MQ_SHARE_TOPICS,
							 sizeof(MqOpenSeek),
							 mq_open_seek_up_to(subscriber, contents.queue,
												contents.number) ?
								 MQ_MAY_REFUSE :
								 MQ_IS_LOGGED);

	contents.block = seek->block;
	*seek = contents;
	mq_tree_insert(&subscriber->open_seeks, &by_number, seek);
	return seek;
}

void
mq_open_seek_remove(MqSubscriber *subscriber, MqOpenSeek *seek)
{
	mq_tree_remove(&subscriber->open_seeks, &by_number, seek);
	mq_area_free_for(&subscriber->charge, MQ_SHARE_TOPICS, seek,
					 sizeof(MqOpenSeek));
}

/*
 * Once its operation has been published.  What was pulled since the seek is
 * passed ahead of its own operations, or expiry could take it for unread.
 * Cannot fail.
 */
void
mq_open_seek_commit(MqSubscribers *all, MqSubscriber *subscriber,
					const MqOpenSeek *seek)
{
	MqBookmark *bookmark = &subscriber->bookmarks[seek->queue];
	MqView view = mq_open_seek_view(seek);

	Assert(LWLockHeldByMe(&all->expiry_lock));
	for (int64 from = seek->offset, end; from < PG_INT64_MAX; from = end)
		mq_bookmark_pass(bookmark, from,
						 mq_bookmark_next_unread(bookmark, &view, from, &end),
						 MQ_MAY_REFUSE);
	mq_note_missed(all, subscriber, Max(seek->unreported, 0));
}

static void
amend(const MqSubscriber *subscriber, void *argument)
{
	const Amendment *amendment = argument;
	MqOp *op = amendment->op;
	const MqBookmarkImage *durable = &subscriber->bookmarks[op->queue].durable;
	const MqOpenSeek *seek = mq_open_seek_up_to(subscriber, op->queue,
												MQ_ANY_SEEK);

	/* Until it is published, the queue's last open seek can be no other. */
	if (durable->version == op->version)
		op->value = durable->missed;
	else if (durable->version < op->version && seek)
		op->value = seek->missed;
	else
		return;
	op->offset = amendment->first_offset;
}

/*
 * For the verdict of a seek: add what has expired since the commit logged it.
 * Takes the locks.
 */
void
mq_open_seek_amend(MqSubscribers *all, MqOp *op, const char *name,
				   int64 first_offset)
{
	if (op->offset < first_offset)
		mq_subscribers_visit(all, op->id, name, amend,
							 &(Amendment){op, first_offset});
}

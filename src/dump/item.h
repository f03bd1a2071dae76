/*
 * item.h
 *	  One line of a dump: a row of mq_dump.state.
 *
 * A dump has the topics one after the other, each as these items:
 *
 *	  TOPIC
 *	  QUEUED and LEFT_OVER, oldest first; DELAYED, and any QUEUED that fired before
 *	  for each group: a BOOKMARK and any PASSED for each queue, then GROUP
 *	  RETRYING and DEAD
 *	  END
 *
 * Offsets do not survive a restore, so a message is named by its rank: how
 * many QUEUED and LEFT_OVER items of its queue came before it.
 *
 * Where the messages went out as rows of the topic's own table, its items have
 * an older form: see old_dumps.c.
 */
#ifndef MQ_ITEM_H
#define MQ_ITEM_H

#include "store/message.h"

/* The numbers are stored, in mq_dump.staged. */
typedef enum MqItemKind
{
	/* In the older form only. */
	MQ_ITEM_QUEUE, /* had "rank" rows, with that digest and last id */
	MQ_ITEM_TAIL,  /* written by 1.1, and not needed */

	MQ_ITEM_GROUP,	   /* the topic has it */
	MQ_ITEM_QUEUED,	   /* a message in its queue */
	MQ_ITEM_DELAYED,   /* one that has yet to join it */
	MQ_ITEM_LEFT_OVER, /* one that has left it, and is only pending */
	MQ_ITEM_BOOKMARK,  /* at that rank, having missed "number" messages */
	MQ_ITEM_PASSED,	   /* "number" messages from that rank on */
	MQ_ITEM_RETRYING,  /* the message of that rank */
	MQ_ITEM_DEAD,	   /* likewise */
	MQ_ITEM_END,	   /* of "number" items */
	MQ_ITEM_TOPIC, /* of that name, with "number" queues; "rank" digests its checks */
	MQ_ITEM_NOTE, /* a restore's own, for mq_restores */

	/* A restore's own record of where it put messages; "rank" is an offset. */
	MQ_ITEM_STRETCH, /* the queue's next "number" ranks lie from there on */
	MQ_ITEM_LEFT_OVER_AT, /* the next left-over message is there */

	MQ_ITEM_BATCH, /* stands for "number" QUEUED items: see batch.c */
	MQ_ITEM_KINDS
} MqItemKind;

/* In place of a rank, a number or an offset. */
#define MQ_NONE (-1)

typedef struct MqItem
{
	MqItemKind kind;
	const char *topic;		  /* each name may be NULL */
	const char *key_encoding; /* see backend/send/key_queue.c */
	const char *group;
	const char *consumer;
	int queue;
	int64 rank;
	int64 number;
	pg_uuid_t id;
	TimestampTz due_at; /* this and the next are 0 for none */
	TimestampTz changed_at;
	int32 attempt;
	int32 failures;
	const char *reason;
	const MqMessage *message;
	const text *batch;
	bool is_inexact; /* of a group, or at the end of the rest; see dump.c */

	/* In the older form, each item has its topic and its line, from 1. */
	Oid relation;
	int64 line;
} MqItem;

/* Where items go.  What one points to lasts only for the call. */
typedef struct MqItemSink
{
	void (*put)(const MqItem *item, void *argument);
	void *argument;
} MqItemSink;

static inline MqItem
mq_new_item(MqItemKind kind, int queue)
{
	return (MqItem){.kind = kind,
					.queue = queue,
					.rank = MQ_NONE,
					.number = MQ_NONE};
}

static inline MqItem
mq_message_item(MqItemKind kind, const MqMessage *message)
{
	MqItem item = mq_new_item(kind, message->head.queue);

	item.id = message->head.id;
	item.due_at = kind == MQ_ITEM_DELAYED ? message->due_at : 0;
	item.message = message;
	return item;
}

static inline void
mq_put_item(const MqItemSink *sink, const MqItem *item)
{
	sink->put(item, sink->argument);
}

#endif

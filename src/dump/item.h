/*
 * item.h
 *	  What a dump says of a topic besides its messages: a row of mq_dump.state.
 *
 * Offsets do not survive a restore.  A message is named by its rank: how many
 * of its queue's came before it in the dump.
 */
#ifndef MQ_ITEM_H
#define MQ_ITEM_H

#include "store/message.h"

/* The numbers are stored, in mq_dump.staged. */
typedef enum MqItemKind
{
	MQ_ITEM_QUEUE,	  /* has "rank" messages, with that digest and last id */
	MQ_ITEM_TAIL,	  /* likewise, once its queued ones are counted too */
	MQ_ITEM_GROUP,	  /* the topic has it */
	MQ_ITEM_QUEUED,	  /* a message that the topic's table did not show yet */
	MQ_ITEM_DELAYED,  /* or one that has yet to join its queue */
	MQ_ITEM_HELD,	  /* one that is only left as pending; with a rank if its
					   * order matters */
	MQ_ITEM_BOOKMARK, /* at that rank, having missed "number" messages */
	MQ_ITEM_PASSED,	  /* "number" messages from that rank on */
	MQ_ITEM_RETRYING, /* the message of that rank, or the held one of that
					   * number */
	MQ_ITEM_DEAD,	  /* likewise */
	MQ_ITEM_END,	  /* of "number" items; has the topic's last id */
	MQ_ITEM_KINDS
} MqItemKind;

/* In place of a rank or a number. */
#define MQ_NONE (-1)

typedef struct MqItem
{
	MqItemKind kind;
	const char *group;	  /* or NULL */
	const char *consumer; /* or NULL */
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
	bool is_inexact; /* of a group; at the end, of delays and pending ones */
} MqItem;

/* Of a sequence of ids, from 0.  Never negative, and the same on any machine. */
static inline int64
mq_fold_id(int64 digest, const pg_uuid_t *id)
{
	uint64 sum = digest;

	for (int i = 0; i < UUID_LEN; i++)
		sum = sum * 257 + id->data[i];
	return sum & PG_INT64_MAX;
}

#endif

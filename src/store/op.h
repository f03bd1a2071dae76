/*
 * op.h
 *	  Operations: the changes to the store's small state, and their rules.
 */
#ifndef MQ_OP_H
#define MQ_OP_H

#include "lib/stringinfo.h"

#include "store/layout.h"

#define MQ_ALIGN(size) TYPEALIGN64(8, size)

/* The numbers are part of the format. */
typedef enum MqOpKind
{
	MQ_OP_TOMBSTONE = 1, /* value entries from offset on, of "id" bytes */
	MQ_OP_BOOKMARK, /* the next offset to read; value counts those missed */
	MQ_OP_ADVANCE,	/* likewise, but it only rises: see missed.c */
	MQ_OP_GROUP,	/* value holds MQ_GROUP_* flags */
	MQ_OP_DROP_GROUP,
	MQ_OP_DROP_CONSUMER,
	MQ_OP_RENAME_TOPIC,
	MQ_OP_DROP_TOPIC,
	MQ_OP_SETTING,	/* "id" is which; offset and value are an MqSetting's */
	MQ_OP_REMOVE,	/* bit n of "id" is for offset + n; value bytes in all */
	MQ_OP_TRUNCATE, /* all before offset goes: value messages, of "id" bytes */
	MQ_OP_PASS,		/* value offsets from offset on are done with */
	MQ_OP_MISS,		/* only from 1.1: those before offset have expired */
	MQ_OP_COVER,	/* the verdict goes from position "offset" up to "value" */
	MQ_OP_OPEN,		/* but not for transaction "id": see MqOpenXact */
	MQ_OP_OLD_TOMBSTONE, /* value entries from offset were tombstones already */
	MQ_OP_ENDING /* the message at offset, just compacted, ended its key */
} MqOpKind;

#define MQ_GROUP_KEEP_UNREAD 0x01
#define MQ_GROUP_BROADCAST 0x02
#define MQ_GROUP_HANDLER 0x04
#define MQ_GROUP_PAUSED 0x08 /* only set with a handler */

/* Followed by a name, padded with zeros. */
typedef struct MqOp
{
	uint8 kind;
	uint8 name_size; /* a multiple of 8; with the NUL, unless 0 */
	int16 queue;
	uint32 topic;
	uint64 version; /* where it first stood in the log, or 0 for here */
	uint64 id;		/* of the group */
	int64 offset;
	int64 value;
} MqOp;

/*
 * What an operation changes.  The writer applies all of them; those on the
 * last three are also published by the backend that commits them.
 */
typedef enum MqOpTarget
{
	MQ_ON_VERDICTS = 1, /* has no topic */
	MQ_ON_ENTRIES,
	MQ_ON_TOPIC,
	MQ_ON_SETTING,
	MQ_ON_SUBSCRIBER,
	MQ_ON_BOOKMARK
} MqOpTarget;

typedef struct MqOpRules
{
	MqOpTarget target;
	bool may_be_lost; /* its commit goes ahead if the store cannot take it */
	bool with_topic;  /* it counts in a TOPIC record, for the new topic */
} MqOpRules;

extern const MqOpRules *mq_op_rules(int kind);
extern bool mq_op_is_sound(const MqOp *op, size_t available);
extern void mq_op_add(StringInfo ops, const MqOp *op, const char *name);
extern void mq_op_add_tombstone(StringInfo ops, int *last, uint32 topic,
								int queue, int64 offset, uint32 size);

static inline const char *
mq_op_name(const MqOp *op)
{
	return op->name_size ? (const char *) (op + 1) : "";
}

static inline uint32
mq_op_size(const MqOp *op)
{
	return sizeof(MqOp) + op->name_size;
}

static inline bool
mq_op_is_published(const MqOp *op)
{
	return mq_op_rules(op->kind)->target >= MQ_ON_SETTING;
}

#endif

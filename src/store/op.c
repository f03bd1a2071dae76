/*
 * op.c
 *	  Operations: the changes to the store's small state, and their rules.
 */
#include "postgres.h"

#include "store/op.h"
#include "store/setting.h"

StaticAssertDecl(sizeof(MqOp) == 40, "MqOp is part of the format");

static const MqOpRules rules[] = {
	[MQ_OP_TOMBSTONE] = {.target = MQ_ON_ENTRIES},
	[MQ_OP_BOOKMARK] = {.target = MQ_ON_BOOKMARK},
	[MQ_OP_ADVANCE] = {.target = MQ_ON_BOOKMARK},
	[MQ_OP_GROUP] = {.target = MQ_ON_SUBSCRIBER, .with_topic = true},
	[MQ_OP_DROP_GROUP] = {.target = MQ_ON_SUBSCRIBER},
	[MQ_OP_DROP_CONSUMER] = {.target = MQ_ON_SUBSCRIBER},
	[MQ_OP_RENAME_TOPIC] = {.target = MQ_ON_TOPIC, .may_be_lost = true},
	[MQ_OP_DROP_TOPIC] = {.target = MQ_ON_TOPIC, .may_be_lost = true},
	[MQ_OP_SETTING] = {.target = MQ_ON_SETTING, .with_topic = true},
	[MQ_OP_REMOVE] = {.target = MQ_ON_ENTRIES},
	[MQ_OP_TRUNCATE] = {.target = MQ_ON_ENTRIES},
	[MQ_OP_PASS] = {.target = MQ_ON_SUBSCRIBER},
	[MQ_OP_COVER] = {.target = MQ_ON_VERDICTS},
	[MQ_OP_OPEN] = {.target = MQ_ON_VERDICTS},
	[MQ_OP_OLD_TOMBSTONE] = {.target = MQ_ON_ENTRIES},
	[MQ_OP_ENDING] = {.target = MQ_ON_ENTRIES},
	[MQ_OP_MISS] = {.target = MQ_ON_SUBSCRIBER},
};

/* NULL for a kind that this version does not know. */
const MqOpRules *
mq_op_rules(int kind)
{
	return kind > 0 && kind < (int) lengthof(rules) ? &rules[kind] : NULL;
}

/* Whether an operation is whole within so many bytes, and can be applied. */
bool
mq_op_is_sound(const MqOp *op, size_t available)
{
	return available >= sizeof(MqOp) && mq_op_rules(op->kind) &&
		   op->name_size % 8 == 0 && op->name_size <= NAMEDATALEN &&
		   mq_op_size(op) <= available && op->queue >= MQ_FIRST_QUEUE &&
		   op->queue < MQ_MAX_QUEUES && op->offset >= 0 && op->value >= 0 &&
		   (op->kind != MQ_OP_PASS ||
			op->value <= PG_INT64_MAX / 2 - op->offset) &&
		   (op->kind != MQ_OP_SETTING ||
			(op->id < MQ_TOPIC_SETTINGS &&
			 mq_setting_is_sound(op->offset, op->value))) &&
		   (op->name_size == 0 || mq_op_name(op)[op->name_size - 1] == '\0');
}

void
mq_op_add(StringInfo ops, const MqOp *op, const char *name)
{
	char padded[NAMEDATALEN] = {0};
	MqOp copy = *op;

	strlcpy(padded, name, sizeof(padded));
	copy.name_size = padded[0] ? MQ_ALIGN(strlen(padded) + 1) : 0;
	enlargeStringInfo(ops, mq_op_size(&copy));
	appendBinaryStringInfo(ops, (const char *) &copy, sizeof(copy));
	appendBinaryStringInfo(ops, padded, copy.name_size);
}

/* Add a tombstone, or widen the one at *last (-1 for none) if they touch. */
void
mq_op_add_tombstone(StringInfo ops, int *last, uint32 topic, int queue,
					int64 offset, uint32 size)
{
	MqOp tombstone = {.kind = MQ_OP_TOMBSTONE,
					  .queue = queue,
					  .topic = topic,
					  .id = size,
					  .offset = offset,
					  .value = 1};
	MqOp *previous = *last >= 0 ? (MqOp *) (ops->data + *last) : NULL;

	if (previous && previous->topic == topic && previous->queue == queue &&
		previous->offset + previous->value == offset)
	{
		previous->value++;
		previous->id += size;
		return;
	}
	*last = ops->len;
	mq_op_add(ops, &tombstone, "");
}

/*
 * registry.c
 *	  Keeping the store's topics in step with the catalog, which is the truth.
 *
 * What is done here counts at once, whatever becomes of the transaction.
 */
#include "postgres.h"

#include "storage/ipc.h"

#include "backend/consume/group.h"
#include "backend/registry.h"
#include "log/request.h"

/* Groups beyond these are made known by their next mq_subscribe(). */
#define MAX_OPS_BYTES (256 * 1024)

static void
append_now(MqRecordType type, const MqTopicHead *head,
		   const StringInfoData *ops)
{
	MqRecord header = {.type = type, .flags = MQ_SETTLED};
	StringInfoData buffer;

	initStringInfo(&buffer);
	mq_record_add(&buffer, &header, NULL, head, head ? sizeof(*head) : 0,
				  ops->data, ops->len);
	mq_append(buffer.data, buffer.len, MQ_FOR_CONSUMING);
	mq_wait_for_ring();
	pfree(buffer.data);
}

void
mq_apply_now(const StringInfoData *ops)
{
	append_now(MQ_RECORD_CONTROL, NULL, ops);
}

static void
unreserve(int code, Datum charge)
{
	(void) code;
	mq_area_unreserve((MqCharge *) DatumGetPointer(charge));
}

/*
 * It may come with settings (MqOp pointers) and, from a template database, with
 * groups (MqGroup pointers).
 */
MqTopic *
mq_register_topic(const MqTopicHead *head, Oid owner, List *settings,
				  List *groups)
{
	uint64 bytes = mq_area_cost(mq_topic_size(head->queues)) +
				   list_length(groups) *
					   mq_area_cost(mq_subscriber_size(head->queues, false));
	StringInfoData ops;
	MqCharge charge;
	MqTopic *topic;
	ListCell *cell;

	initStringInfo(&ops);
	foreach(cell, settings)
		mq_op_add(&ops, lfirst(cell), "");
	foreach(cell, groups)
	{
		const MqGroup *group = lfirst(cell);
		MqOp op = mq_group_op(group);

		if (ops.len < MAX_OPS_BYTES)
			mq_op_add(&ops, &op, group->name);
	}

	/* The writer allocates them, and cannot be refused. */
	mq_area_reserve(&charge, head->database, owner, bytes);
	PG_ENSURE_ERROR_CLEANUP(unreserve, PointerGetDatum(&charge));
	{
		append_now(MQ_RECORD_TOPIC, head, &ops);
	}
	PG_END_ENSURE_ERROR_CLEANUP(unreserve, PointerGetDatum(&charge));
	unreserve(0, PointerGetDatum(&charge));

	topic = mq_topic_pin(head->database, head->relation);
	if (!topic)
		elog(ERROR, "topic \"%s\" did not appear in the store", head->name);
	mq_topic_note_owner(topic, owner);
	return topic;
}

/* A database's topics, or all for InvalidOid; pinned. */
List *
mq_store_topics(Oid database)
{
	List *topics = NIL;

	for (MqTopic *topic = mq_topic_pin_after(0); topic;
		 topic = mq_topic_pin_after(topic->id))
		if (!OidIsValid(database) || topic->head.database == database)
			topics = lappend(topics, topic);
	return topics;
}

/* Drop topics that the catalog no longer has. */
void
mq_forget_now(List *topics)
{
	StringInfoData ops;
	ListCell *cell;

	initStringInfo(&ops);
	foreach(cell, topics)
	{
		MqOp op = {.kind = MQ_OP_DROP_TOPIC,
				   .topic = ((MqTopic *) lfirst(cell))->id};

		mq_op_add(&ops, &op, "");
		if (ops.len < MAX_OPS_BYTES && lnext(topics, cell))
			continue;
		mq_apply_now(&ops);
		resetStringInfo(&ops);
	}
}

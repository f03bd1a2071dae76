/*
 * checks.c
 *	  Enforcing a topic's CHECK constraints.
 *
 * The server keeps them for a foreign table, but neither checks new rows nor
 * validates old ones.  A send is checked once it has its id and queue, so it is
 * in the buffer by then, and the ERROR takes it back.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/sysattr.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/pg_constraint.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "optimizer/optimizer.h"
#include "utils/builtins.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "api/checks.h"
#include "backend/read/cursor.h"
#include "backend/read/scan.h"
#include "backend/send/buffer.h"
#include "backend/xact.h"
#include "compat.h"
#include "datum/row.h"
#include "log/request.h"
#include "schema/topics.h"
#include "store/files/readers.h"

#define CACHED_CHECKERS 8

/* Some constraints of a topic, ready to run.  All of it is in its EState. */
typedef struct Checker
{
	EState *estate;
	List *names;
	List *expressions; /* an ExprState for each */
	TupleTableSlot *slot;
	MqRowSource source;

	/* What it was made for. */
	Oid relation;
	Oid user;
	uint64 catalog_changes;
	uint64 epoch;
	TimestampTz statement;
	MemoryContextCallback at_reset;
} Checker;

/* By relation.  Each goes with the transaction at the latest. */
static Checker *cached[CACHED_CHECKERS];

static void
forget(void *argument)
{
	Checker *checker = argument;

	if (cached[checker->relation % CACHED_CHECKERS] == checker)
		cached[checker->relation % CACHED_CHECKERS] = NULL;
}

/* For the constraint of a name, or with NULL for all.  The table is locked. */
static Checker *
make_checker(Oid relation, const char *name)
{
	EState *estate = CreateExecutorState();
	MemoryContext caller = MemoryContextSwitchTo(estate->es_query_cxt);
	Checker *checker = palloc(sizeof(Checker));
	Relation table = table_open(relation, NoLock);
	TupleDesc descriptor = CreateTupleDescCopyConstr(RelationGetDescr(table));
	const TupleConstr *constraints = descriptor->constr;

	*checker = (Checker){
		.estate = estate,
		.slot = MakeSingleTupleTableSlot(descriptor, &TTSOpsVirtual),
		.source = {CStringGetTextDatum(RelationGetRelationName(table)), 1, 0},
		.relation = relation,
		.user = GetUserId(),
		.catalog_changes = mq_catalog_changes,
		.epoch = mq_xact_epoch,
		.statement = GetCurrentStatementStartTimestamp(),
		.at_reset = {.func = forget, .arg = checker}};
	table_close(table, NoLock);
	mq_check_message_columns(descriptor, 0);
	MemoryContextRegisterResetCallback(estate->es_query_cxt,
									   &checker->at_reset);
	for (int i = 0; constraints && i < constraints->num_check; i++)
	{
		const ConstrCheck *check = &constraints->check[i];
		Node *expression = stringToNode(check->ccbin);

		if (!mq_check_is_enforced(check) ||
			(name && strcmp(name, check->ccname) != 0))
			continue;
		checker->source.columns |= mq_columns_used(expression, 1);
		checker->names = lappend(checker->names, check->ccname);
		checker->expressions = lappend(checker->expressions,
									   ExecPrepareExpr((Expr *) expression,
													   estate));
	}
	MemoryContextSwitchTo(caller);
	return checker;
}

/* Copies the message, so that no constraint runs while files are being read. */
static void
load_row(Checker *checker, const MqMessage *message)
{
	TupleTableSlot *slot = ExecClearTuple(checker->slot);
	MemoryContext caller;

	ResetPerTupleExprContext(checker->estate);
	caller = MemoryContextSwitchTo(GetPerTupleMemoryContext(checker->estate));
	mq_row_of(message, &checker->source, slot->tts_values, slot->tts_isnull);
	ExecStoreVirtualTuple(slot)->tts_tableOid = checker->relation;
	MemoryContextSwitchTo(caller);
}

static void
check_row(Checker *checker, bool is_new)
{
	ExprContext *context = GetPerTupleExprContext(checker->estate);
	ListCell *name;
	ListCell *expression;

	context->ecxt_scantuple = checker->slot;
	forboth(name, checker->names, expression, checker->expressions)
	{
		const char *constraint = lfirst(name);
		Relation table;

		if (ExecCheck(lfirst(expression), context))
			continue;
		table = table_open(checker->relation, NoLock);
		ereport(
			ERROR,
			(errcode(ERRCODE_CHECK_VIOLATION),
			 is_new ?
				 errmsg(
					 "new message for topic \"%s\" violates check constraint \"%s\"",
					 RelationGetRelationName(table), constraint) :
				 errmsg(
					 "check constraint \"%s\" of topic \"%s\" is violated by some message",
					 constraint, RelationGetRelationName(table)),
			 errtableconstraint(table, constraint)));
	}
}

/* For a topic that has constraints.  The message's head is complete. */
void
mq_check_send(Oid relation, const MqMessage *message)
{
	Checker **place = &cached[relation % CACHED_CHECKERS];
	Checker *checker = *place;

	/* It is ours alone meanwhile: a constraint's function may send, or fail. */
	*place = NULL;
	if (checker &&
		(checker->relation != relation || checker->user != GetUserId() ||
		 checker->catalog_changes != mq_catalog_changes ||
		 checker->epoch != mq_xact_epoch ||
		 checker->statement != GetCurrentStatementStartTimestamp()))
	{
		FreeExecutorState(checker->estate);
		checker = NULL;
	}
	if (!checker)
		checker = make_checker(relation, NULL);
	MemoryContextSetParent(checker->estate->es_query_cxt,
						   CurrentMemoryContext);

	load_row(checker, message);
	check_row(checker, true);

	if (*place)
		FreeExecutorState((*place)->estate);
	MemoryContextSetParent(checker->estate->es_query_cxt,
						   TopTransactionContext);
	*place = checker;
}

/* To its very end, where the worker may be copying messages meanwhile. */
static void
validate_waiting(Checker *checker, MqTopic *topic, int queue,
				 Snapshot snapshot)
{
	MqVisibility visibility = {.snapshot = snapshot};
	MqCursor cursor = {0};

	while (cursor.offset < mq_queue_end(topic, queue))
	{
		MqMessage message;
		bool found;

		mq_wait_for_topic(topic);
		mq_cursor_open(&cursor, topic, queue, cursor.offset, NULL,
					   &visibility);
		mq_begin_reading();
		found = mq_cursor_find(&cursor, &message);
		if (found)
			load_row(checker, &message);
		mq_end_reading();
		if (found)
			check_row(checker, false);
		if (found || cursor.blocked)
			mq_cursor_step(&cursor);
	}
}

/* In the order in which a message moves on, so that none is missed. */
static void
validate(Checker *checker, MqTopic *topic)
{
	Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
	MqBufferScan own;
	MqMessage message;
	MqScan *scan;
	uint32 ignored;
	bool found;

	mq_buffer_scan_begin(&own, topic->id, snapshot->curcid);
	while (mq_buffer_next(&own, &ignored, &message))
		if (message.address.queue == MQ_DELAYED_QUEUE &&
			mq_buffer_shows(&message, snapshot->curcid))
		{
			load_row(checker, &message);
			check_row(checker, false);
		}
	validate_waiting(checker, topic, MQ_PREPARED_QUEUE, snapshot);
	validate_waiting(checker, topic, MQ_DELAYED_QUEUE, snapshot);

	scan = mq_scan_begin(checker->relation, topic, &MQ_WHOLE_TOPIC, snapshot,
						 false, NULL);
	do
	{
		mq_begin_reading();
		found = mq_scan_next(scan, snapshot, &message);
		if (found)
			load_row(checker, &message);
		mq_end_reading();
		if (found)
			check_row(checker, false);
	} while (found);
	UnregisterSnapshot(snapshot);
}

/* After any table's constraint has been added or validated. */
void
mq_check_new_constraint(Oid constraint)
{
	HeapTuple tuple = SearchSysCacheCopy1(CONSTROID,
										  ObjectIdGetDatum(constraint));
	Form_pg_constraint form = tuple ? (Form_pg_constraint) GETSTRUCT(tuple) :
									  NULL;
	Checker *checker;
	MqTopic *topic;

	if (!form || form->contype != CONSTRAINT_CHECK ||
		!mq_is_topic(form->conrelid))
		return;
	checker = make_checker(form->conrelid, NameStr(form->conname));
	if (checker->source.columns & MQ_ASSIGNED_AT_COMMIT)
		ereport(
			ERROR,
			(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			 errmsg(
				 "check constraint \"%s\" uses a column that is assigned at commit",
				 NameStr(form->conname)),
			 errdetail(
				 "A message has no queue_offset, stored_at or log_offset when it is sent.")));
	topic = form->convalidated ? mq_topic_for_reading(form->conrelid) : NULL;
	if (topic)
		validate(checker, topic);
	FreeExecutorState(checker->estate);
}

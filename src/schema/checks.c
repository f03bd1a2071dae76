/*
 * checks.c
 *	  Enforcing a topic's CHECK constraints.
 *
 * The server keeps them for a foreign table, but neither checks new rows nor
 * validates old ones.  A send is checked once it has its id and queue, so it is
 * in the buffer by then, and the ERROR takes it back.
 *
 * No message in a queue, or waiting to join one, may violate a valid constraint.
 * So a restore checks only where the constraints are not those of the dumped
 * topic.  A check might otherwise fail for want of a table that comes later.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/sysattr.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/pg_constraint.h"
#include "common/hashfn.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "optimizer/optimizer.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "backend/lock.h"
#include "backend/read/cursor.h"
#include "backend/read/scan.h"
#include "backend/send/buffer.h"
#include "backend/xact.h"
#include "compat.h"
#include "datum/row.h"
#include "log/read/reader.h"
#include "log/request.h"
#include "schema/checks.h"
#include "schema/topics.h"
#include "store/files/readers.h"

#define CACHED_CHECKERS 8

/* Why messages are checked, which decides against what. */
typedef enum Occasion
{
	SENDING,	/* every constraint */
	RESTORING,	/* the valid ones: a dump may have what the others refuse */
	VALIDATING, /* one, by its name */
	RENAMING	/* the valid ones that use the topic's name */
} Occasion;

/* Some constraints of a topic, ready to run.  All of it is in its EState. */
typedef struct Checker
{
	EState *estate;
	List *names;
	List *clauses;	   /* an Expr for each */
	List *expressions; /* an ExprState for each, from the first row on */
	TupleTableSlot *slot;
	MqRowSource source;
	int64 digest; /* if it is for a restore */

	/* What it was made for. */
	Oid relation;
	Occasion occasion;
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

static bool
applies(const ConstrCheck *check, uint32 columns, Occasion occasion,
		const char *name)
{
	if (!mq_check_is_enforced(check))
		return false;
	if (occasion == VALIDATING)
		return strcmp(name, check->ccname) == 0;
	if (occasion == RENAMING)
		return check->ccvalid && (columns & 1U << MQ_COL_TOPIC);
	return check->ccvalid || occasion == SENDING;
}

/*
 * A constraint as SQL that is the same after a restore, in any session.  The
 * pretty form hides how its ANDs were nested, which a dump loses.
 */
static const char *
canonical_sql(Datum clause, Oid relation)
{
	static const char *const settings[][2] = {{"bytea_output", "hex"},
											  {"DateStyle", "ISO"},
											  {"extra_float_digits", "1"},
											  {"IntervalStyle", "postgres"},
											  {"lc_monetary", "C"},
											  {"quote_all_identifiers", "off"},
											  {"search_path", "pg_catalog"},
											  {"standard_conforming_strings",
											   "on"},
											  {"TimeZone", "GMT"}};
	int settings_level = NewGUCNestLevel();
	char *sql;

	for (int i = 0; i < (int) lengthof(settings); i++)
		set_config_option(settings[i][0], settings[i][1], PGC_USERSET,
						  PGC_S_SESSION, GUC_ACTION_SAVE, true, 0, false);
	sql = TextDatumGetCString(DirectFunctionCall3(pg_get_expr_ext, clause,
												  ObjectIdGetDatum(relation),
												  BoolGetDatum(true)));
	AtEOXact_GUC(true, settings_level);
	return sql;
}

/*
 * A digest in 56 bits of a topic's valid constraints as SQL, or MQ_NO_CHECKS.
 * The table is locked.  With a NULL snapshot, it is of the present ones.
 */
int64
mq_checks_digest(Oid relation, Snapshot snapshot)
{
	Relation catalog = table_open(ConstraintRelationId, AccessShareLock);
	int64 digest = MQ_NO_CHECKS;
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple tuple;

	ScanKeyInit(&key, Anum_pg_constraint_conrelid, BTEqualStrategyNumber,
				F_OIDEQ, ObjectIdGetDatum(relation));
	scan = systable_beginscan(catalog, ConstraintRelidTypidNameIndexId, true,
							  snapshot, 1, &key);
	while ((tuple = systable_getnext(scan)))
	{
		bool is_null;
		Datum clause = heap_getattr(tuple, Anum_pg_constraint_conbin,
									RelationGetDescr(catalog), &is_null);
		const char *sql;

		/* One that has been dropped since may name objects that have gone. */
		if (is_null ||
			!((Form_pg_constraint) GETSTRUCT(tuple))->convalidated ||
			!SearchSysCacheExists1(
				CONSTROID, ObjectIdGetDatum(
							   ((Form_pg_constraint) GETSTRUCT(tuple))->oid)))
			continue;
		sql = canonical_sql(clause, relation);
		digest = (int64) (hash_bytes_extended((const unsigned char *) sql,
											  (int) strlen(sql), digest) >>
						  8) |
				 1;
	}
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return digest;
}

/* The table is locked. */
static Checker *
make_checker(Oid relation, Occasion occasion, const char *name)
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
		.occasion = occasion,
		.user = GetUserId(),
		.catalog_changes = mq_catalog_changes,
		.epoch = mq_xact_epoch,
		.statement = GetCurrentStatementStartTimestamp(),
		.at_reset = {.func = forget, .arg = checker}};
	table_close(table, NoLock);
	mq_check_message_columns(descriptor, 0);
	if (occasion == RESTORING)
		checker->digest = mq_checks_digest(relation, NULL);
	MemoryContextRegisterResetCallback(estate->es_query_cxt,
									   &checker->at_reset);
	for (int i = 0; constraints && i < constraints->num_check; i++)
	{
		const ConstrCheck *check = &constraints->check[i];
		Node *expression = stringToNode(check->ccbin);
		uint32 columns = mq_columns_used(expression, 1);

		if (!applies(check, columns, occasion, name))
			continue;
		checker->source.columns |= columns;
		checker->names = lappend(checker->names, check->ccname);
		checker->clauses = lappend(checker->clauses, expression);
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
report_violation(const Checker *checker, const char *constraint)
{
	Relation table = table_open(checker->relation, NoLock);
	const char *topic = RelationGetRelationName(table);

	if (checker->occasion == SENDING)
		ereport(
			ERROR,
			(errcode(ERRCODE_CHECK_VIOLATION),
			 errmsg(
				 "new message for topic \"%s\" violates check constraint \"%s\"",
				 topic, constraint),
			 errtableconstraint(table, constraint)));
	if (checker->occasion == RESTORING)
		ereport(
			ERROR,
			(errcode(ERRCODE_CHECK_VIOLATION),
			 errmsg(
				 "restored message for topic \"%s\" violates check constraint \"%s\"",
				 topic, constraint),
			 errhint(
				 "Drop the constraint, or add it again as NOT VALID. Then repeat what failed, which may have had other topics' data too."),
			 errtableconstraint(table, constraint)));
	ereport(
		ERROR,
		(errcode(ERRCODE_CHECK_VIOLATION),
		 errmsg(
			 "check constraint \"%s\" of topic \"%s\" is violated by some message",
			 constraint, topic),
		 errtableconstraint(table, constraint)));
}

static void
check_row(Checker *checker)
{
	ExprContext *context = GetPerTupleExprContext(checker->estate);
	ListCell *name;
	ListCell *expression;

	/*
	 * Not before there is a row: planning parses the bodies of SQL functions,
	 * and a restore may create the topic before what those name.
	 */
	if (checker->expressions == NIL)
		checker->expressions = ExecPrepareExprList(checker->clauses,
												   checker->estate);
	context->ecxt_scantuple = checker->slot;
	forboth(name, checker->names, expression, checker->expressions)
		if (!ExecCheck(lfirst(expression), context))
			report_violation(checker, lfirst(name));
}

/*
 * A restore passes over the constraints that are NOT VALID, and VALIDATE cannot
 * see what it has yet to commit.  So one of them has to wait for the other.
 */
static void
keep_out_validation(Oid relation)
{
	Relation table = table_open(relation, NoLock);
	const TupleConstr *constraints = RelationGetDescr(table)->constr;
	bool are_valid = true;
	ResourceOwner caller;

	for (int i = 0; constraints && i < constraints->num_check; i++)
		are_valid &= constraints->check[i].ccvalid;
	table_close(table, NoLock);
	if (are_valid)
		return;
	caller = mq_lock_for_transaction();
	LockRelationOid(relation, ShareUpdateExclusiveLock);
	CurrentResourceOwner = caller;
}

/* It is ours alone until put back: a constraint's function may send, or fail. */
static Checker *
take_checker(Oid relation, Occasion occasion)
{
	Checker *checker = cached[relation % CACHED_CHECKERS];

	cached[relation % CACHED_CHECKERS] = NULL;
	if (checker &&
		(checker->relation != relation || checker->occasion != occasion ||
		 checker->user != GetUserId() ||
		 checker->catalog_changes != mq_catalog_changes ||
		 checker->epoch != mq_xact_epoch ||
		 checker->statement != GetCurrentStatementStartTimestamp()))
	{
		FreeExecutorState(checker->estate);
		checker = NULL;
	}
	if (!checker && occasion == RESTORING)
		keep_out_validation(relation);
	if (!checker)
		checker = make_checker(relation, occasion, NULL);
	MemoryContextSetParent(checker->estate->es_query_cxt,
						   CurrentMemoryContext);
	return checker;
}

static void
put_back(Checker *checker)
{
	Checker **place = &cached[checker->relation % CACHED_CHECKERS];

	if (*place)
		FreeExecutorState((*place)->estate);
	MemoryContextSetParent(checker->estate->es_query_cxt,
						   TopTransactionContext);
	*place = checker;
}

/* For a topic that has constraints.  The message's head is complete. */
void
mq_check_send(Oid relation, const MqMessage *message)
{
	Checker *checker = take_checker(relation, SENDING);

	load_row(checker, message);
	check_row(checker);
	put_back(checker);
}

/* A restore asks this for each message.  The table is locked. */
static bool
has_checks(Oid relation)
{
	static struct
	{
		Oid relation;
		uint64 catalog_changes;
		bool has_checks;
	} last;

	if (last.relation != relation ||
		last.catalog_changes != mq_catalog_changes)
	{
		/* Only a topic that was looked up has its changes counted. */
		Relation table = mq_is_topic(relation) ? table_open(relation, NoLock) :
												 NULL;

		last.relation = relation;
		last.catalog_changes = mq_catalog_changes;
		last.has_checks = table && table->rd_rel->relchecks > 0;
		if (table)
			table_close(table, NoLock);
	}
	return last.has_checks;
}

/*
 * For any topic, and a message that is not in the store's files.  "passed" is the
 * digest of the constraints that it is known to satisfy.
 */
void
mq_check_restored(Oid relation, const MqMessage *message, int64 passed)
{
	Checker *checker;

	if (!has_checks(relation))
		return;
	checker = take_checker(relation, RESTORING);
	if (checker->digest != passed)
	{
		load_row(checker, message);
		check_row(checker);
	}
	put_back(checker);
}

/* For one that a restore has appended unchecked, and leaves in its queue. */
void
mq_check_left_in_queue(MqTopic *topic, const MqAddress *address,
					   MqVisibility *visibility)
{
	MqMessage message;
	MqRemover ignored;
	Checker *checker;
	MqDamage damage;
	MqFound found;
	bool is_there;

	if (!has_checks(topic->head.relation))
		return;
	checker = take_checker(topic->head.relation, RESTORING);
	mq_begin_reading();
	found = mq_read_queued(topic, address->queue, address->offset, &message,
						   &damage);
	if (found == MQ_FOUND_DAMAGE)
		mq_meet_damage(&damage);
	is_there = found == MQ_FOUND &&
			   mq_message_visibility(visibility, MQ_ALL_COMMANDS, topic,
									 &message, &ignored) == MQ_VISIBLE;
	if (is_there)
		load_row(checker, &message);
	mq_end_reading();
	if (is_there)
		check_row(checker);
	put_back(checker);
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
			check_row(checker);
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
			check_row(checker);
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
			check_row(checker);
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
	checker = make_checker(form->conrelid, VALIDATING, NameStr(form->conname));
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

static void
validate_topic(Oid relation, Occasion occasion)
{
	Checker *checker;
	MqTopic *topic;

	if (!has_checks(relation))
		return;
	checker = take_checker(relation, occasion);
	topic = checker->names != NIL ? mq_topic_for_reading(relation) : NULL;
	if (topic)
		validate(checker, topic);
	FreeExecutorState(checker->estate);
}

/* The new name is in the column "topic" of each message. */
void
mq_check_renamed_topic(Oid relation)
{
	validate_topic(relation, RENAMING);
}

/* For a restore that no longer knows which messages it has left unchecked. */
void
mq_check_restored_topic(Oid relation)
{
	validate_topic(relation, RESTORING);
}

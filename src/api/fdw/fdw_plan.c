/*
 * fdw_plan.c
 *	  Planning a scan of a topic's table.
 *
 * Ranges of queues, offsets and times are counted in the store itself, and
 * tags are sampled there.  The hash index is asked about keys.
 */
#include "postgres.h"

#include "access/sysattr.h"
#include "access/table.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "optimizer/cost.h"
#include "optimizer/optimizer.h"
#include "optimizer/pathnode.h"
#include "optimizer/paths.h"
#include "optimizer/planmain.h"
#include "optimizer/restrictinfo.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/selfuncs.h"
#include "utils/typcache.h"

#include "api/fdw/fdw_condition.h"
#include "api/fdw/fdw_plan.h"
#include "api/fdw/fdw_scan.h"
#include "api/fdw/fdw_statistics.h"
#include "api/query/paging.h"
#include "backend/read/lookup.h"
#include "backend/read/parallel.h"
#include "compat.h"
#include "log/request.h"
#include "schema/topics.h"

#define ROWS_PER_EXTRA_KEY 4
#define MAX_PROBED_KEYS 16
#define UNKNOWN_ARRAY_LENGTH 10
#define LEADER_COST_PER_WORKER 0.3

typedef struct Estimate
{
	bool is_lookup;
	double read; /* messages that the store hands over */
	double rows; /* those that pass all conditions */
	Cost startup;
	Cost total;
	List *order; /* pathkeys */
	bool is_backward;
	bool by_time;
} Estimate;

/* A relation's fdw_private. */
typedef struct Planning
{
	MqTopic *topic; /* NULL if the store has never heard of it */
	MqReadMode mode;
	List *joins;	/* the join clauses that the store could use */
	Estimate plain; /* without any of those */
} Planning;

/* What is known of some conditions at planning time. */
typedef struct Narrowing
{
	MqScanBounds bounds;
	double selectivity; /* of those whose values are not */
	double tag_share;	/* likewise, but each entry is looked at */
	bool one_queue;
	double lookups;	  /* in the hash index, or 0 */
	double looked_up; /* the rows that they find */
} Narrowing;

/* The keys are NULL if they are not known yet. */
static double
rows_with_keys(MqTopic *topic, MqColumn column, const Datum *keys, int count,
			   double entries)
{
	int probes = Min(count, MAX_PROBED_KEYS);
	double rows = 0;

	if (column == MQ_COL_ID || count == 0)
		return count;
	if (!keys && column == MQ_COL_KEY)
		return count * entries * mq_share_of_one_value(topic, column);
	if (!keys)
		return count * ROWS_PER_EXTRA_KEY;
	for (int i = 0; i < probes; i++)
	{
		const char *key = TextDatumGetCString(
			keys[(int64) i * count / probes]);
		MqSought sought = mq_sought(column == MQ_COL_KEY ? MQ_BY_KEY :
														   MQ_BY_ANY_KEY,
									key, strlen(key));

		rows += mq_lookup_estimate(topic, &sought);
	}
	return rows * count / probes;
}

static void
narrow(PlannerInfo *root, MqTopic *topic, const MqCondition *condition,
	   double entries, Narrowing *narrowing)
{
	const Const *known =
		(Const *) estimate_expression_value(root, (Node *) condition->value);
	NullableDatum value = {0};
	const Datum *values = NULL;
	int count = condition->is_array ? UNKNOWN_ARRAY_LENGTH : 1;

	if (IsA(known, Const))
	{
		value = (NullableDatum){known->constvalue, known->constisnull};
		values = mq_condition_values(condition, value, &count);
	}
	if (condition->column == MQ_COL_QUEUE && !condition->is_array &&
		condition->strategy == BTEqualStrategyNumber)
		narrowing->one_queue = true;
	if (condition->column == MQ_COL_EXTRA_KEYS)
		count = Min(count, 1);
	if (condition->column == MQ_COL_ID || condition->column == MQ_COL_KEY ||
		condition->column == MQ_COL_EXTRA_KEYS)
	{
		double rows = rows_with_keys(topic, condition->column, values, count,
									 entries);

		if (narrowing->lookups == 0 || rows < narrowing->looked_up)
		{
			narrowing->lookups = Max(count, 1);
			narrowing->looked_up = rows;
		}
	}
	else if (IsA(known, Const))
		mq_narrow_bounds(&narrowing->bounds, condition, value);
	else if (condition->column == MQ_COL_TAG)
		narrowing->tag_share =
			Min(count * mq_share_of_one_value(topic, MQ_COL_TAG), 1);
	else if (condition->strategy != BTEqualStrategyNumber)
		narrowing->selectivity *= DEFAULT_INEQ_SEL;
	else if (condition->column == MQ_COL_QUEUE)
		narrowing->selectivity *= Min((double) count / topic->head.queues, 1);
	else if (condition->column == MQ_COL_LOG_OFFSET)
		narrowing->selectivity *= Min(count / Max(entries, 1), 1);
	else
		narrowing->selectivity *=
			Min((double) count * topic->head.queues / Max(entries, 1), 1);
}

/* Take the order of a column, either way, if the query has a use for it. */
static void
try_order(PlannerInfo *root, RelOptInfo *relation, MqColumn column,
		  Estimate *result)
{
	Oid type = mq_column_type(column);
	Var *var = makeVar(relation->relid, column + 1, type, -1, InvalidOid, 0);
	const TypeCacheEntry *operators =
		lookup_type_cache(type, TYPECACHE_LT_OPR | TYPECACHE_GT_OPR);

	for (int backward = 0; backward <= 1 && result->order == NIL; backward++)
	{
		result->order =
			truncate_useless_pathkeys(root, relation,
									  mq_column_order(root, (Expr *) var,
													  backward ?
														  operators->gt_opr :
														  operators->lt_opr,
													  relation->relids));
		result->is_backward = backward && result->order != NIL;
		result->by_time = column == MQ_COL_STORED_AT && result->order != NIL;
	}
}

static void
estimate_scan(PlannerInfo *root, RelOptInfo *relation,
			  const Narrowing *narrowing, Estimate *result)
{
	const Planning *planning = relation->fdw_private;
	MqTopic *topic = planning->topic;
	double entries = mq_bounds_size(topic, &narrowing->bounds) *
					 narrowing->selectivity;

	result->read = entries *
				   (narrowing->bounds.filter.tags ?
						mq_bounds_tag_share(topic, &narrowing->bounds) :
						narrowing->tag_share);
	result->startup = seq_page_cost + topic->head.queues * cpu_tuple_cost;
	result->total = (entries - result->read) * cpu_operator_cost;
	if (narrowing->one_queue)
		try_order(root, relation, MQ_COL_QUEUE_OFFSET, result);
	try_order(root, relation, MQ_COL_LOG_OFFSET, result);
	try_order(root, relation, MQ_COL_STORED_AT, result);
}

static Estimate
estimate(PlannerInfo *root, RelOptInfo *relation, List *clauses)
{
	const Planning *planning = relation->fdw_private;
	MqTopic *topic = planning->topic;
	Narrowing narrowing = {.bounds = MQ_WHOLE_TOPIC,
						   .selectivity = 1,
						   .tag_share = 1};
	Estimate result = {0};
	List *others = NIL;
	QualCost quals;
	ListCell *cell;

	foreach(cell, clauses)
	{
		MqCondition condition;

		if (topic &&
			mq_condition_of(lfirst_node(RestrictInfo, cell)->clause,
							relation->relid, &condition) &&
			!mq_condition_is_search(&condition))
			narrow(root, topic, &condition, relation->tuples, &narrowing);
		else
			others = lappend(others, lfirst(cell));
	}
	if (narrowing.lookups > 0)
	{
		result.is_lookup = true;
		result.read = Min(narrowing.looked_up, relation->tuples);
		result.startup = narrowing.lookups * seq_page_cost;
	}
	else if (topic)
		estimate_scan(root, relation, &narrowing, &result);

	cost_qual_eval(&quals, clauses, root);
	result.rows = clamp_row_est(
		result.read * clauselist_selectivity(root, others, relation->relid,
											 JOIN_INNER, NULL));
	result.startup += quals.startup;
	result.total += result.startup +
					result.read * (2 * cpu_tuple_cost + quals.per_tuple);
	return result;
}

static bool
is_column(PlannerInfo *root, RelOptInfo *relation,
		  EquivalenceClass *equivalence, EquivalenceMember *member,
		  void *column)
{
	const Var *var = (Var *) member->em_expr;

	(void) root;
	(void) equivalence;
	return IsA(var, Var) && (Index) var->varno == relation->relid &&
		   var->varattno == *(const int *) column + 1;
}

static uint32
needed_columns(const RelOptInfo *relation, List *expressions)
{
	return mq_columns_used((Node *) expressions, relation->relid);
}

static List *
usable_joins(PlannerInfo *root, RelOptInfo *relation)
{
	List *clauses = list_copy(relation->joininfo);
	ListCell *cell;

	for (int column = 0; relation->has_eclass_joins && column < MQ_COLUMNS;
		 column++)
		clauses = list_concat(clauses, generate_implied_equalities_for_column(
										   root, relation, is_column, &column,
										   relation->lateral_referencers));
	foreach(cell, clauses)
	{
		RestrictInfo *clause = lfirst_node(RestrictInfo, cell);
		MqCondition condition;

		if (!join_clause_is_movable_to(clause, relation) ||
			!mq_condition_of(clause->clause, relation->relid, &condition) ||
			mq_condition_is_search(&condition))
			clauses = foreach_delete_current(clauses, cell);
	}
	return clauses;
}

static bool
has_key_or_id(List *clauses, Index relid)
{
	ListCell *cell;

	foreach(cell, clauses)
	{
		MqCondition condition;

		if (mq_condition_of(lfirst_node(RestrictInfo, cell)->clause, relid,
							&condition) &&
			!mq_condition_is_search(&condition) &&
			(condition.column == MQ_COL_KEY || condition.column == MQ_COL_ID))
			return true;
	}
	return false;
}

static bool
is_parallel_safe(PlannerInfo *root, RelOptInfo *relation, RangeTblEntry *entry)
{
	Relation table = table_open(entry->relid, NoLock);
	bool has_changed = mq_may_have_changed(table);

	(void) root;
	(void) relation;
	table_close(table, NoLock);
	return !has_changed;
}

/* Whether the statement is "SELECT *", as a dump's is. */
static bool
lists_everything(PlannerInfo *root, RelOptInfo *relation)
{
	return relation->baserestrictinfo == NIL && !root->parse->hasAggs &&
		   bms_membership(root->all_baserels) == BMS_SINGLETON &&
		   needed_columns(relation, relation->reltarget->exprs) ==
			   MQ_ALL_COLUMNS;
}

static void
get_size(PlannerInfo *root, RelOptInfo *relation, Oid table)
{
	Planning *planning = palloc(sizeof(Planning));
	MqTopic *topic = mq_topic_for_reading(table);

	if (topic)
		mq_wait_for_topic(topic);
	*planning = (Planning){.topic = topic,
						   .mode = MQ_READ_ALL,
						   .joins = usable_joins(root, relation)};

	/* Nobody goes on from what a DELETE has found. */
	if (!bms_is_member(relation->relid, root->all_result_relids))
		planning->mode = mq_read_mode(root, relation,
									  has_key_or_id(relation->baserestrictinfo,
													relation->relid) ||
										  has_key_or_id(planning->joins,
														relation->relid));

	/* Each worker would end a page elsewhere, and a listing keeps its order. */
	if (planning->mode != MQ_READ_ALL || lists_everything(root, relation))
		relation->consider_parallel = false;
	relation->fdw_private = planning;
	relation->tuples = topic ? mq_bounds_size(topic, &MQ_WHOLE_TOPIC) : 0;
	planning->plain = estimate(root, relation, relation->baserestrictinfo);
	relation->rows = planning->plain.rows;
}

static Path *
make_path(PlannerInfo *root, RelOptInfo *relation, const Estimate *cost,
		  Relids outer)
{
	const Planning *planning = relation->fdw_private;

	return (Path *) mq_foreign_path(root, relation, cost->rows, cost->startup,
									cost->total, cost->order, outer,
									list_make3(makeInteger(planning->mode),
											   makeBoolean(cost->is_backward),
											   makeBoolean(cost->by_time)));
}

/* Its rows and costs are one process's, as the server counts them. */
static void
add_parallel_path(PlannerInfo *root, RelOptInfo *relation, Estimate cost)
{
	MqTopic *topic = ((Planning *) relation->fdw_private)->topic;
	double pages = cost.read / Max(relation->tuples, 1) *
				   mq_topic_bytes(topic) / BLCKSZ;
	int workers = compute_parallel_worker(relation, pages, -1,
										  max_parallel_workers_per_gather);
	double share = workers;
	Path *path;

	if (workers == 0)
		return;
	if (parallel_leader_participation)
		share += Max(1 - LEADER_COST_PER_WORKER * workers, 0);
	cost.rows = clamp_row_est(cost.rows / share);
	cost.total = cost.startup + (cost.total - cost.startup) / share;
	cost.order = NIL;
	cost.is_backward = cost.by_time = false;
	path = make_path(root, relation, &cost, NULL);
	path->parallel_aware = true;
	path->parallel_workers = workers;
	add_partial_path(relation, path);
}

static void
add_scan_path(PlannerInfo *root, RelOptInfo *relation, Relids outer)
{
	const Planning *planning = relation->fdw_private;
	ParamPathInfo *parameters;
	Estimate cost;

	outer = bms_union(outer, relation->lateral_relids);
	parameters = get_baserel_parampathinfo(root, relation, outer);
	cost = !parameters && planning->plain.is_lookup ?
			   planning->plain :
			   estimate(root, relation,
						list_concat_copy(relation->baserestrictinfo,
										 parameters ? parameters->ppi_clauses :
													  NIL));
	if (parameters)
		parameters->ppi_rows = cost.rows = Min(cost.rows, relation->rows);
	add_path(relation, make_path(root, relation, &cost, outer));
	if (relation->consider_parallel && !parameters && !cost.is_lookup &&
		planning->topic)
		add_parallel_path(root, relation, cost);
}

/*
 * A plain path, and one for each other relation that a join could look up by.
 * A page must have one end for all its rows, so it is read once for each of
 * another relation's only if those bring its lower bound.
 */
static void
get_paths(PlannerInfo *root, RelOptInfo *relation, Oid table)
{
	const Planning *planning = relation->fdw_private;
	ListCell *cell;

	(void) table;
	add_scan_path(root, relation, NULL);
	foreach(cell, planning->joins)
	{
		RestrictInfo *clause = lfirst_node(RestrictInfo, cell);

		if (planning->mode == MQ_READ_ALL ||
			mq_has_lower_bound(list_make1(clause), relation->relid))
			add_scan_path(root, relation,
						  bms_del_member(bms_copy(clause->clause_relids),
										 relation->relid));
	}
}

/* A lock that holds nobody back would let two workers take one message. */
static RowMarkType
get_row_mark(RangeTblEntry *entry, LockClauseStrength strength)
{
	if (strength != LCS_NONE)
		ereport(
			ERROR,
			(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			 errmsg("cannot lock rows of topic \"%s\"",
					get_rel_name(entry->relid)),
			 errhint(
				 "Use mq_pull() to give each message to one worker. To lock only another table's rows, name it after FOR UPDATE OF.")));
	return ROW_MARK_COPY;
}

static bool
are_all_ranges(List *clauses, Index relid)
{
	MqCondition condition;
	ListCell *cell;

	foreach(cell, clauses)
		if (!mq_condition_of(lfirst(cell), relid, &condition) ||
			!mq_condition_is_range(&condition))
			return false;
	return true;
}

/* See MqPlanItem for its fdw_private. */
static ForeignScan *
get_plan(PlannerInfo *root, RelOptInfo *relation, Oid table, ForeignPath *path,
		 List *targets, List *clauses, Plan *outer)
{
	List *quals = extract_actual_clauses(clauses, false);
	List *packed = list_copy(path->fdw_private);
	List *values = NIL;
	ListCell *cell;

	(void) root;
	(void) table;
	foreach(cell, quals)
	{
		MqCondition condition;

		if (!mq_condition_of(lfirst(cell), relation->relid, &condition))
			continue;
		packed = lappend(packed, mq_condition_pack(&condition));
		values = lappend(values, condition.value);
		if (mq_condition_is_exact(&condition))
			quals = foreach_delete_current(quals, cell);
	}

	/* Then no column is needed, and the messages can be counted unread. */
	if (path->path.pathtarget->exprs == NIL &&
		are_all_ranges(quals, relation->relid))
		quals = NIL;
	packed = lcons(makeInteger(needed_columns(
					   relation,
					   list_concat_copy(path->path.pathtarget->exprs, quals))),
				   packed);
	return make_foreignscan(targets, quals, relation->relid, values, packed,
							NIL, NIL, outer);
}

void
mq_fdw_install(void)
{
	mq_fdw_install_statistics();
	mq_fdw_install_scanning();
}

void
mq_fdw_add_planning(FdwRoutine *routine)
{
	routine->GetForeignRelSize = get_size;
	routine->GetForeignPaths = get_paths;
	routine->GetForeignPlan = get_plan;
	routine->GetForeignRowMarkType = get_row_mark;
	routine->IsForeignScanParallelSafe = is_parallel_safe;
}

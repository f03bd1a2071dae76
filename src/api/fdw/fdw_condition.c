/*
 * fdw_condition.c
 *	  The conditions on a topic's table that the store can use.
 */
#include "postgres.h"

#include "access/transam.h"
#include "catalog/pg_operator.h"
#include "catalog/pg_type.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "optimizer/optimizer.h"
#include "utils/date.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/timestamp.h"
#include "utils/typcache.h"

#include "api/fdw/fdw_condition.h"
#include "backend/read/body_search.h"
#include "compat.h"

/* The column that an expression is, or -1. */
static int
column_of(Expr *expression, Index relid)
{
	const Var *var = (Var *) expression;

	if (IsA(expression, RelabelType))
		return column_of(((RelabelType *) expression)->arg, relid);
	if (!IsA(var, Var) || (Index) var->varno != relid || var->varlevelsup != 0)
		return -1;
	return var->varattno - 1;
}

static bool
is_given_at_commit(MqColumn column)
{
	return column == MQ_COL_QUEUE_OFFSET || column == MQ_COL_LOG_OFFSET ||
		   column == MQ_COL_STORED_AT;
}

static bool
is_usable(const MqCondition *condition, Oid collation)
{
	bool is_equality = condition->strategy == BTEqualStrategyNumber;

	switch (condition->column)
	{
		case MQ_COL_ID:
			return is_equality;
		case MQ_COL_KEY:
		case MQ_COL_TAG:
			return is_equality && condition->type == TEXTOID &&
				   OidIsValid(collation) &&
				   get_collation_isdeterministic(collation);
		case MQ_COL_QUEUE:
		case MQ_COL_QUEUE_OFFSET:
		case MQ_COL_STORED_AT:
		case MQ_COL_LOG_OFFSET:
			return is_equality || !condition->is_array;
		default:
			return false;
	}
}

/* Whether it can be evaluated once, before the scan. */
static bool
is_value(Expr *expression, Index relid)
{
	Bitmapset *own_columns = NULL;

	pull_varattnos((Node *) expression, relid, &own_columns);
	return !own_columns && !contain_volatile_functions((Node *) expression) &&
		   !contain_subplans((Node *) expression);
}

static bool
match_extra_keys(Oid collation, Expr *keys, Expr *value, bool is_array,
				 Index relid, MqCondition *condition)
{
	if (column_of(keys, relid) != MQ_COL_EXTRA_KEYS ||
		!is_value(value, relid) || !OidIsValid(collation) ||
		!get_collation_isdeterministic(collation))
		return false;
	*condition = (MqCondition){MQ_COL_EXTRA_KEYS, BTEqualStrategyNumber,
							   is_array, TEXTOID, value};
	return true;
}

/* Whether it is the body as json or jsonb, or some part of that. */
static bool
is_json_of_body(Expr *expression, Index relid)
{
	const CoerceViaIO *cast = (CoerceViaIO *) expression;
	const SubscriptingRef *subscript = (SubscriptingRef *) expression;

	if (IsA(expression, CoerceViaIO))
		return (cast->resulttype == JSONBOID || cast->resulttype == JSONOID) &&
			   column_of(cast->arg, relid) == MQ_COL_BODY;
	if (IsA(expression, SubscriptingRef))
		return !subscript->refassgnexpr &&
			   is_json_of_body(subscript->refexpr, relid);
	if (!IsA(expression, OpExpr))
		return false;
	switch (get_opcode(((OpExpr *) expression)->opno))
	{
		case F_JSONB_OBJECT_FIELD:
		case F_JSONB_ARRAY_ELEMENT:
		case F_JSONB_EXTRACT_PATH:
		case F_JSON_OBJECT_FIELD:
		case F_JSON_ARRAY_ELEMENT:
		case F_JSON_EXTRACT_PATH:
			return is_json_of_body(linitial(((OpExpr *) expression)->args),
								   relid);
		default:
			return false;
	}
}

/* Whether it takes such a part as text, with ->> or #>>. */
static bool
is_text_of_json(Expr *expression, Index relid)
{
	if (IsA(expression, RelabelType))
		return is_text_of_json(((RelabelType *) expression)->arg, relid);
	if (!IsA(expression, OpExpr))
		return false;
	switch (get_opcode(((OpExpr *) expression)->opno))
	{
		case F_JSONB_OBJECT_FIELD_TEXT:
		case F_JSONB_ARRAY_ELEMENT_TEXT:
		case F_JSONB_EXTRACT_PATH_TEXT:
		case F_JSON_OBJECT_FIELD_TEXT:
		case F_JSON_ARRAY_ELEMENT_TEXT:
		case F_JSON_EXTRACT_PATH_TEXT:
			return is_json_of_body(linitial(((OpExpr *) expression)->args),
								   relid);
		default:
			return false;
	}
}

static bool
match_search(Oid opno, Oid collation, Expr *left, Expr *right, Index relid,
			 MqCondition *condition)
{
	Oid function = get_opcode(opno);
	int column = column_of(left, relid);
	StrategyNumber strategy;

	if (function == F_TEXTLIKE &&
		(column == MQ_COL_BODY || column == MQ_COL_KEY))
		strategy = MQ_LIKE;
	else if (function == F_TEXTEQ && is_text_of_json(left, relid))
		strategy = MQ_BODY_JSON_TEXT;
	else if (function == F_JSONB_CONTAINS && is_json_of_body(left, relid))
		strategy = MQ_BODY_JSON_CONTAINS;
	else
		return false;
	*condition = (MqCondition){column == MQ_COL_KEY ? MQ_COL_KEY : MQ_COL_BODY,
							   strategy, false, exprType((Node *) right),
							   right};
	return is_value(right, relid) &&
		   (strategy == MQ_BODY_JSON_CONTAINS ||
			(OidIsValid(collation) &&
			 get_collation_isdeterministic(collation)));
}

static bool
match(Oid opno, Oid collation, Expr *left, Expr *right, Index relid,
	  MqCondition *condition)
{
	int column = column_of(left, relid);
	Oid left_type;
	Oid family;

	if (!OidIsValid(opno))
		return false;
	if (column < 0 || column == MQ_COL_BODY || get_opcode(opno) == F_TEXTLIKE)
		return !condition->is_array &&
			   match_search(opno, collation, left, right, relid, condition);
	if (column >= MQ_COLUMNS)
		return false;
	op_input_types(opno, &left_type, &condition->type);
	family = lookup_type_cache(mq_column_type(column),
							   TYPECACHE_BTREE_OPFAMILY)
				 ->btree_opf;
	if (left_type != mq_column_type(column) || !OidIsValid(family) ||
		condition->type >= FirstNormalObjectId || !is_value(right, relid))
		return false;

	condition->column = column;
	condition->strategy = get_op_opfamily_strategy(opno, family);
	condition->value = right;
	return condition->strategy != InvalidStrategy &&
		   is_usable(condition, collation);
}

/* "key = a OR key = b" is "key = ANY (ARRAY[a, b])". */
static bool
match_alternatives(List *clauses, Index relid, MqCondition *condition)
{
	ArrayExpr *array = makeNode(ArrayExpr);
	ListCell *cell;

	foreach(cell, clauses)
	{
		MqCondition one;

		if (!mq_condition_of(lfirst(cell), relid, &one) || one.is_array ||
			one.strategy != BTEqualStrategyNumber ||
			one.column == MQ_COL_EXTRA_KEYS ||
			(array->elements != NIL &&
			 (one.column != condition->column || one.type != condition->type)))
			return false;
		*condition = one;
		array->elements = lappend(array->elements, one.value);
	}
	array->element_typeid = condition->type;
	array->array_typeid = get_array_type(condition->type);
	array->array_collid = get_typcollation(condition->type);
	array->location = -1;
	condition->is_array = true;
	condition->value = (Expr *) array;
	return true;
}

bool
mq_condition_of(Expr *clause, Index relid, MqCondition *condition)
{
	const ScalarArrayOpExpr *any = (ScalarArrayOpExpr *) clause;
	const OpExpr *op = (OpExpr *) clause;

	condition->is_array = IsA(clause, ScalarArrayOpExpr);
	if (is_orclause(clause))
		return match_alternatives(((BoolExpr *) clause)->args, relid,
								  condition);
	if (IsA(clause, OpExpr) && op->opno == OID_ARRAY_CONTAINS_OP)
		return match_extra_keys(op->inputcollid, linitial(op->args),
								lsecond(op->args), true, relid, condition);
	if (condition->is_array && any->useOr && any->opno == TextEqualOperator &&
		match_extra_keys(any->inputcollid, lsecond(any->args),
						 linitial(any->args), false, relid, condition))
		return true;
	if (condition->is_array)
		return any->useOr &&
			   match(any->opno, any->inputcollid, linitial(any->args),
					 lsecond(any->args), relid, condition);
	return IsA(clause, OpExpr) && list_length(op->args) == 2 &&
		   (match(op->opno, op->inputcollid, linitial(op->args),
				  lsecond(op->args), relid, condition) ||
			match(get_commutator(op->opno), op->inputcollid, lsecond(op->args),
				  linitial(op->args), relid, condition));
}

/* NULL if none would help. */
static MqBodySearch *
search_for(const MqCondition *condition, Datum value)
{
	if (condition->strategy == MQ_LIKE)
		return mq_search_for_like(DatumGetTextPP(value),
								  condition->column == MQ_COL_KEY);
	if (condition->strategy == MQ_BODY_JSON_TEXT)
		return mq_search_for_json_text(DatumGetTextPP(value));
	return mq_search_for_json_part(DatumGetJsonbP(value));
}

/* Whether a scan gives no message but those that satisfy it; a lookup may. */
bool
mq_condition_is_range(const MqCondition *condition)
{
	return !condition->is_array && (condition->column == MQ_COL_QUEUE ||
									is_given_at_commit(condition->column));
}

/* Whether the store gives no message but those that satisfy it. */
bool
mq_condition_is_exact(const MqCondition *condition)
{
	const Const *value = (Const *) condition->value;

	return mq_condition_is_search(condition) && IsA(value, Const) &&
		   !value->constisnull &&
		   mq_body_search_is_exact(search_for(condition, value->constvalue));
}

/* All but the value, in a form that a plan can hold. */
List *
mq_condition_pack(const MqCondition *condition)
{
	return list_make4_int(condition->column, condition->strategy,
						  condition->is_array, condition->type);
}

MqCondition
mq_condition_unpack(List *packed)
{
	return (MqCondition){linitial_int(packed), lsecond_int(packed),
						 lthird_int(packed), lfourth_int(packed), NULL};
}

/* The condition to search the hash index with, or -1. */
int
mq_lookup_condition(const MqCondition *conditions, int count)
{
	int found = -1;

	for (int i = 0; i < count; i++)
	{
		if (mq_condition_is_search(&conditions[i]))
			continue;
		if (conditions[i].column == MQ_COL_ID)
			return i;
		if (conditions[i].column == MQ_COL_KEY &&
			(found < 0 || !conditions[i].is_array))
			found = i;
		if (conditions[i].column == MQ_COL_EXTRA_KEYS && found < 0)
			found = i;
	}
	return found;
}

/* The values to compare with, less the NULLs, which match nothing. */
Datum *
mq_condition_values(const MqCondition *condition, NullableDatum value,
					int *count)
{
	Datum *values = palloc(sizeof(Datum));
	ArrayType *array;
	bool *nulls;
	int16 length;
	bool by_value;
	char align;
	int total;

	values[0] = value.value;
	*count = !value.isnull;
	if (value.isnull || !condition->is_array)
		return values;

	array = DatumGetArrayTypeP(value.value);
	get_typlenbyvalalign(ARR_ELEMTYPE(array), &length, &by_value, &align);
	deconstruct_array(array, ARR_ELEMTYPE(array), length, by_value, align,
					  &values, &nulls, &total);
	*count = 0;
	for (int i = 0; i < total; i++)
		if (!nulls[i])
			values[(*count)++] = values[i];
	return values;
}

/* An integer, or a time; one out of range becomes infinite. */
static int64
number_of(Datum value, Oid type)
{
	switch (type)
	{
		case INT2OID:
			return DatumGetInt16(value);
		case INT4OID:
			return DatumGetInt32(value);
		case DATEOID:
			return mq_date_as_time(DatumGetDateADT(value));
		case TIMESTAMPOID:
			return mq_timestamp_as_time(DatumGetTimestamp(value));
		default:
			return DatumGetInt64(value);
	}
}

/* Narrow [*from, *to) to a range that holds whatever satisfies a condition. */
static void
narrow_range(int64 *from, int64 *to, const MqCondition *condition,
			 const Datum *values, int count)
{
	int64 low = PG_INT64_MAX;
	int64 high = PG_INT64_MIN;

	for (int i = 0; i < count; i++)
	{
		low = Min(low, number_of(values[i], condition->type));
		high = Max(high, number_of(values[i], condition->type));
	}
	if (condition->strategy == BTGreaterStrategyNumber && low < PG_INT64_MAX)
		low++;
	if (condition->strategy != BTLessStrategyNumber && high < PG_INT64_MAX)
		high++;
	if (condition->strategy >= BTEqualStrategyNumber)
		*from = Max(*from, low);
	if (condition->strategy <= BTEqualStrategyNumber)
		*to = Min(*to, high);
}

static void
narrow_queues(MqScanBounds *bounds, const MqCondition *condition,
			  const Datum *values, int count)
{
	Bitmapset *queues = NULL;

	for (int i = 0; i < count; i++)
	{
		int64 from = 0;
		int64 to = MQ_MAX_QUEUES;

		narrow_range(&from, &to, condition, &values[i], 1);
		if (from < to)
			queues = bms_add_range(queues, from, to - 1);
	}
	bounds->queues = bounds->all_queues ?
						 queues :
						 bms_int_members(bounds->queues, queues);
	bounds->all_queues = false;
}

/* The bounds get copies, in the current context, of what they need. */
void
mq_narrow_bounds(MqScanBounds *bounds, const MqCondition *condition,
				 NullableDatum value)
{
	int count;
	Datum *values = mq_condition_values(condition, value, &count);

	if (condition->column == MQ_COL_EXTRA_KEYS)
		return;
	bounds->needs_commit |= is_given_at_commit(condition->column);
	if (condition->column == MQ_COL_QUEUE || count == 0)
		narrow_queues(bounds, condition, values, count);
	else if (condition->column == MQ_COL_QUEUE_OFFSET)
		narrow_range(&bounds->from_offset, &bounds->to_offset, condition,
					 values, count);
	else if (condition->column == MQ_COL_LOG_OFFSET)
		narrow_range(&bounds->from_position, &bounds->to_position, condition,
					 values, count);
	else if (condition->column == MQ_COL_STORED_AT)
		narrow_range(&bounds->since, &bounds->until, condition, values, count);
	else if (mq_condition_is_search(condition))
	{
		MqBodySearch *search = search_for(condition, values[0]);

		if (search)
			bounds->filter.searches = lappend(bounds->filter.searches, search);
	}
	else if (condition->column == MQ_COL_TAG)
		mq_filter_set_tags(&bounds->filter,
						   construct_array(values, count, TEXTOID, -1, false,
										   TYPALIGN_INT));
}

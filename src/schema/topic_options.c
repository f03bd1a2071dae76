/*
 * topic_options.c
 *	  A topic's settings, as the options of its foreign table.
 *
 * The catalog has their text.  The worker cannot read that, so each change
 * also goes to the store, as an operation that commits with it.
 */
#include "postgres.h"

#include "commands/defrem.h"
#include "utils/builtins.h"
#include "utils/timestamp.h"

#include "datum/args.h"
#include "schema/names.h"
#include "schema/topic_options.h"
#include "store/setting.h"

#define FOREVER "forever"
#define MAX_VALUE_BYTES 256

typedef struct Rule
{
	const char *name;
	const char *hint;
	bool is_size;
	bool may_be_forever;
	bool may_be_zero;
} Rule;

static const Rule rules[] = {
	[MQ_SET_RETENTION] =
		{"retention",
		 "Use a positive interval such as '7 days', or 'forever'.",
		 .may_be_forever = true},
	[MQ_SET_MAX_RETENTION] =
		{"max_retention",
		 "Use a positive interval such as '30 days', or 'forever'.",
		 .may_be_forever = true},
	[MQ_SET_MAX_BYTES] = {"max_bytes", "Use a positive size such as '10GB'.",
						  .is_size = true},
	[MQ_SET_COMPACT_AFTER] =
		{"compact_after",
		 "Use an interval that is not negative, such as '1 hour'.",
		 .may_be_zero = true},
};

/*
 * Refuse a long value, before an input function copies it or quotes all of it.
 */
static const char *
short_value(const char *name, const char *value)
{
	if (strnlen(value, MAX_VALUE_BYTES + 1) > MAX_VALUE_BYTES)
		mq_invalid_argument(errmsg("value for %s \"%s\" is too long", name,
								   mq_excerpt(value)));
	return value;
}

int
mq_queues_option(List *options)
{
	int64 queues = MQ_DEFAULT_QUEUES;
	ListCell *cell;

	foreach(cell, options)
		if (strcmp(lfirst_node(DefElem, cell)->defname, MQ_QUEUES_OPTION) == 0)
			queues = pg_strtoint64(
				short_value(MQ_QUEUES_OPTION, defGetString(lfirst(cell))));
	return mq_integer_arg((NullableDatum){Int64GetDatum(queues), false},
						  MQ_QUEUES_OPTION, 1, MQ_MAX_QUEUES);
}

/* The value of the setting "dump", which the store need not know. */
bool
mq_dump_value(const char *value)
{
	bool result = true;

	if (value && !parse_bool(short_value(MQ_DUMP_OPTION, value), &result))
		mq_invalid_argument(
			errmsg("invalid value for topic setting \"%s\": \"%s\"",
				   MQ_DUMP_OPTION, value),
			errhint("Use true or false."));
	return result;
}

static bool
is_dump(const DefElem *option)
{
	return strcmp(option->defname, MQ_DUMP_OPTION) == 0;
}

/* Whether a dump has the topic's messages. */
bool
mq_dump_option(List *options)
{
	ListCell *cell;

	foreach(cell, options)
		if (is_dump(lfirst(cell)))
			return mq_dump_value(defGetString(lfirst(cell)));
	return true;
}

static MqTopicSetting
setting_named(const char *name, int sqlstate)
{
	for (size_t i = 0; i < lengthof(rules); i++)
		if (strcmp(rules[i].name, name) == 0)
			return i;
	ereport(
		ERROR,
		(errcode(sqlstate), errmsg("a topic has no setting \"%s\"", name),
		 errhint(
			 "Its settings are retention, max_retention, max_bytes, compact_after and dump. The number of queues is fixed, but share_queues lets a group have more members.")));
}

static void
refuse_value(const Rule *rule, const char *value)
{
	mq_invalid_argument(
		errmsg("invalid value for topic setting \"%s\": \"%s\"", rule->name,
			   value),
		errhint("%s", rule->hint));
}

/*
 * Parse a setting's value.  The input functions' errors name no setting, so
 * they are replaced.
 */
static Datum
parse(const Rule *rule, const char *value)
{
	volatile Datum result = 0;

	(void) short_value(rule->name, value);
	PG_TRY();
	{
		result = rule->is_size ?
					 DirectFunctionCall1(pg_size_bytes,
										 CStringGetTextDatum(value)) :
					 DirectFunctionCall3(interval_in, CStringGetDatum(value),
										 ObjectIdGetDatum(InvalidOid),
										 Int32GetDatum(-1));
	}
	PG_CATCH();
	{
		if (ERRCODE_TO_CATEGORY(geterrcode()) != ERRCODE_DATA_EXCEPTION)
			PG_RE_THROW();
		FlushErrorState();
		refuse_value(rule, value);
	}
	PG_END_TRY();
	return result;
}

static MqSetting
size_setting(const Rule *rule, const char *value)
{
	int64 bytes = DatumGetInt64(parse(rule, value));

	if (bytes <= 0)
		refuse_value(rule, value);
	return mq_setting_of(0, Min(bytes, MQ_MAX_SETTING));
}

/* Months stay months, so that seven years are not a month short. */
static MqSetting
interval_setting(const Rule *rule, const char *value)
{
	const Interval *interval = DatumGetIntervalP(parse(rule, value));
	double microseconds = (double) interval->day * USECS_PER_DAY +
						  (double) interval->time;

	if (interval->month < 0 || microseconds < 0 ||
		(interval->month == 0 && microseconds == 0 && !rule->may_be_zero))
		refuse_value(rule, value);
	if (interval->month > MQ_MAX_SETTING_MONTHS ||
		microseconds > (double) MQ_MAX_SETTING)
		return (MqSetting){.value = MQ_FOREVER};
	return mq_setting_of(interval->month, (int64) microseconds);
}

/* The operation that gives a setting a value, or for NULL its default. */
MqOp
mq_setting_op(const char *name, const char *value)
{
	MqTopicSetting which = setting_named(name,
										 ERRCODE_INVALID_PARAMETER_VALUE);
	const Rule *rule = &rules[which];
	MqSetting setting = {.value = MQ_UNSET};

	if (value && rule->may_be_forever && pg_strcasecmp(value, FOREVER) == 0)
		setting.value = MQ_FOREVER;
	else if (value)
		setting = rule->is_size ? size_setting(rule, value) :
								  interval_setting(rule, value);
	return (MqOp){.kind = MQ_OP_SETTING,
				  .id = which,
				  .offset = setting.months,
				  .value = setting.value};
}

/*
 * Refuse a duration without a unit.  This is only for new values: one that
 * version 1.1 has stored or dumped goes on meaning seconds.
 */
void
mq_require_unit(const char *name, const char *value)
{
	for (size_t i = 0; i < lengthof(rules); i++)
		if (value && strcmp(rules[i].name, name) == 0 && !rules[i].is_size &&
			mq_is_bare_number(value))
			mq_invalid_argument(
				errmsg(
					"invalid value for topic setting \"%s\": \"%s\" has no unit",
					name, value),
				errhint("%s", rules[i].hint));
}

void
mq_require_units(List *options)
{
	ListCell *cell;

	foreach(cell, options)
	{
		DefElem *option = lfirst_node(DefElem, cell);

		if (option->defaction != DEFELEM_DROP)
			mq_require_unit(option->defname, defGetString(option));
	}
}

static bool
is_queues(const DefElem *option)
{
	return strcmp(option->defname, MQ_QUEUES_OPTION) == 0;
}

static List *
add_ops(List *ops, List *options)
{
	ListCell *cell;

	foreach(cell, options)
	{
		DefElem *option = lfirst_node(DefElem, cell);
		MqOp *op;

		if (is_queues(option) || is_dump(option))
			continue;
		op = palloc(sizeof(MqOp));
		*op = mq_setting_op(option->defname,
							option->defaction == DEFELEM_DROP ?
								NULL :
								defGetString(option));
		ops = lappend(ops, op);
	}
	return ops;
}

/* Check a new table's options, and give an MqOp for each that is a setting. */
List *
mq_setting_ops(List *options)
{
	ListCell *cell;

	(void) mq_dump_option(options);
	foreach(cell, options)
		if (!is_queues(lfirst(cell)) && !is_dump(lfirst(cell)))
			(void) setting_named(lfirst_node(DefElem, cell)->defname,
								 ERRCODE_FEATURE_NOT_SUPPORTED);
	return add_ops(NIL, options);
}

bool
mq_names_queues(List *options)
{
	ListCell *cell;

	foreach(cell, options)
		if (is_queues(lfirst(cell)))
			return true;
	return false;
}

/* Check the settings that a statement changes, and give an MqOp for each. */
List *
mq_altered_settings(const AlterTableStmt *statement)
{
	List *ops = NIL;
	ListCell *cell;

	foreach(cell, statement->cmds)
	{
		const AlterTableCmd *command = lfirst_node(AlterTableCmd, cell);

		if (command->subtype != AT_GenericOptions)
			continue;
		ops = add_ops(ops, castNode(List, command->def));
		mq_require_units(castNode(List, command->def));
	}
	return ops;
}

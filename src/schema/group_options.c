/*
 * group_options.c
 *	  A group's settings as callers give them: their defaults and valid values.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/jsonpath.h"
#include "utils/lsyscache.h"
#include "utils/timestamp.h"

#include "datum/args.h"
#include "datum/rate.h"
#include "schema/group_options.h"
#include "schema/handler_function.h"

#define NOT_IN_SUBSCRIBE 0
#define MAX_MESSAGE_BYTES 256

/* Beyond the limit of any duration, however its months and days fall. */
#define FAR_US (USECS_PER_DAY * 366 * 11)

typedef struct Option
{
	const char *name;
	Oid type;
	int argument; /* of mq_subscribe */
	const char *initial;
	const char *valid; /* for a hint; NULL if mq_alter_group cannot set it */
	void (*set)(MqGroupRow *row, NullableDatum value);
	size_t flag; /* without "set": the offset of its bool in the row */
} Option;

static void
set_tags(MqGroupRow *row, NullableDatum arg)
{
	int count;
	Datum *tags = mq_array_arg(arg, "tags", &count);

	for (int i = 0; i < count; i++)
	{
		const char *tag = TextDatumGetCString(tags[i]);

		mq_check_key_length(strlen(tag), "tag");
		if (strcmp(tag, "*") == 0 || strstr(tag, "||"))
			mq_invalid_argument(
				errmsg("tag \"%s\" looks like an expression", mq_excerpt(tag)),
				errhint(
					"List the tags, as in tags => '{a,b}', or pass '{}' for all."));
	}
	row->tags = DatumGetArrayTypeP(arg.value);
}

static bool
is_predicate(JsonPathItemType type)
{
	switch (type)
	{
		case jpiBool:
		case jpiAnd:
		case jpiOr:
		case jpiNot:
		case jpiIsUnknown:
		case jpiEqual:
		case jpiNotEqual:
		case jpiLess:
		case jpiGreater:
		case jpiLessOrEqual:
		case jpiGreaterOrEqual:
		case jpiExists:
		case jpiStartsWith:
		case jpiLikeRegex:
			return true;
		default:
			return false;
	}
}

static void
set_filter(MqGroupRow *row, NullableDatum arg)
{
	JsonPath *filter = DatumGetJsonPathP(arg.value);
	JsonPathItem item;

	jspInit(&item, filter);
	if (!is_predicate(item.type) || jspHasNext(&item))
		mq_invalid_argument(
			errmsg("filter '%s' is not a predicate",
				   mq_excerpt(DatumGetCString(
					   DirectFunctionCall1(jsonpath_out, arg.value)))),
			errhint(
				"Write a condition, such as '$.region == \"eu\"' or 'exists($.trace)'."));
	row->filter = PointerGetDatum(filter);
}

static void
set_retry_delays(MqGroupRow *row, NullableDatum arg)
{
	int count;
	Datum *delays = mq_array_arg(arg, "retry_delays", &count);

	if (count == 0)
		mq_invalid_argument(errmsg("retry_delays must not be empty"));
	for (int i = 0; i < count; i++)
		(void) mq_duration_arg((NullableDatum){delays[i], false},
							   "retry delay", true);
	row->retry_delays = DatumGetArrayTypeP(arg.value);
}

static void
set_role(MqGroupRow *row, NullableDatum arg)
{
	const char *name = NameStr(*DatumGetName(arg.value));

	if (name[0] == '\0')
		mq_invalid_argument(
			errmsg("role must not be empty"),
			errhint("To open the group to all again, pass 'public'."));
	row->role = mq_role_ref(get_role_oid_or_public(name));
}

static void
set_start(MqGroupRow *row, NullableDatum arg)
{
	row->group.start_latest = mq_starts_latest(arg);
}

static void
set_max_attempts(MqGroupRow *row, NullableDatum arg)
{
	row->group.max_attempts = mq_integer_arg(arg, "max_attempts", 1,
											 PG_INT32_MAX);
}

static void
set_ordered_by_key(MqGroupRow *row, NullableDatum arg)
{
	row->group.by_key_is_unset = arg.isnull;
	row->group.ordered_by_key = mq_optional_bool_arg(arg, false);
}

static void
set_handler(MqGroupRow *row, NullableDatum arg)
{
	row->handler.name = NULL;
	row->group.has_handler = false;
	if (!arg.isnull)
		mq_choose_handler(row,
						  mq_short_text_arg(arg, "handler",
											MQ_MAX_HANDLER_NAME,
											ERRCODE_INVALID_PARAMETER_VALUE));
}

static void
set_workers(MqGroupRow *row, NullableDatum arg)
{
	row->handler.workers = mq_integer_arg(arg, "workers", 1,
										  MQ_MAX_HANDLER_WORKERS);
}

static void
set_batch(MqGroupRow *row, NullableDatum arg)
{
	row->handler.batch = mq_integer_arg(arg, "batch", 1, MQ_MAX_HANDLER_BATCH);
}

static void
set_handler_timeout(MqGroupRow *row, NullableDatum arg)
{
	(void) mq_duration_arg(arg, "handler_timeout", false);
	row->handler.timeout = *DatumGetIntervalP(arg.value);
}

static void
set_max_leased(MqGroupRow *row, NullableDatum arg)
{
	row->group.limits.max_leased = mq_optional_integer_arg(arg, "max_leased",
														   1, PG_INT32_MAX, 0);
}

static void
set_max_per_key(MqGroupRow *row, NullableDatum arg)
{
	row->group.limits.max_per_key =
		mq_optional_integer_arg(arg, "max_per_key", 1, PG_INT32_MAX, 0);
}

static void
set_rate(MqGroupRow *row, NullableDatum arg)
{
	row->group.limits.rate = mq_rate_arg(arg);
}

static void
set_rate_per_key(MqGroupRow *row, NullableDatum arg)
{
	row->group.limits.rate_per_key = mq_rate_arg(arg);
}

#define VALID_LIMIT "an integer from 1 to 2147483647, or NULL for no limit"
#define VALID_RATE \
	"a rate such as 100/s, 60/min or 1000/h, or NULL for no limit"
#define FLAG(field) "true or false", NULL, offsetof(MqGroupRow, group.field)

/* clang-format off */
static const Option options[] = {
	{"tags", TEXTARRAYOID, 2, "{}",
	 "an array of tags, such as {a,b}", set_tags, 0},
	{"filter", JSONPATHOID, 3, "true",
	 "a jsonpath predicate, such as $.region == \"eu\"", set_filter, 0},
	{"start", TEXTOID, 4, "earliest",
	 "earliest or latest", set_start, 0},
	{"broadcast", BOOLOID, 5, "false",
	 NULL, NULL, offsetof(MqGroupRow, group.broadcast)},
	{"ordered", BOOLOID, 6, "false", FLAG(ordered)},
	{"max_attempts", INT8OID, 7, "17",
	 "an integer from 1 to 2147483647", set_max_attempts, 0},
	{"retry_delays", INTERVALARRAYOID, 8,
	 "{10s,30s,1min,2min,3min,4min,5min,6min,7min,8min,9min,10min,20min,30min,1h,2h}",
	 "an array of intervals, such as {10s,1min}", set_retry_delays, 0},
	{"keep_unread", BOOLOID, 9, "true", FLAG(keep_unread)},
	{"role", NAMEOID, 10, "public",
	 "the name of a role, or public", set_role, 0},
	{"paused", BOOLOID, NOT_IN_SUBSCRIBE, "false", FLAG(paused)},
	{"ordered_by_key", BOOLOID, NOT_IN_SUBSCRIBE, NULL,
	 "true or false", set_ordered_by_key, 0},
	{"handler", TEXTOID, NOT_IN_SUBSCRIBE, NULL,
	 "the name of a function that takes mq_message or mq_message[]",
	 set_handler, 0},
	{"workers", INT8OID, NOT_IN_SUBSCRIBE, "1",
	 "an integer from 1 to 1024", set_workers, 0},
	{"batch", INT8OID, NOT_IN_SUBSCRIBE, "100",
	 "an integer from 1 to 1000000", set_batch, 0},
	{"handler_timeout", INTERVALOID, NOT_IN_SUBSCRIBE, "1 min",
	 "an interval greater than zero, such as 30s", set_handler_timeout, 0},
	{"max_leased", INT8OID, NOT_IN_SUBSCRIBE, NULL,
	 VALID_LIMIT, set_max_leased, 0},
	{"max_per_key", INT8OID, NOT_IN_SUBSCRIBE, NULL,
	 VALID_LIMIT, set_max_per_key, 0},
	{"rate", TEXTOID, NOT_IN_SUBSCRIBE, NULL, VALID_RATE, set_rate, 0},
	{"rate_per_key", TEXTOID, NOT_IN_SUBSCRIBE, NULL,
	 VALID_RATE, set_rate_per_key, 0},
	{"share_queues", BOOLOID, NOT_IN_SUBSCRIBE, "false",
	 FLAG(limits.share_queues)},
};
/* clang-format on */

static void
set_value(const Option *option, NullableDatum value, MqGroupRow *row)
{
	if (!value.isnull)
		mq_check_setting_size(value.value, option->type, option->name);
	if (option->set)
		option->set(row, value);
	else
		*(bool *) ((char *) row + option->flag) = DatumGetBool(value.value);
}

static void
require_unit(const char *duration)
{
	if (mq_is_bare_number(duration))
		mq_invalid_argument(
			errmsg("\"%s\" has no unit", mq_excerpt(duration)));
}

static void
require_units(const char *list)
{
	Datum array = OidInputFunctionCall(F_ARRAY_IN, pstrdup(list), TEXTOID, -1);
	int count;
	Datum *durations = mq_array_arg((NullableDatum){array, false},
									"a list of durations", &count);

	for (int i = 0; i < count; i++)
		require_unit(TextDatumGetCString(durations[i]));
}

/* Set an option from its text.  NULL gives the default. */
static void
set_text(const Option *option, const char *text, MqGroupRow *row)
{
	NullableDatum value = {.isnull = !text && !option->initial};
	Oid input;
	Oid element;

	getTypeInputInfo(option->type, &input, &element);
	if (!value.isnull)
		value.value =
			OidInputFunctionCall(input, pstrdup(text ? text : option->initial),
								 element, -1);
	set_value(option, value, row);
	if (text && option->type == INTERVALOID)
		require_unit(text);
	if (text && option->type == INTERVALARRAYOID)
		require_units(text);
}

/* The row of a new group, with the default settings. */
MqGroupRow
mq_new_group_row(Oid topic, const char *name)
{
	MqGroupRow row = {.topic = topic};

	for (size_t i = 0; i < lengthof(options); i++)
		set_text(&options[i], NULL, &row);

	/* Random, so that it is new also beside the groups of a restored dump. */
	if (!pg_strong_random(&row.group.id, sizeof(row.group.id)))
		ereport(ERROR, (errcode(ERRCODE_INTERNAL_ERROR),
						errmsg("could not generate random values")));
	row.group.id >>= 1;
	strlcpy(row.group.name, name, NAMEDATALEN);
	return row;
}

/* The arguments of mq_subscribe that are not NULL. */
void
mq_set_subscription(FunctionCallInfo fcinfo, MqGroupRow *row)
{
	for (size_t i = 0; i < lengthof(options); i++)
		if (options[i].argument != NOT_IN_SUBSCRIBE &&
			!PG_ARGISNULL(options[i].argument))
			set_value(&options[i], MQ_ARG(options[i].argument), row);
}

static const Option *
option_named(const char *name)
{
	StringInfoData names;

	initStringInfo(&names);
	for (size_t i = 0; i < lengthof(options); i++)
	{
		if (!options[i].valid)
			continue;
		if (strcmp(options[i].name, name) == 0)
			return &options[i];
		appendStringInfo(&names, "%s%s", names.len > 0 ? ", " : "",
						 options[i].name);
	}
	mq_invalid_argument(errmsg("a group has no setting \"%s\" that can change",
							   name),
						errhint("The settings are: %s.", names.data));
}

static bool
is_bad_value(int sqlstate)
{
	return ERRCODE_TO_CATEGORY(sqlstate) == ERRCODE_DATA_EXCEPTION ||
		   sqlstate == ERRCODE_SYNTAX_ERROR ||
		   sqlstate == ERRCODE_INVALID_NAME ||
		   sqlstate == ERRCODE_UNDEFINED_OBJECT;
}

/* One setting by name.  A NULL value gives its default. */
void
mq_set_group_option(const char *name, const char *value, MqGroupRow *row)
{
	const Option *option = option_named(name);
	MemoryContext caller = CurrentMemoryContext;

	PG_TRY();
	{
		set_text(option, value, row);
	}
	PG_CATCH();
	{
		const ErrorData *error;

		MemoryContextSwitchTo(caller);
		if (!is_bad_value(geterrcode()))
			PG_RE_THROW();
		error = CopyErrorData();
		FlushErrorState();

		/* The input functions quote the whole value. */
		mq_invalid_argument(errmsg("invalid value for %s: %s", name,
								   strlen(error->message) > MAX_MESSAGE_BYTES ?
									   mq_excerpt(error->message) :
									   error->message),
							errhint("Give %s.", option->valid));
	}
	PG_END_TRY();
}

/*
 * Whether a change of settings has to wait for open pulls to end.  These
 * settings decide what a pull notes about its messages, and later pulls count
 * on all having noted the same.
 */
bool
mq_change_waits_for_pulls(const MqGroup *a, const MqGroup *b)
{
	return a->ordered_by_key != b->ordered_by_key ||
		   a->by_key_is_unset != b->by_key_is_unset ||
		   a->limits.share_queues != b->limits.share_queues ||
		   (a->limits.max_leased == 0) != (b->limits.max_leased == 0) ||
		   (a->limits.max_per_key == 0) != (b->limits.max_per_key == 0);
}

/* Check the rules that involve more than one setting. */
void
mq_check_group_options(const MqGroupRow *row)
{
	const MqGroup *group = &row->group;

	mq_check_handler(row);
	if (group->broadcast && mq_has_limits(&group->limits))
		mq_invalid_argument(
			errmsg(
				"broadcast group \"%s\" cannot have limits, or share its queues",
				group->name),
			errdetail("Each of its consumers reads on its own."));
	if (group->ordered && group->limits.share_queues)
		mq_invalid_argument(
			errmsg("group \"%s\" cannot both be ordered and share its queues",
				   group->name),
			errhint(
				"Use ordered_by_key to keep each key's order in a shared queue."));
	if (group->ordered_by_key && (group->ordered || group->broadcast))
		mq_invalid_argument(
			errmsg("group \"%s\" cannot be both ordered_by_key and %s",
				   group->name, group->ordered ? "ordered" : "broadcast"),
			group->ordered ?
				errhint("Turn the one off before you turn the other on.") :
				0);
}

/* Check a row that a statement has written, as the functions would have. */
void
mq_check_written_row(const MqGroupRow *row)
{
	MqGroupRow copy = *row;

	set_tags(&copy, (NullableDatum){PointerGetDatum(row->tags), false});
	set_filter(&copy, (NullableDatum){row->filter, false});
	set_max_attempts(&copy,
					 (NullableDatum){Int64GetDatum(row->group.max_attempts),
									 false});

	/*
	 * A delay with months or days can be just within the limits on one day and
	 * just outside on another, and its dump must restore on both.
	 */
	for (int i = 0; i < row->group.retry_delay_count; i++)
	{
		const Interval *delay = &row->group.retry_delays[i];

		if (llabs(mq_duration_us(delay)) > FAR_US)
			(void) mq_duration_arg((NullableDatum){PointerGetDatum(delay),
												   false},
								   "retry delay", true);
	}
	mq_check_group_options(row);
}

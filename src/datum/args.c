/*
 * args.c
 *	  Checking the arguments of the SQL functions, none of which is STRICT.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "parser/parse_coerce.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/timestamp.h"

#include "backend/consume/lease.h"
#include "compat.h"
#include "datum/args.h"

#define HORIZON_YEARS 10

/* Stands for any longer interval, infinite ones included. */
#define CENTURY_US (USECS_PER_DAY * 36500)

Datum
mq_required(NullableDatum arg, const char *what)
{
	if (unlikely(arg.isnull))
		ereport(ERROR, (errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED),
						errmsg("%s must not be null", what)));
	return arg.value;
}

void
mq_name_arg(NullableDatum arg, const char *what, NameData *name)
{
	text *value = DatumGetTextPP(mq_required(arg, what));
	int length = VARSIZE_ANY_EXHDR(value);

	if (length == 0)
		mq_invalid_argument(errmsg("%s must not be empty", what));
	if (length >= NAMEDATALEN)
		ereport(ERROR,
				(errcode(ERRCODE_NAME_TOO_LONG),
				 errmsg("%s \"%s\" is too long", what, text_to_cstring(value)),
				 errdetail("It has %d bytes, and a name can have %d.", length,
						   NAMEDATALEN - 1)));
	memset(name, 0, sizeof(NameData));
	memcpy(NameStr(*name), VARDATA_ANY(value), length);
}

/* NULL gives the empty name. */
void
mq_optional_name_arg(NullableDatum arg, const char *what, NameData *name)
{
	if (arg.isnull)
		memset(name, 0, sizeof(NameData));
	else
		mq_name_arg(arg, what, name);
}

int64
mq_integer_arg(NullableDatum arg, const char *what, int64 min, int64 max)
{
	int64 value = DatumGetInt64(mq_required(arg, what));

	if (value < min || value > max)
		mq_invalid_argument(errmsg("%s %lld is out of range", what,
								   (long long) value),
							max == PG_INT64_MAX ?
								errdetail("It must be at least %lld.",
										  (long long) min) :
								errdetail("It must be between %lld and %lld.",
										  (long long) min, (long long) max));
	return value;
}

int64
mq_optional_integer_arg(NullableDatum arg, const char *what, int64 min,
						int64 max, int64 if_null)
{
	return arg.isnull ? if_null : mq_integer_arg(arg, what, min, max);
}

bool
mq_optional_bool_arg(NullableDatum arg, bool if_null)
{
	return arg.isnull ? if_null : DatumGetBool(arg.value);
}

TimestampTz
mq_optional_time_arg(NullableDatum arg, TimestampTz if_null)
{
	return arg.isnull ? if_null : DatumGetTimestampTz(arg.value);
}

/* From now on; a century at most, either way. */
int64
mq_duration_us(const Interval *interval)
{
	double parts[] = {(double) interval->month * DAYS_PER_MONTH *
						  USECS_PER_DAY,
					  (double) interval->day * USECS_PER_DAY,
					  (double) interval->time};

	for (size_t i = 0; i < lengthof(parts); i++)
		if (parts[i] > CENTURY_US || parts[i] < -CENTURY_US)
			return parts[i] > 0 ? CENTURY_US : -CENTURY_US;
	return mq_interval_us(interval);
}

void
mq_check_horizon(int64 microseconds, const char *what)
{
	Interval horizon = {.month = HORIZON_YEARS * MONTHS_PER_YEAR};

	/* The second allows for the clock having been read twice. */
	if (microseconds > USECS_PER_DAY * 365 * HORIZON_YEARS &&
		microseconds > mq_interval_us(&horizon) + USECS_PER_SEC)
		mq_invalid_argument(
			errmsg("%s is more than %d years ahead", what, HORIZON_YEARS));
}

int64
mq_duration_arg(NullableDatum arg, const char *what, bool may_be_zero)
{
	int64 microseconds = mq_duration_us(
		DatumGetIntervalP(mq_required(arg, what)));

	if (microseconds < 0 || (microseconds == 0 && !may_be_zero))
		mq_invalid_argument(errmsg("%s \"%s\" is out of range", what,
								   DatumGetCString(
									   DirectFunctionCall1(interval_out,
														   arg.value))),
							may_be_zero ?
								errdetail("It must not be negative.") :
								errdetail("It must be greater than zero."));
	mq_check_horizon(microseconds, what);
	return microseconds;
}

/* 0 for at once. */
TimestampTz
mq_due_time_arg(NullableDatum delay, NullableDatum deliver_at)
{
	TimestampTz now;
	int64 ahead;

	if (delay.isnull && deliver_at.isnull)
		return 0;
	if (!delay.isnull && !deliver_at.isnull)
		mq_invalid_argument(errmsg("cannot give both delay and deliver_at"));
	now = GetCurrentTimestamp();
	if (delay.isnull)
		ahead = Max(DatumGetTimestampTz(deliver_at.value), now) - now;
	else
		ahead = mq_duration_us(DatumGetIntervalP(delay.value));
	mq_check_horizon(ahead, delay.isnull ? "deliver_at" : "delay");
	return now + ahead;
}

bool
mq_starts_latest(NullableDatum arg)
{
	const char *start = TextDatumGetCString(mq_required(arg, "start"));

	if (strcmp(start, "earliest") != 0 && strcmp(start, "latest") != 0)
		mq_invalid_argument(errmsg("invalid start \"%s\"", start),
							errhint("Use \"earliest\" or \"latest\"."));
	return strcmp(start, "latest") == 0;
}

void
mq_check_key_length(int length, const char *what)
{
	if (length > MQ_MAX_KEY_BYTES)
		ereport(ERROR,
				(errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
				 errmsg("%s of %d bytes is longer than the limit of %d bytes",
						what, length, MQ_MAX_KEY_BYTES)));
}

static const char *
integer_key(int64 value, int *length)
{
	char *digits = palloc(MAXINT8LEN + 1);

	*length = pg_lltoa(value, digits);
	return digits;
}

/* Some drivers send large integers as numeric. */
static const char *
numeric_key(Datum value, int *length)
{
	const char *digits = DatumGetCString(
		DirectFunctionCall1(numeric_out,
							DirectFunctionCall1(numeric_trim_scale, value)));

	*length = strlen(digits);
	if (strspn(digits, "-0123456789") != (size_t) *length)
		mq_invalid_argument(errmsg("key %s is not an integer", digits),
							errhint("Cast it to text."));
	return digits;
}

/* A key's text, which need not end in NUL. */
const char *
mq_key_arg(NullableDatum arg, Oid type, int *length)
{
	Datum value = mq_required(arg, "key");
	const char *key;
	text *string;
	Oid output;
	bool is_varlena;

	switch (type)
	{
		case INT2OID:
			return integer_key(DatumGetInt16(value), length);
		case INT4OID:
			return integer_key(DatumGetInt32(value), length);
		case INT8OID:
			return integer_key(DatumGetInt64(value), length);
		case NUMERICOID:
			return numeric_key(value, length);
		case BPCHAROID:
			value = DirectFunctionCall1(rtrim1, value);
			/* FALLTHROUGH */
		case TEXTOID:
		case VARCHAROID:
			string = DatumGetTextPP(value);
			*length = VARSIZE_ANY_EXHDR(string);
			return VARDATA_ANY(string);
		default:
			break;
	}
	if (type != UUIDOID && getBaseType(type) != type)
		return mq_key_arg(arg, getBaseType(type), length);
	if (type != UUIDOID && TypeCategory(type) != TYPCATEGORY_STRING)
		mq_invalid_argument(
			errmsg("a key cannot be of type %s", format_type_be(type)),
			errhint(
				"Use a string, an integer or a uuid, or cast it to text."));
	getTypeOutputInfo(type, &output, &is_varlena);
	key = OidOutputFunctionCall(output, value);
	*length = strlen(key);
	return key;
}

/* A key of any type that a call is to search for. */
const char *
mq_sought_key_arg(FunctionCallInfo fcinfo, int number, int *length)
{
	const char *key = mq_key_arg(MQ_ARG(number),
								 get_fn_expr_argtype(fcinfo->flinfo, number),
								 length);

	mq_check_key_length(*length, "key");
	return key;
}

/* The elements of a list, none of which may be NULL. */
Datum *
mq_array_arg(NullableDatum arg, const char *what, int *count)
{
	ArrayType *array = DatumGetArrayTypeP(mq_required(arg, what));
	Datum *elements;
	int16 length = -1;
	bool by_value = false;
	char align = TYPALIGN_INT;

	if (ARR_NDIM(array) > 1)
		mq_invalid_argument(errmsg("%s must have one dimension", what));
	if (array_contains_nulls(array))
		ereport(ERROR, (errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED),
						errmsg("%s must not contain nulls", what)));
	if (ARR_ELEMTYPE(array) != TEXTOID)
		get_typlenbyvalalign(ARR_ELEMTYPE(array), &length, &by_value, &align);
	deconstruct_array(array, ARR_ELEMTYPE(array), length, by_value, align,
					  &elements, NULL, count);
	return elements;
}

/* An argument of any type as it prints, or NULL. */
char *
mq_text_of_arg(FunctionCallInfo fcinfo, int number)
{
	Oid output;
	bool is_varlena;

	if (PG_ARGISNULL(number))
		return NULL;
	getTypeOutputInfo(get_fn_expr_argtype(fcinfo->flinfo, number), &output,
					  &is_varlena);
	return OidOutputFunctionCall(output, PG_GETARG_DATUM(number));
}

void
mq_consumer_arg(NullableDatum arg, const MqGroup *group, NameData *consumer)
{
	if (group->broadcast && arg.isnull)
		ereport(
			ERROR,
			(errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED),
			 errmsg("broadcast group \"%s\" needs a consumer name",
					group->name),
			 errhint(
				 "Pass consumer => 'name'; each name has its own bookmarks.")));
	mq_optional_name_arg(arg, "consumer", consumer);
}

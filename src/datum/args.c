/*
 * args.c
 *	  Checking the arguments of the SQL functions, none of which is STRICT.
 */
#include "postgres.h"

#include "access/detoast.h"
#include "catalog/pg_type.h"
#include "mb/pg_wchar.h"
#include "parser/parse_coerce.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/timestamp.h"

#include "backend/consume/lease.h"
#include "compat.h"
#include "datum/args.h"

#define HORIZON_YEARS 10
#define EXCERPT_BYTES 80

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

/* A caller's text for an error message, which must not flood the log. */
const char *
mq_excerpt(const char *string)
{
	int length = strnlen(string, EXCERPT_BYTES + MAX_MULTIBYTE_CHAR_LEN);

	if (length <= EXCERPT_BYTES)
		return string;
	return psprintf("%s...", pnstrdup(string, pg_mbcliplen(string, length,
														   EXCERPT_BYTES)));
}

/* The start of a text, without copying or unpacking the rest. */
char *
mq_text_prefix(Datum value, int max_bytes)
{
	text *start = (text *) PG_DETOAST_DATUM_SLICE(value, 0,
												  max_bytes +
													  MAX_MULTIBYTE_CHAR_LEN);

	return pnstrdup(VARDATA_ANY(start),
					pg_mbcliplen(VARDATA_ANY(start), VARSIZE_ANY_EXHDR(start),
								 max_bytes));
}

static size_t
bytes_of(Datum value)
{
	return toast_raw_datum_size(value) - VARHDRSZ;
}

static void
check_text_length(Datum value, const char *what, int max_bytes, int sqlstate)
{
	if (bytes_of(value) > (size_t) max_bytes)
		ereport(ERROR,
				(errcode(sqlstate),
				 errmsg("%s \"%s\" is too long", what,
						mq_excerpt(mq_text_prefix(value, 2 * EXCERPT_BYTES))),
				 errdetail("It has %zu bytes, and can have %d.",
						   bytes_of(value), max_bytes)));
}

char *
mq_short_text_arg(NullableDatum arg, const char *what, int max_bytes,
				  int sqlstate)
{
	check_text_length(mq_required(arg, what), what, max_bytes, sqlstate);
	return TextDatumGetCString(arg.value);
}

void
mq_name_arg(NullableDatum arg, const char *what, NameData *name)
{
	text *value;

	check_text_length(mq_required(arg, what), what, NAMEDATALEN - 1,
					  ERRCODE_NAME_TOO_LONG);
	value = DatumGetTextPP(arg.value);
	if (VARSIZE_ANY_EXHDR(value) == 0)
		mq_invalid_argument(errmsg("%s must not be empty", what));
	memset(name, 0, sizeof(NameData));
	memcpy(NameStr(*name), VARDATA_ANY(value), VARSIZE_ANY_EXHDR(value));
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

/*
 * An interval in microseconds, with months and days counted from now on.  One
 * beyond a century, in either direction, gives a century.
 */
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

static void
check_horizon(int64 microseconds, const char *what)
{
	Interval horizon = {.month = HORIZON_YEARS * MONTHS_PER_YEAR};

	/* Allow a second more, since the clock has been read twice. */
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
	check_horizon(microseconds, what);
	return microseconds;
}

/* When a message is due, by whichever argument is given; 0 for neither. */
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
	check_horizon(ahead, delay.isnull ? "deliver_at" : "delay");
	return now + ahead;
}

bool
mq_starts_latest(NullableDatum arg)
{
	const char *start = mq_short_text_arg(arg, "start", NAMEDATALEN - 1,
										  ERRCODE_INVALID_PARAMETER_VALUE);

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
		mq_invalid_argument(errmsg("key %s is not an integer",
								   mq_excerpt(digits)),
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
			pg_fallthrough;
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

void
mq_check_setting_size(Datum value, Oid type, const char *name)
{
	if (TypeCategory(type) == TYPCATEGORY_STRING && get_typlen(type) == -1)
		check_text_length(value, psprintf("value for %s", name),
						  MQ_MAX_SETTING_BYTES,
						  ERRCODE_INVALID_PARAMETER_VALUE);
	else if (get_typlen(type) == -1 &&
			 bytes_of(value) > (Size) MQ_MAX_SETTING_BYTES)
		mq_invalid_argument(errmsg("value for %s is too long", name),
							errdetail("It has %zu bytes, and can have %d.",
									  bytes_of(value), MQ_MAX_SETTING_BYTES));
}

/* A setting's value, of any type, as it prints; or NULL. */
char *
mq_setting_value_arg(FunctionCallInfo fcinfo, int number, const char *name)
{
	Oid type = get_fn_expr_argtype(fcinfo->flinfo, number);
	Oid output;
	bool is_varlena;

	if (PG_ARGISNULL(number))
		return NULL;
	mq_check_setting_size(PG_GETARG_DATUM(number), type, name);
	getTypeOutputInfo(type, &output, &is_varlena);
	return OidOutputFunctionCall(output, PG_GETARG_DATUM(number));
}

/*
 * Whether an interval's text is a number other than 0, with no unit.  The
 * server takes that for seconds, where the caller may well have meant days.
 */
bool
mq_is_bare_number(const char *duration)
{
	for (const char *c = duration; *c != '\0'; c++)
		if (isalpha((unsigned char) c[0]) || c[0] == ':' ||
			(isdigit((unsigned char) c[0]) && c[1] == '-'))
			return false;
	return strpbrk(duration, "123456789") != NULL;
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

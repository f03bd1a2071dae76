/*
 * rate.c
 *	  Rates as text, such as 100/s.
 */
#include "postgres.h"

#include "datatype/timestamp.h"
#include "utils/builtins.h"

#include "datum/args.h"
#include "datum/rate.h"

#define MAX_COUNT 1000000000
#define SPACES " \t"

/* The first name for each length is the one that is shown. */
static const struct
{
	const char *name;
	int32 seconds;
} units[] = {{"s", 1},
			 {"sec", 1},
			 {"second", 1},
			 {"min", SECS_PER_MINUTE},
			 {"minute", SECS_PER_MINUTE},
			 {"h", SECS_PER_HOUR},
			 {"hour", SECS_PER_HOUR},
			 {"day", SECS_PER_DAY},
			 {"d", SECS_PER_DAY}};

/* NULL is no limit. */
MqRate
mq_rate_arg(NullableDatum arg)
{
	const char *rate;
	char *rest;
	long count;

	if (arg.isnull)
		return (MqRate){0};
	rate = TextDatumGetCString(arg.value);
	count = strtol(rate, &rest, 10);
	rest += strspn(rest, SPACES);
	if (*rest == '/' && count >= 1 && count <= MAX_COUNT)
	{
		rest += 1 + strspn(rest + 1, SPACES);
		for (size_t i = 0; i < lengthof(units); i++)
			if (pg_strcasecmp(rest, units[i].name) == 0)
				return (MqRate){count, units[i].seconds};
	}
	mq_invalid_argument(
		errmsg("\"%s\" is not a rate", mq_excerpt(rate)),
		errhint(
			"Write a whole number from 1 to %d, a slash, and s, min, h or day.",
			MAX_COUNT));
}

Datum
mq_rate_text(MqRate rate, bool *is_null)
{
	size_t unit = 0;

	*is_null = rate.count == 0;
	if (*is_null)
		return (Datum) 0;
	while (units[unit].seconds != rate.seconds)
		unit++;
	return CStringGetTextDatum(
		psprintf("%d/%s", rate.count, units[unit].name));
}

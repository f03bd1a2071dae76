/*
 * args.h
 *	  Checking the arguments of the SQL functions, none of which is STRICT.
 *
 * Each function takes an argument and the name to call it by in an error.
 */
#ifndef MQ_ARGS_H
#define MQ_ARGS_H

#include "datatype/timestamp.h"
#include "fmgr.h"
#include "utils/array.h"

#include "backend/consume/group.h"

#define MQ_ARG(number) (fcinfo->args[number])

/* The largest value of a setting, such as a list of tags. */
#define MQ_MAX_SETTING_BYTES (1024 * 1024)

#define mq_invalid_argument(...) \
	ereport(ERROR, (errcode(ERRCODE_INVALID_PARAMETER_VALUE), __VA_ARGS__))

extern Datum mq_required(NullableDatum arg, const char *what);
extern const char *mq_excerpt(const char *string);
extern char *mq_text_prefix(Datum value, int max_bytes);
extern char *mq_short_text_arg(NullableDatum arg, const char *what,
							   int max_bytes, int sqlstate);
extern void mq_name_arg(NullableDatum arg, const char *what, NameData *name);
extern void mq_optional_name_arg(NullableDatum arg, const char *what,
								 NameData *name);
extern int64 mq_integer_arg(NullableDatum arg, const char *what, int64 min,
							int64 max);
extern int64 mq_optional_integer_arg(NullableDatum arg, const char *what,
									 int64 min, int64 max, int64 if_null);
extern bool mq_optional_bool_arg(NullableDatum arg, bool if_null);
extern TimestampTz mq_optional_time_arg(NullableDatum arg,
										TimestampTz if_null);
extern int64 mq_duration_us(const Interval *interval);
extern int64 mq_duration_arg(NullableDatum arg, const char *what,
							 bool may_be_zero);
extern TimestampTz mq_due_time_arg(NullableDatum delay,
								   NullableDatum deliver_at);
extern bool mq_starts_latest(NullableDatum arg);
extern const char *mq_key_arg(NullableDatum arg, Oid type, int *length);
extern const char *mq_sought_key_arg(FunctionCallInfo fcinfo, int number,
									 int *length);
extern Datum *mq_array_arg(NullableDatum arg, const char *what, int *count);
extern void mq_check_key_length(int length, const char *what);
extern void mq_check_setting_size(Datum value, Oid type, const char *name);
extern char *mq_setting_value_arg(FunctionCallInfo fcinfo, int number,
								  const char *name);
extern bool mq_is_bare_number(const char *duration);
extern void mq_consumer_arg(NullableDatum arg, const MqGroup *group,
							NameData *consumer);

#endif

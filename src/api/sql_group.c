/*
 * sql_group.c
 *	  What a topic's owner does to its groups.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/pg_type.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/datum.h"
#include "utils/fmgroids.h"
#include "utils/inval.h"
#include "utils/jsonpath.h"

#include "api/args.h"
#include "api/topics.h"
#include "backend/lease.h"
#include "backend/lock.h"
#include "backend/move.h"
#include "log/request.h"

PG_FUNCTION_INFO_V1(mq_subscribe);
PG_FUNCTION_INFO_V1(mq_unsubscribe);
PG_FUNCTION_INFO_V1(mq_drop_consumer);
PG_FUNCTION_INFO_V1(mq_seek);
PG_FUNCTION_INFO_V1(mq_redrive);
PG_FUNCTION_INFO_V1(mq_discard);

#define DEFAULT_ATTEMPTS 17
#define DEFAULT_RETRY_DELAYS \
	"{10s,30s,1min,2min,3min,4min,5min,6min,7min,8min,9min,10min,20min,30min,1h,2h}"

enum
{
	ARG_TOPIC,
	ARG_GROUP,
	ARG_TAGS,
	ARG_FILTER,
	ARG_START,
	ARG_BROADCAST,
	ARG_ORDERED,
	ARG_MAX_ATTEMPTS,
	ARG_RETRY_DELAYS,
	ARG_KEEP_UNREAD,
	ARG_ROLE
};

static MqGroupRow
new_group(Oid topic, const char *name)
{
	MqGroupRow row =
		{.group = {.max_attempts = DEFAULT_ATTEMPTS, .keep_unread = true},
		 .topic = topic,
		 .tags = construct_empty_array(TEXTOID),
		 .filter = DirectFunctionCall1(jsonpath_in, CStringGetDatum("true")),
		 .retry_delays = DatumGetArrayTypeP(
			 OidInputFunctionCall(F_ARRAY_IN, DEFAULT_RETRY_DELAYS,
								  INTERVALOID, -1))};

	/* Random, so that it is new also beside the groups of a restored dump. */
	if (!pg_strong_random(&row.group.id, sizeof(row.group.id)))
		ereport(ERROR, (errcode(ERRCODE_INTERNAL_ERROR),
						errmsg("could not generate random values")));
	row.group.id >>= 1;
	strlcpy(row.group.name, name, NAMEDATALEN);
	return row;
}

static ArrayType *
tags_arg(NullableDatum arg)
{
	int count;
	Datum *tags = mq_array_arg(arg, "tags", &count);

	for (int i = 0; i < count; i++)
	{
		const char *tag = TextDatumGetCString(tags[i]);

		mq_check_key_length(strlen(tag), "tag");
		if (strcmp(tag, "*") == 0 || strstr(tag, "||"))
			mq_invalid_argument(
				errmsg("tag \"%s\" looks like an expression", tag),
				errhint(
					"List the tags, as in tags => '{a,b}', or pass '{}' for all."));
	}
	return DatumGetArrayTypeP(arg.value);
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

static Datum
filter_arg(NullableDatum arg)
{
	JsonPath *filter = DatumGetJsonPathP(arg.value);
	JsonPathItem item;

	jspInit(&item, filter);
	if (!is_predicate(item.type) || jspHasNext(&item))
		mq_invalid_argument(
			errmsg("filter '%s' is not a predicate",
				   DatumGetCString(
					   DirectFunctionCall1(jsonpath_out, arg.value))),
			errhint(
				"Write a condition, such as '$.region == \"eu\"' or 'exists($.trace)'."));
	return PointerGetDatum(filter);
}

static ArrayType *
retry_delays_arg(NullableDatum arg)
{
	int count;
	Datum *delays = mq_array_arg(arg, "retry_delays", &count);

	if (count == 0)
		mq_invalid_argument(errmsg("retry_delays must not be empty"));
	for (int i = 0; i < count; i++)
		(void) mq_duration_arg((NullableDatum){delays[i], false},
							   "retry delay", true);
	return DatumGetArrayTypeP(arg.value);
}

static void
role_arg(NullableDatum arg, NameData *role)
{
	const char *name = NameStr(*DatumGetName(arg.value));

	if (name[0] == '\0')
		mq_invalid_argument(
			errmsg("role must not be empty"),
			errhint("To open the group to all again, pass 'public'."));
	namestrcpy(role,
			   get_role_oid_or_public(name) == ACL_ID_PUBLIC ? "" : name);
}

static void
take_settings(FunctionCallInfo fcinfo, MqGroupRow *row)
{
	MqGroup *group = &row->group;

	if (!PG_ARGISNULL(ARG_TAGS))
		row->tags = tags_arg(MQ_ARG(ARG_TAGS));
	if (!PG_ARGISNULL(ARG_FILTER))
		row->filter = filter_arg(MQ_ARG(ARG_FILTER));
	if (!PG_ARGISNULL(ARG_START))
		group->start_latest = mq_starts_latest(MQ_ARG(ARG_START));
	if (!PG_ARGISNULL(ARG_RETRY_DELAYS))
		row->retry_delays = retry_delays_arg(MQ_ARG(ARG_RETRY_DELAYS));
	if (!PG_ARGISNULL(ARG_ROLE))
		role_arg(MQ_ARG(ARG_ROLE), &row->role);
	group->broadcast = mq_optional_bool_arg(MQ_ARG(ARG_BROADCAST),
											group->broadcast);
	group->ordered = mq_optional_bool_arg(MQ_ARG(ARG_ORDERED), group->ordered);
	group->keep_unread = mq_optional_bool_arg(MQ_ARG(ARG_KEEP_UNREAD),
											  group->keep_unread);
	group->max_attempts = mq_optional_integer_arg(MQ_ARG(ARG_MAX_ATTEMPTS),
												  "max_attempts", 1,
												  PG_INT32_MAX,
												  group->max_attempts);
}

static bool
same_bytes(const void *a, const void *b)
{
	return datumIsEqual(PointerGetDatum(a), PointerGetDatum(b), false, -1);
}

static bool
same_settings(const MqGroupRow *a, const MqGroupRow *b)
{
	return same_bytes(a->tags, b->tags) &&
		   same_bytes(DatumGetPointer(a->filter),
					  DatumGetPointer(b->filter)) &&
		   same_bytes(a->retry_delays, b->retry_delays) &&
		   strcmp(NameStr(a->role), NameStr(b->role)) == 0 &&
		   a->group.start_latest == b->group.start_latest &&
		   a->group.ordered == b->group.ordered &&
		   a->group.keep_unread == b->group.keep_unread &&
		   a->group.max_attempts == b->group.max_attempts;
}

/* Fills in the row as it is to be; false if that is as it stands. */
static bool
plan_subscription(FunctionCallInfo fcinfo, Oid topic, const char *name,
				  MqGroupRow *row, bool *is_new)
{
	List *rows = mq_group_rows(topic, name);
	const MqGroupRow *old = rows ? linitial(rows) : NULL;

	*is_new = old == NULL;
	*row = old ? *old : new_group(topic, name);
	take_settings(fcinfo, row);
	if (old && old->group.broadcast != row->group.broadcast)
		ereport(
			ERROR,
			(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			 errmsg("cannot change whether group \"%s\" is a broadcast group",
					name),
			 errhint("Drop it with mq_unsubscribe(), or use another name.")));
	return !old || !same_settings(old, row);
}

/* Applications call it at every start, so with nothing to change it locks nothing. */
Datum
mq_subscribe(PG_FUNCTION_ARGS)
{
	MqTopicRef topic;
	MqGroupRow row;
	NameData name;
	bool is_new;

	mq_open_topic(MQ_ARG(ARG_TOPIC), MQ_ACCESS_OWN, &topic);
	mq_name_arg(MQ_ARG(ARG_GROUP), "consumer_group", &name);
	if (!plan_subscription(fcinfo, topic.relation, NameStr(name), &row,
						   &is_new))
		PG_RETURN_BOOL(false);
	mq_lock_group(topic.relation, NameStr(name), MQ_CONFIGURE_GROUP);
	if (!plan_subscription(fcinfo, topic.relation, NameStr(name), &row,
						   &is_new))
		PG_RETURN_BOOL(false);

	/* Its row is visible a moment before its bookmarks are. */
	if (is_new)
		mq_lock_group(topic.relation, NameStr(name), MQ_OWN_GROUP);
	mq_group_row_store(&row);
	mq_group_configure(topic.store, &row.group);
	if (is_new && !row.group.broadcast)
		mq_group_start(mq_member(topic.store, row.group.id, ""), &row.group);
	PG_RETURN_BOOL(is_new);
}

Datum
mq_unsubscribe(PG_FUNCTION_ARGS)
{
	const MqGroupRow *row;
	MqTopicRef topic;
	NameData name;

	mq_open_topic(MQ_ARG(ARG_TOPIC), MQ_ACCESS_OWN, &topic);
	mq_name_arg(MQ_ARG(ARG_GROUP), "consumer_group", &name);
	mq_lock_group(topic.relation, NameStr(name), MQ_OWN_GROUP);
	row = mq_cached_group(topic.relation, NameStr(name));
	if (!row)
		PG_RETURN_BOOL(false);
	mq_group_drop(topic.store, row->group.id);
	mq_group_rows_delete(topic.relation, NameStr(name));
	CacheInvalidateRelcacheByRelid(topic.relation);
	CommandCounterIncrement();
	PG_RETURN_BOOL(true);
}

static const MqGroup *
open_own_group(FunctionCallInfo fcinfo, MqTopicRef *topic, LOCKMODE mode)
{
	mq_open_topic(MQ_ARG(ARG_TOPIC), MQ_ACCESS_OWN, topic);
	return mq_open_group(topic, MQ_ARG(ARG_GROUP), MQ_ACCESS_OWN, mode);
}

Datum
mq_drop_consumer(PG_FUNCTION_ARGS)
{
	MqTopicRef topic;
	const MqGroup *group;
	MqMember *member;
	NameData consumer;

	mq_name_arg(MQ_ARG(2), "consumer", &consumer);
	group = open_own_group(fcinfo, &topic, MQ_OWN_GROUP);
	member = mq_member(topic.store, group->id, NameStr(consumer));
	if (!mq_member_exists(member))
		PG_RETURN_BOOL(false);
	mq_move_drop(member, MQ_OP_DROP_CONSUMER);
	PG_RETURN_BOOL(true);
}

Datum
mq_seek(PG_FUNCTION_ARGS)
{
	NullableDatum start = MQ_ARG(2);
	NullableDatum since = MQ_ARG(3);
	NullableDatum queue = MQ_ARG(4);
	NullableDatum offset = MQ_ARG(5);
	MqSeek seek = {.kind = since.isnull ? MQ_SEEK_OFFSET : MQ_SEEK_TIME,
				   .since = mq_optional_time_arg(since, 0),
				   .offset = mq_optional_integer_arg(offset, "to_offset", 0,
													 PG_INT64_MAX, 0)};
	const MqGroup *group;
	MqTopicRef topic;
	NameData consumer;

	if (!start.isnull + !since.isnull + !offset.isnull != 1)
		mq_invalid_argument(
			errmsg("exactly one of start, since and to_offset must be given"));
	if (!offset.isnull && queue.isnull)
		mq_invalid_argument(errmsg("to_offset needs a queue"));
	if (!start.isnull)
		seek.kind = mq_starts_latest(start) ? MQ_SEEK_LATEST :
											  MQ_SEEK_EARLIEST;
	mq_optional_name_arg(MQ_ARG(6), "consumer", &consumer);

	group = open_own_group(fcinfo, &topic, MQ_OWN_GROUP);
	seek.queue = mq_optional_integer_arg(queue, "queue", 0, topic.queues - 1,
										 -1);
	if (!group->broadcast && !PG_ARGISNULL(6))
		mq_invalid_argument(
			errmsg("cannot move one consumer of group \"%s\"", group->name),
			errdetail(
				"Only in a broadcast group has each consumer a position of its own."));
	mq_group_seek(topic.store, group, NameStr(consumer), &seek);
	PG_RETURN_VOID();
}

static Datum
end_dead_letter(FunctionCallInfo fcinfo, bool redrive)
{
	MqTopicRef topic;
	const MqGroup *group = open_own_group(fcinfo, &topic, MQ_USE_GROUP);
	const pg_uuid_t *id = DatumGetUUIDP(mq_required(MQ_ARG(2), "id"));

	PG_RETURN_BOOL(mq_dead_letter_end(mq_group_member(topic.store, group, ""),
									  id, redrive));
}

Datum
mq_redrive(PG_FUNCTION_ARGS)
{
	return end_dead_letter(fcinfo, true);
}

Datum
mq_discard(PG_FUNCTION_ARGS)
{
	return end_dead_letter(fcinfo, false);
}

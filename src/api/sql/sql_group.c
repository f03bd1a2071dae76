/*
 * sql_group.c
 *	  What a topic's owner does to its groups.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/namespace.h"
#include "catalog/pg_class.h"
#include "miscadmin.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/datum.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"

#include "backend/consume/lease.h"
#include "backend/consume/move.h"
#include "backend/lock.h"
#include "compat.h"
#include "datum/args.h"
#include "log/request.h"
#include "schema/group_options.h"
#include "schema/topics.h"

PG_FUNCTION_INFO_V1(mq_subscribe);
PG_FUNCTION_INFO_V1(mq_alter_group);
PG_FUNCTION_INFO_V1(mq_unsubscribe);
PG_FUNCTION_INFO_V1(mq_drop_consumer);
PG_FUNCTION_INFO_V1(mq_seek);
PG_FUNCTION_INFO_V1(mq_redrive);
PG_FUNCTION_INFO_V1(mq_discard);

enum
{
	ARG_TOPIC,
	ARG_GROUP,
	ARG_SETTING,
	ARG_VALUE
};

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
		   a->role.id == b->role.id &&
		   (NameStr(a->role.name)[0] == '\0') ==
			   (NameStr(b->role.name)[0] == '\0') &&
		   a->group.start_latest == b->group.start_latest &&
		   a->group.ordered == b->group.ordered &&
		   a->group.keep_unread == b->group.keep_unread &&
		   a->group.max_attempts == b->group.max_attempts;
}

/*
 * Fill in the group's row as mq_subscribe would leave it.  False if that
 * changes nothing.
 */
static bool
plan_subscription(FunctionCallInfo fcinfo, Oid topic, const char *name,
				  MqGroupRow *row, bool *is_new)
{
	List *rows = mq_group_rows(topic, name);
	const MqGroupRow *old = rows ? linitial(rows) : NULL;

	*is_new = old == NULL;
	*row = old ? *old : mq_new_group_row(topic, name);
	mq_set_subscription(fcinfo, row);
	if (old && old->group.broadcast != row->group.broadcast)
		ereport(
			ERROR,
			(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			 errmsg("cannot change whether group \"%s\" is a broadcast group",
					name),
			 errhint("Drop it with mq_unsubscribe(), or use another name.")));
	mq_check_group_options(row);
	return !old || !same_settings(old, row);
}

/*
 * Whether the caller only consumes the topic, and asks for a group that exists
 * just so.  That is allowed, so that an application can subscribe at every
 * start.
 */
static bool
is_members_subscription(FunctionCallInfo fcinfo)
{
	MqTopicRef topic;
	MqGroupRow row;
	NameData name;
	Oid relation;
	bool is_new;

	mq_name_arg(MQ_ARG(ARG_TOPIC), "topic", &name);
	relation = get_relname_relid(NameStr(name),
								 get_namespace_oid(MQ_SCHEMA, true));
	if (!mq_is_topic(relation) || mq_owns_relation(relation, GetUserId()) ||
		pg_class_aclmask(relation, GetUserId(), ACL_SELECT | ACL_UPDATE,
						 ACLMASK_ALL) != (ACL_SELECT | ACL_UPDATE))
		return false;
	mq_open_topic(MQ_ARG(ARG_TOPIC), MQ_ACCESS_CONSUME, &topic);
	mq_name_arg(MQ_ARG(ARG_GROUP), "consumer_group", &name);
	if (plan_subscription(fcinfo, topic.relation, NameStr(name), &row,
						  &is_new))
		return false;
	(void) mq_open_group(&topic, MQ_ARG(ARG_GROUP), MQ_ACCESS_CONSUME, NoLock);
	return true;
}

/*
 * mq_subscribe(topic, consumer_group, tags, filter, start, broadcast, ordered,
 * max_attempts, retry_delays, keep_unread, role)
 *
 * Applications call it at every start, so with nothing to change it locks
 * nothing.
 */
Datum
mq_subscribe(PG_FUNCTION_ARGS)
{
	MqTopicRef topic;
	MqGroupRow row;
	NameData name;
	bool is_new;

	mq_require_library();
	if (is_members_subscription(fcinfo))
		PG_RETURN_BOOL(false);
	mq_open_topic(MQ_ARG(ARG_TOPIC), MQ_ACCESS_OWN, &topic);
	mq_name_arg(MQ_ARG(ARG_GROUP), "consumer_group", &name);
	if (!plan_subscription(fcinfo, topic.relation, NameStr(name), &row,
						   &is_new))
		PG_RETURN_BOOL(false);
	mq_lock_group(topic.relation, NameStr(name), MQ_CONFIGURE_GROUP);
	if (!plan_subscription(fcinfo, topic.relation, NameStr(name), &row,
						   &is_new))
		PG_RETURN_BOOL(false);

	/*
	 * A new group's row is visible a moment before its bookmarks are, so keep
	 * pulls out until both are.
	 */
	if (is_new)
		mq_lock_group(topic.relation, NameStr(name), MQ_OWN_GROUP);
	mq_group_row_store(&row);
	mq_group_configure(topic.store, &row.group);
	if (is_new && !row.group.broadcast)
		mq_group_start(mq_member(topic.store, row.group.id, ""), &row.group);
	PG_RETURN_BOOL(is_new);
}

/* mq_unsubscribe(topic, consumer_group) */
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

/* mq_alter_group(topic, consumer_group, setting, value) */
Datum
mq_alter_group(PG_FUNCTION_ARGS)
{
	const char *setting = mq_short_text_arg(MQ_ARG(ARG_SETTING), "setting",
											NAMEDATALEN - 1,
											ERRCODE_INVALID_PARAMETER_VALUE);
	const char *value = mq_setting_value_arg(fcinfo, ARG_VALUE, setting);
	MqTopicRef topic;
	MqGroupRow *row;
	MqGroup old;

	mq_open_topic(MQ_ARG(ARG_TOPIC), MQ_ACCESS_OWN, &topic);
	row = mq_open_group_row(&topic, MQ_ARG(ARG_GROUP));
	old = row->group;
	mq_set_group_option(setting, value, row);
	mq_check_group_options(row);
	if (mq_change_waits_for_pulls(&old, &row->group))
		mq_lock_group(topic.relation, row->group.name, MQ_OWN_GROUP);
	mq_group_row_store(row);
	mq_group_configure(topic.store, &row->group);
	PG_RETURN_VOID();
}

static const MqGroup *
open_own_group(FunctionCallInfo fcinfo, MqTopicRef *topic)
{
	mq_open_topic(MQ_ARG(ARG_TOPIC), MQ_ACCESS_OWN, topic);
	return mq_open_group(topic, MQ_ARG(ARG_GROUP), MQ_ACCESS_OWN,
						 MQ_OWN_GROUP);
}

/* mq_drop_consumer(topic, consumer_group, consumer) */
Datum
mq_drop_consumer(PG_FUNCTION_ARGS)
{
	MqTopicRef topic;
	const MqGroup *group;
	MqMember *member;
	NameData consumer;

	mq_name_arg(MQ_ARG(2), "consumer", &consumer);
	group = open_own_group(fcinfo, &topic);
	member = mq_member(topic.store, group->id, NameStr(consumer));
	if (!mq_member_exists(member))
		PG_RETURN_BOOL(false);
	mq_move_drop(member, MQ_OP_DROP_CONSUMER);
	PG_RETURN_BOOL(true);
}

/* mq_seek(topic, consumer_group, start, since, queue, to_offset, consumer) */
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

	group = open_own_group(fcinfo, &topic);
	seek.queue = mq_optional_integer_arg(queue, "queue", 0, topic.queues - 1,
										 -1);
	if (!group->broadcast && !PG_ARGISNULL(6))
		mq_invalid_argument(
			errmsg("cannot move one consumer of group \"%s\"", group->name),
			errdetail(
				"Only in a broadcast group has each consumer bookmarks of its own."));
	mq_group_seek(topic.store, group, NameStr(consumer), &seek);
	PG_RETURN_VOID();
}

static Datum
end_dead_letter(FunctionCallInfo fcinfo, bool redrive)
{
	const MqGroup *group;
	MqMember *member = mq_open_member(MQ_ARG(0), MQ_ARG(1), MQ_ACCESS_OWN,
									  &group);
	const pg_uuid_t *id = DatumGetUUIDP(mq_required(MQ_ARG(2), "id"));

	PG_RETURN_BOOL(mq_dead_letter_end(member, id, redrive));
}

/* mq_redrive(topic, consumer_group, id) */
Datum
mq_redrive(PG_FUNCTION_ARGS)
{
	return end_dead_letter(fcinfo, true);
}

/* mq_discard(topic, consumer_group, id) */
Datum
mq_discard(PG_FUNCTION_ARGS)
{
	return end_dead_letter(fcinfo, false);
}

/*
 * template.c
 *	  Copying a template's topics for CREATE DATABASE.
 *
 * The copy is a dump whose items go straight into a restore.  It works in the
 * store alone, since we can read the catalog of neither database.  That is
 * enough, because the server copies the catalog as it is: topics keep their
 * OIDs there, and groups their ids.
 *
 * Nobody is connected to either database, so nothing needs a lock.  Only the
 * worker goes on, firing the template's timers and expiring its messages.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/pg_database.h"
#include "commands/dbcommands.h"
#include "commands/defrem.h"
#include "utils/builtins.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "backend/registry.h"
#include "dump/dump.h"
#include "dump/restore_groups.h"
#include "dump/template.h"
#include "log/request.h"

#define DEFAULT_TEMPLATE "template1"

typedef struct Copy
{
	Oid database;
	List *topics; /* of MqDumpTopic */
	int done;

	/* For the topic that is being copied. */
	MemoryContext context;
	MqRestore *restore;
	MqGroupRestore *groups;
} Copy;

/* A copy of production must not act like production, so handlers are paused. */
static void
add_group(const MqSubscriber *subscriber, void *argument)
{
	const MqSubscriberImage *image = &subscriber->durable;
	List **groups = argument;
	MqGroup *group;

	if (!subscriber->exists || image->consumer[0] != '\0' ||
		image->settings_version == 0)
		return;
	group = palloc(sizeof(MqGroup));
	*group = (MqGroup){.id = image->group,
					   .keep_unread = image->flags & MQ_GROUP_KEEP_UNREAD,
					   .broadcast = image->flags & MQ_GROUP_BROADCAST,
					   .has_handler = image->flags & MQ_GROUP_HANDLER,
					   .paused = true};
	strlcpy(group->name, image->group_name, NAMEDATALEN);
	*groups = lappend(*groups, group);
}

static MqDumpTopic *
describe(MqTopic *source)
{
	MqDumpTopic *topic = palloc0(sizeof(MqDumpTopic));

	/* What it has staged would be copied too, with offsets that are wrong. */
	if (mq_topic_is_restoring(source))
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("topic \"%s\" of the template is being restored",
						source->head.name),
				 errhint("Call mq_finish_restore() there first.")));
	namestrcpy(&topic->name, source->head.name);
	topic->queues = source->head.queues;
	topic->store = source;
	mq_subscribers_visit_all(&source->subscribers, add_group, &topic->groups);
	return topic;
}

/* An MqOp for each. */
static List *
settings_of(MqTopic *topic)
{
	MqOp *ops = palloc(MQ_TOPIC_SETTINGS * sizeof(MqOp));
	List *set = NIL;

	LWLockAcquire(&topic->lock, LW_SHARED);
	for (int i = 0; i < MQ_TOPIC_SETTINGS; i++)
		ops[i] = (MqOp){.kind = MQ_OP_SETTING,
						.id = i,
						.offset = topic->settings[i].months,
						.value = topic->settings[i].value};
	LWLockRelease(&topic->lock);
	for (int i = 0; i < MQ_TOPIC_SETTINGS; i++)
		if (ops[i].value != MQ_UNSET)
			set = lappend(set, &ops[i]);
	return set;
}

/* If CREATE DATABASE fails, the worker drops the topic again. */
static void
begin_topic(Copy *copy, const MqDumpTopic *source)
{
	MqTopicHead head = source->store->head;
	MqTopic *topic;
	ListCell *cell;

	head.database = copy->database;
	head.creator = GetCurrentTransactionId();
	topic = mq_register_topic(&head, source->store->subscribers.owner,
							  settings_of(source->store), NIL);
	foreach(cell, source->groups)
		mq_group_configure(topic, lfirst(cell));
	copy->restore = mq_restore_begin(topic, CurrentMemoryContext);
	copy->groups = NULL;
}

/* The messages have all come by the time this is called. */
static MqGroupRestore *
groups_of(Copy *copy, const MqDumpTopic *source)
{
	ListCell *cell;

	if (copy->groups)
		return copy->groups;
	copy->groups = mq_group_restore_begin(copy->restore, GetActiveSnapshot());
	foreach(cell, source->groups)
		if (!mq_group_restore_add(copy->groups, lfirst(cell)))
			elog(ERROR, "a group of a new topic is in use");
	return copy->groups;
}

static void
copy_item(const MqItem *item, void *argument)
{
	Copy *copy = argument;
	const MqDumpTopic *source = list_nth(copy->topics, copy->done);
	MemoryContext caller = MemoryContextSwitchTo(copy->context);

	if (item->kind == MQ_ITEM_TOPIC)
		begin_topic(copy, source);
	else if (item->message)
		mq_restore_item(copy->restore, item);
	else if (item->kind == MQ_ITEM_END)
	{
		mq_group_restore_end(groups_of(copy, source));
		mq_restore_done(copy->restore->topic);
		copy->restore = NULL;
		copy->done++;
	}
	else if (item->kind != MQ_ITEM_GROUP)
		mq_group_restore_item(groups_of(copy, source), item);
	MemoryContextSwitchTo(caller);
	if (!copy->restore)
		MemoryContextReset(copy->context);
}

static const char *
template_name(const CreatedbStmt *statement)
{
	ListCell *cell;

	foreach(cell, statement->options)
	{
		DefElem *option = lfirst_node(DefElem, cell);

		if (strcmp(option->defname, "template") == 0 && option->arg)
			return defGetString(option);
	}
	return DEFAULT_TEMPLATE;
}

/*
 * The template's topics.  A store that is not open may not know of them, and
 * then only the server's own templates are taken to have none.
 */
static List *
topics_of(const char *name)
{
	Oid template = get_database_oid(name, false);
	bool is_open = mq_store_is_open();
	bool is_builtin = strcmp(name, DEFAULT_TEMPLATE) == 0 ||
					  strcmp(name, "template0") == 0;

	if (!mq_shared || mq_state() == MQ_ABSENT ||
		((is_open || is_builtin) && mq_store_topics(template) == NIL))
		return NIL;
	mq_require_open();

	/* A topic that was just dropped or renamed is so only with its verdict. */
	mq_await_verdict(0);
	return mq_store_topics(template);
}

/* Call once the new database has its OID, and the template is locked. */
void
mq_copy_template(const CreatedbStmt *statement, Oid database)
{
	Copy copy = {.database = database};
	MqDump *dump;
	ListCell *cell;

	foreach(cell, topics_of(template_name(statement)))
		copy.topics = lappend(copy.topics, describe(lfirst(cell)));
	if (copy.topics == NIL)
		return;
	copy.context = AllocSetContextCreate(CurrentMemoryContext,
										 "mqstore template",
										 ALLOCSET_DEFAULT_SIZES);

	/* The statement's own snapshot is from before the last session left. */
	PushActiveSnapshot(GetLatestSnapshot());
	dump = mq_dump_begin(copy.topics, GetActiveSnapshot(),
						 (MqItemSink){copy_item, &copy});
	while (mq_dump_step(dump))
		if (copy.restore)
			mq_restore_flush_if_full(copy.restore);
	PopActiveSnapshot();
}

/*
 * replaced.c
 *	  Noting a topic that a restore has replaced with an empty one.
 *
 * A restore with --clean drops a topic and creates it again.  With --table or
 * --schema it then leaves out mq_dump.state, and succeeds.  Nothing tells that
 * in advance from a whole restore, so the topic gets a mark that mq_restores
 * shows, and that its data takes away again (load.c).
 */
#include "postgres.h"

#include "catalog/namespace.h"
#include "miscadmin.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"

#include "backend/registry.h"
#include "dump/repeats.h"
#include "dump/replaced.h"
#include "dump/staged.h"
#include "log/request.h"
#include "schema/extension.h"

/* The names of topics that had messages when this session dropped them. */
static List *dropped;

/* Every dump begins with these two settings. */
static bool
runs_dump(void)
{
	return !check_function_bodies && namespace_search_path[0] == '\0';
}

/* False if the name was not among them. */
static bool
forget(const char *name)
{
	ListCell *cell;

	foreach(cell, dropped)
		if (strcmp(lfirst(cell), name) == 0)
		{
			pfree(lfirst(cell));
			dropped = list_delete_cell(dropped, cell);
			return true;
		}
	return false;
}

/* Call just before the table goes. */
void
mq_remember_dropped_topic(Oid relation)
{
	const char *name = get_rel_name(relation);
	MemoryContext caller;
	MqTopic *topic;

	mq_staged_delete(relation, MQ_STAGED_REPLACED);
	(void) forget(name);
	if (!runs_dump() || !mq_store_is_open())
		return;
	topic = mq_topic_pin(MyDatabaseId, relation);
	if (!topic || !mq_topic_has_messages(topic))
		return;
	caller = MemoryContextSwitchTo(TopMemoryContext);
	dropped = lappend(dropped, pstrdup(name));
	MemoryContextSwitchTo(caller);
}

/* Call once the catalog shows a new topic. */
void
mq_note_if_replaced(Oid relation)
{
	const char *name = get_rel_name(relation);

	if (name && forget(name) && runs_dump() && mq_extension_is_updated())
		mq_staged_mark(relation, MQ_STAGED_REPLACED);
}

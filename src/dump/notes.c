/*
 * notes.c
 *	  Saying where a restore falls short.
 *
 * pg_restore hides warnings unless it is verbose.  So each is also
 * kept as a note in mq_dump.staged, and mq_restores shows it until somebody
 * calls mq_finish_restore() or restores the topic again.
 */
#include "postgres.h"

#include "access/xact.h"

#include "datum/args.h"
#include "dump/notes.h"
#include "dump/staged.h"

/* The problem is a phrase that "of topic ..." can follow. */
void
mq_note_restore(Oid relation, const char *name, const char *problem,
				const char *detail)
{
	ereport(WARNING, (errmsg("%s of topic \"%s\"", problem, name),
					  errdetail_internal("%s", detail)));
	mq_staged_add_note(relation, name, psprintf("%s: %s", problem, detail));
}

/* 1.1 made such dumps, with a warning. */
void
mq_note_inexact_dump(Oid relation, const char *name, const MqItem *item)
{
	if (item->group)
		mq_note_restore(
			relation, name,
			psprintf("could not dump exactly the place of group \"%s\"",
					 item->group),
			"Messages, or the record of its progress, expired during the dump. It may receive again what it had handled, and lacks those that expired.");
	else
		mq_note_restore(
			relation, name,
			"could not dump exactly the delayed and pending messages",
			"The records of what changed during the dump were erased, or expired.");
}

static bool
is_for_another(const MqItem *note, void *name)
{
	return strcmp(note->topic, name) != 0;
}

/*
 * Once, however many of its rows are skipped.  Sessions that load at the same
 * time do not see each other's note, so mq_restores drops duplicates.
 */
void
mq_note_skipped(const char *name, const char *reason)
{
	CommandCounterIncrement();
	if (mq_staged_visit(InvalidOid, 0, MQ_STAGED_NOTE, is_for_another,
						unconstify(char *, name)))
		mq_note_restore(InvalidOid, name, "skipped the messages and groups",
						reason);
}

/* So many of a topic's items have come before its last. */
void
mq_check_item_count(const char *name, const MqItem *end, int64 count)
{
	if (count != end->number)
		mq_invalid_argument(
			errmsg("the dump of topic \"%s\" has %lld rows instead of %lld",
				   name, (long long) count, (long long) end->number),
			errhint("Load all of its rows of mq_dump.state again, in order."));
}

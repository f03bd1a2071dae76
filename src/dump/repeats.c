/*
 * repeats.c
 *	  Noting that a dump has a message that its topic has already.
 *
 * All topics are the data of one table, so whoever restores one of them into the
 * database that it came from loads the others too.  Like a table without a
 * key, a topic takes its messages again, but mq_restores says so.
 *
 * Ids can repeat, even within a dump.  A message is the same one only if it was
 * also sent at the same time, and is looked for only among those that were
 * there before the restore.
 */
#include "postgres.h"

#include "backend/read/locator.h"
#include "backend/read/visibility.h"
#include "dump/notes.h"
#include "dump/repeats.h"
#include "log/request.h"

/* Delayed ones too.  Reads no file, so it may count some that have gone. */
bool
mq_topic_has_messages(MqTopic *topic)
{
	for (int q = 0; q < topic->head.queues; q++)
		if (mq_queue(topic, q)->messages > 0)
			return true;
	return mq_queue(topic, MQ_DELAYED_QUEUE)->messages > 0;
}

/* Call before a restore appends.  An empty topic is spared all searches. */
uint64
mq_end_of_earlier_messages(MqTopic *topic)
{
	mq_wait_for_topic(topic);
	return mq_topic_has_messages(topic) ? mq_get(&mq_shared->reserved) :
										  MQ_NO_EARLIER_MESSAGES;
}

static bool
has_earlier(MqTopic *topic, uint64 end, const MqMessage *message)
{
	MqSought sought = mq_sought(MQ_BY_ID, &message->head.id, UUID_LEN);
	MqLocator locator;
	MqRemover ignored;
	MqMessage found;

	mq_locator_begin(&locator, topic, &sought, MQ_WAITING | MQ_QUEUED);
	while (mq_locator_next(&locator, &found))
		if (found.address.position < end &&
			found.head.sent_at == message->head.sent_at &&
			mq_visibility_now(topic, &found, &ignored) == MQ_VISIBLE)
			return true;
	return false;
}

/*
 * *end is from mq_end_of_earlier_messages(), and the first repeat ends the
 * search.  Call in a context for one row.
 */
void
mq_note_repeat(MqTopic *topic, uint64 *end, const MqMessage *message)
{
	if (*end == MQ_NO_EARLIER_MESSAGES || !has_earlier(topic, *end, message))
		return;
	*end = MQ_NO_EARLIER_MESSAGES;
	mq_note_restore(
		topic->head.relation, topic->head.name, "repeated the messages",
		"It had messages of this dump already, and its groups will receive them again.");
}

/*
 * erase_key.c
 *	  Removing whatever has a key, extra key or id, in any state.
 */
#include "postgres.h"

#include "access/xact.h"

#include "backend/read/locator.h"
#include "backend/read/visibility.h"
#include "backend/remove/erase_key.h"
#include "backend/remove/remove.h"
#include "backend/serializable.h"
#include "log/read/recall.h"

/*
 * Where each statement has its own snapshot, a later one will do.  Elsewhere a
 * message that has been rescheduled since is like a row that has been updated.
 */
static MqSight
sight_of(MqVisibility *visibility, MqTopic *topic, const MqMessage *message)
{
	MqRemover ignored;
	MqSight sight = mq_message_visibility(visibility, MQ_ALL_COMMANDS, topic,
										  message, &ignored);

	if (sight == MQ_NOT_YET &&
		(!IsolationUsesXactSnapshot() || mq_is_rescheduled(message)))
	{
		sight = mq_visibility_now(topic, message, &ignored);
		if (sight == MQ_VISIBLE)
			mq_require_in_snapshot(topic, message);
	}
	if (sight == MQ_NOT_YET && message->address.queue >= 0)
		mq_serializable_missed(topic, visibility->snapshot, message->xid);
	return sight;
}

/* Returns how many messages, however many groups had each. */
int64
mq_remove_key(MqTopic *topic, const char *key, size_t length,
			  Snapshot snapshot)
{
	MqSought sought = mq_sought(MQ_BY_ANY_KEY, key, length);
	MqVisibility visibility = {.snapshot = snapshot, .ignores_standbys = true};
	CommandId command = GetCurrentCommandId(true);
	MqRecall recall;
	MqLocator locator;
	MqMessage message;
	int64 removed = 0;

	mq_serializable_will_look_up(topic->head.relation, topic, snapshot,
								 &sought);
	mq_locator_begin(&locator, topic, &sought, MQ_ANYWHERE);
	locator.command = MQ_ALL_COMMANDS;

	/* With one snapshot, what another has removed since is a conflict. */
	if (IsolationUsesXactSnapshot())
	{
		mq_recall_begin(&visibility, &recall, topic);
		locator.visibility = &visibility;
	}
	while (mq_locator_next(&locator, &message))
	{
		MqSight sight = sight_of(&visibility, topic, &message);

		if (sight != MQ_VISIBLE)
		{
			if (sight == MQ_GONE || mq_is_rescheduled(&message))
				mq_locator_lost(&locator, &message);
			continue;
		}
		if (locator.place == MQ_IN_BUFFER)
			removed += mq_buffer_withdraw(message.address.position, command);
		else if (locator.place == MQ_LEFT_OVER)
			removed += mq_remove_pending(topic, &message.address, command);
		else if (mq_remove_message(topic, &message.address, command))
			removed++;
		else if (locator.place == MQ_QUEUED)
			mq_require_own_removal(topic, &message.address, snapshot);
		else
			mq_locator_lost(&locator, &message);
	}
	mq_removals_finish();
	return removed;
}

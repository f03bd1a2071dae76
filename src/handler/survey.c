/*
 * survey.c
 *	  Keeping the duties in step with the groups, and noticing their work.
 *
 * The launcher has no catalog, so it knows neither filters nor order.  It may
 * therefore want a process for nothing, but never overlooks a message.  A turn
 * that finds nothing stirs no topic, so that ends there.
 */
#include "postgres.h"

#include "utils/timestamp.h"

#include "group/claim.h"
#include "group/pending.h"
#include "handler/board.h"
#include "handler/survey.h"
#include "shared/notify.h"
#include "shared/topic.h"

/* A group with a handler, as it was seen under its own lock. */
typedef struct Sighting
{
	MqSubscriberImage group;
	bool has_pending;
	TimestampTz work_at;
} Sighting;

typedef struct Survey
{
	MqTopic *topic;
	TimestampTz now;
	List *sightings; /* by group */
} Survey;

/* Whoever has a claim stirs the topic as it lets go. */
static bool
has_unread(MqTopic *topic, const MqSubscriber *group)
{
	for (int q = 0; q < group->queues; q++)
	{
		const MqBookmark *bookmark = &group->bookmarks[q];

		if (bookmark->claimed_at == 0 &&
			Max(bookmark->durable.offset, mq_queue_min(topic, q)) <
				mq_queue_end(topic, q))
			return true;
	}
	return false;
}

static void
sight(const MqSubscriber *group, void *argument)
{
	Survey *survey = argument;
	Sighting *sighting;

	if (!group->exists || !(group->durable.flags & MQ_GROUP_HANDLER))
		return;
	sighting = palloc(sizeof(Sighting));
	*sighting = (Sighting){group->durable, group->pending.total > 0,
						   has_unread(survey->topic, group) ? survey->now :
															  DT_NOEND};
	survey->sightings = lappend(survey->sightings, sighting);
}

static void
look_at_pending(const Survey *survey, Sighting *sighting)
{
	MqSubscribers *all = &survey->topic->subscribers;
	MqSubscriber *group = mq_subscriber_pin(all, sighting->group.group, "",
											false);
	TimestampTz due_at;

	if (!group)
		return;
	due_at = mq_pending_next_due(group, survey->now);
	mq_subscriber_unpin(all, group);
	sighting->work_at = Min(sighting->work_at, Max(due_at, survey->now));
}

/* Needs the board's lock, exclusive.  False if a new duty finds no memory. */
static bool
update_duty(MqTopic *topic, const Sighting *sighting)
{
	const MqSubscriberImage *group = &sighting->group;
	MqDuty *duty = mq_duty_find(topic->id, group->group);

	if (!duty)
	{
		if (!(duty = mq_duty_add(topic->id, group->group)))
			return false;
		duty->database = topic->head.database;
		duty->relation = topic->head.relation;
		duty->needs_care = mq_board->follows_crash &&
						   group->settings_version <
							   mq_shared->notifications.began_at;
	}
	if (duty->settings_version != group->settings_version)
	{
		duty->settings_version = group->settings_version;
		memcpy(&duty->name, group->group_name, NAMEDATALEN);
		duty->is_paused = (group->flags & MQ_GROUP_PAUSED) != 0;
		duty->not_before = duty->setbacks = 0;
	}

	/* With nothing to do, it had nothing under way. */
	if (sighting->work_at == DT_NOEND && duty->last_error_at == 0 &&
		duty->running == 0)
		duty->needs_care = false;
	duty->wanted_at = Min(duty->wanted_at, sighting->work_at);
	mq_duty_line_up(duty);
	return true;
}

/*
 * Drop a topic's duties but for those sighted.  Both are in order of group.
 * Needs the board's lock, exclusive.
 */
static void
drop_others(uint32 topic, const List *sightings)
{
	MqDuty *next;
	int i = 0;

	for (MqDuty *duty = mq_duty_from(topic, 0); duty && duty->topic == topic;
		 duty = next)
	{
		uint64 seen = 0;

		next = mq_duty_after(duty);
		for (; i < list_length(sightings); i++)
			if ((seen = ((Sighting *) list_nth(sightings, i))->group.group) >=
				duty->group)
				break;
		if (i == list_length(sightings) || seen != duty->group)
			mq_duty_drop(duty);
	}
}

/* The topic may have gone. */
static bool
survey_topic(uint32 id)
{
	Survey survey = {mq_topic_pin_after(id - 1), GetCurrentTimestamp(), NIL};
	bool has_room = true;
	ListCell *cell;

	if (survey.topic && survey.topic->id == id)
	{
		mq_rearm_notification(&survey.topic->subscribers);
		mq_groups_visit(&survey.topic->subscribers, sight, &survey);
	}
	foreach(cell, survey.sightings)
		if (((Sighting *) lfirst(cell))->has_pending)
			look_at_pending(&survey, lfirst(cell));

	LWLockAcquire(&mq_board->lock, LW_EXCLUSIVE);
	drop_others(id, survey.sightings);
	foreach(cell, survey.sightings)
		has_room &= update_duty(survey.topic, lfirst(cell));
	LWLockRelease(&mq_board->lock);
	list_free_deep(survey.sightings);
	mq_topics_unpin_all();
	return has_room;
}

/* The next that is in the store or has duties; 0 for none. */
static uint32
topic_after(uint32 id)
{
	MqTopic *topic = mq_topic_pin_after(id);
	uint32 next = topic ? topic->id : 0;
	const MqDuty *duty;

	mq_topics_unpin_all();
	LWLockAcquire(&mq_board->lock, LW_SHARED);
	duty = mq_duty_from(id + 1, 0);
	if (duty && (next == 0 || duty->topic < next))
		next = duty->topic;
	LWLockRelease(&mq_board->lock);
	return next;
}

bool
mq_survey(bool everything)
{
	uint32 topics[MQ_MAX_NOTIFIED];
	uint32 count = mq_notifications_take(topics);
	bool has_room = true;

	if (everything || count == MQ_ALL_NOTIFIED)
		for (uint32 id = topic_after(0); id != 0; id = topic_after(id))
			has_room &= survey_topic(id);
	else
		for (uint32 i = 0; i < count; i++)
			has_room &= survey_topic(topics[i]);
	return has_room;
}

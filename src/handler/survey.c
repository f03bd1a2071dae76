/*
 * survey.c
 *	  Keeping the tasks in step with the groups, and noticing their work.
 *
 * The launcher has no catalog, so it knows neither filters nor order.  It may
 * therefore want a process for nothing, but never overlooks a message.  A run
 * that finds nothing does not notify it again, so that ends there.
 */
#include "postgres.h"

#include "nodes/pg_list.h"
#include "utils/timestamp.h"

#include "group/claim.h"
#include "pending/rules.h"
#include "handler/survey.h"
#include "handler/tasks.h"
#include "shared/notify.h"
#include "shared/topic.h"

/* A group with a handler, as it was seen under its own lock. */
typedef struct Seen
{
	MqSubscriberImage group;
	bool has_pending;
	TimestampTz work_at;
} Seen;

typedef struct Survey
{
	MqTopic *topic;
	TimestampTz now;
	List *groups; /* a Seen for each, in order of id */
} Survey;

/*
 * Whether a queue has unread messages.  A claimed one does not count: its
 * owner notifies us when it lets go.
 */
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
note_group(const MqSubscriber *group, void *argument)
{
	Survey *survey = argument;
	Seen *seen;

	if (!group->exists || !(group->durable.flags & MQ_GROUP_HANDLER))
		return;
	seen = palloc(sizeof(Seen));
	*seen = (Seen){group->durable, mq_set_of(group)->total > 0,
				   has_unread(survey->topic, group) ? survey->now : DT_NOEND};
	survey->groups = lappend(survey->groups, seen);
}

static void
look_at_pending(const Survey *survey, Seen *seen)
{
	MqSubscribers *all = &survey->topic->subscribers;
	MqSubscriber *group = mq_subscriber_pin(all, seen->group.group, "", false);
	TimestampTz due_at;

	if (!group)
		return;
	due_at = mq_pending_next_due(group, survey->now);
	mq_subscriber_unpin(all, group);
	seen->work_at = Min(seen->work_at, Max(due_at, survey->now));
}

/*
 * Needs the task list's lock, exclusive.  False if a new task finds no memory.
 */
static bool
update_task(MqTopic *topic, const Seen *seen)
{
	const MqSubscriberImage *group = &seen->group;
	MqTask *task = mq_task_find(topic->id, group->group);

	if (!task)
	{
		if (!(task = mq_task_add(topic->id, group->group)))
			return false;
		task->tenant.database = topic->head.database;
		task->relation = topic->head.relation;
		task->needs_care = mq_task_list->follows_crash &&
						   group->settings_version <
							   mq_shared->notifications.began_at;
	}
	if (task->settings_version != group->settings_version)
	{
		task->settings_version = group->settings_version;
		memcpy(&task->name, group->group_name, NAMEDATALEN);
		task->is_paused = (group->flags & MQ_GROUP_PAUSED) != 0;
		task->not_before = task->setbacks = 0;
	}

	/* A group with no work cannot have had a batch under way at the crash. */
	if (seen->work_at == DT_NOEND && task->last_error_at == 0 &&
		task->running == 0)
		task->needs_care = false;
	task->wanted_at = Min(task->wanted_at, mq_instant_at(seen->work_at));
	mq_task_line_up(task);
	return true;
}

/*
 * Drop a topic's tasks but for those of the groups seen.  Both are in order of
 * group.  Needs the task list's lock, exclusive.
 */
static void
drop_others(uint32 topic, const List *groups)
{
	MqTask *next;
	int i = 0;

	for (MqTask *task = mq_task_from(topic, 0); task && task->topic == topic;
		 task = next)
	{
		uint64 id = 0;

		next = mq_task_after(task);
		for (; i < list_length(groups); i++)
			if ((id = ((Seen *) list_nth(groups, i))->group.group) >=
				task->group)
				break;
		if (i == list_length(groups) || id != task->group)
			mq_task_drop(task);
	}
}

/*
 * Bring a topic's tasks up to date; the topic may have gone.  False if a new
 * task finds no memory.
 */
static bool
survey_topic(uint32 id)
{
	Survey survey = {mq_topic_pin_after(id - 1), GetCurrentTimestamp(), NIL};
	bool has_room = true;
	ListCell *cell;

	if (survey.topic && survey.topic->id == id)
	{
		mq_rearm_notification(&survey.topic->subscribers);
		mq_groups_visit(&survey.topic->subscribers, note_group, &survey);
	}
	foreach(cell, survey.groups)
		if (((Seen *) lfirst(cell))->has_pending)
			look_at_pending(&survey, lfirst(cell));

	LWLockAcquire(&mq_task_list->lock, LW_EXCLUSIVE);
	drop_others(id, survey.groups);
	foreach(cell, survey.groups)
		has_room &= update_task(survey.topic, lfirst(cell));
	LWLockRelease(&mq_task_list->lock);
	list_free_deep(survey.groups);
	mq_topics_unpin_all();
	return has_room;
}

/* The next topic id that is in the store or has tasks; 0 for none. */
static uint32
topic_after(uint32 id)
{
	MqTopic *topic = mq_topic_pin_after(id);
	uint32 next = topic ? topic->id : 0;
	const MqTask *task;

	mq_topics_unpin_all();
	LWLockAcquire(&mq_task_list->lock, LW_SHARED);
	task = mq_task_from(id + 1, 0);
	if (task && (next == 0 || task->topic < next))
		next = task->topic;
	LWLockRelease(&mq_task_list->lock);
	return next;
}

bool
mq_survey(bool everything)
{
	uint32 topics[MQ_MAX_NOTIFIED];
	uint32 count = mq_notifications_fetch(topics);
	bool has_room = true;

	if (everything || count == MQ_ALL_NOTIFIED)
		for (uint32 id = topic_after(0); id != 0; id = topic_after(id))
			has_room &= survey_topic(id);
	else
		for (uint32 i = 0; i < count; i++)
			has_room &= survey_topic(topics[i]);
	return has_room;
}

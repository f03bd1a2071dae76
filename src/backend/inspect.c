/*
 * inspect.c
 *	  Looking at positions and pending messages, own changes included.
 */
#include "postgres.h"

#include "storage/proc.h"

#include "backend/inspect.h"
#include "log/request.h"
#include "store/commitlog.h"

static void
describe_position(const MqSubscriber *subscriber, int queue,
				  MqOffsetInfo *info)
{
	const MqPosition *position = &subscriber->positions[queue];

	if (position->claimed_by == 0)
		return;
	info->claimant_pid = GetPGProcByNumber(position->claimed_by - 1)->pid;
	info->claimant = mq_consumer_labels[position->claimed_by - 1];
	NameStr(info->claimant)[NAMEDATALEN - 1] = '\0';
	info->claimed_at = position->claimed_at;
}

/* One for each queue. */
MqOffsetInfo *
mq_inspect_offsets(MqTopic *topic, uint64 group, const char *consumer)
{
	MqOffsetInfo *infos = palloc0(topic->head.queues * sizeof(MqOffsetInfo));
	const MqMember *member = mq_member_if_any(topic, group, consumer);
	const MqSubscriber *subscriber;

	LWLockAcquire(&topic->lock, LW_SHARED);
	subscriber = mq_subscriber_find(topic, group, consumer);
	for (int q = 0; q < topic->head.queues; q++)
	{
		int64 min = mq_queue_min(topic, q);
		MqPositionImage position = {0};

		if (subscriber)
		{
			position = member ? mq_member_position(member, q) :
								subscriber->positions[q].durable;
			describe_position(subscriber, q, &infos[q]);
		}
		infos[q].next_offset = Max(position.offset, min);
		infos[q].missed = position.missed + mq_position_behind(&position, min);
		infos[q].last_pull_at = position.last_pull_at;
	}
	LWLockRelease(&topic->lock);
	return infos;
}

static MqPendingInfo *
pending_from_files(MqTopic *topic, uint64 group, size_t *count)
{
	size_t total;
	MqStoredPending *all = mq_pending_read_all(topic, &total);
	MqPendingInfo *infos = palloc_extended(total * sizeof(MqPendingInfo),
										   MCXT_ALLOC_HUGE);

	for (size_t i = 0; i < total; i++)
		if (all[i].head.group == group)
			infos[(*count)++] = (MqPendingInfo){.head = all[i].head,
												.place = all[i].place};
	pfree(all);
	return infos;
}

static MqPendingInfo
describe_pending(const MqPending *entry)
{
	MqChange view = mq_hold_view(entry);

	return (MqPendingInfo){view.head, entry->place, entry->holder == mq_me(),
						   view.reason};
}

/* In no order.  A standby has only the files to go by. */
MqPendingInfo *
mq_inspect_pending(MqTopic *topic, uint64 group, size_t *count)
{
	MqPendingInfo *infos;
	MqSubscriber *subscriber;

	*count = 0;
	if (!mq_shared->was_opened)
		return pending_from_files(topic, group, count);

	LWLockAcquire(&topic->lock, LW_SHARED);
	subscriber = mq_subscriber_find(topic, group, "");
	infos = palloc_extended((subscriber ? mq_pending_count(subscriber) : 0) *
								sizeof(MqPendingInfo),
							MCXT_ALLOC_HUGE);
	if (subscriber)
		mq_foreach_pending(number, subscriber)
		{
			MqPendingInfo info = describe_pending(
				mq_pending_at(subscriber, number));

			if (info.head.state != MQ_NOT_PENDING)
				infos[(*count)++] = info;
		}
	LWLockRelease(&topic->lock);
	return infos;
}

/* Look again for one whose files have gone; false if it is no longer pending. */
static bool
find_again(MqTopic *topic, MqPendingInfo *info)
{
	MqSubscriber *subscriber;
	int32 number = 0;

	LWLockAcquire(&topic->lock, LW_SHARED);
	subscriber = mq_subscriber_find(topic, info->head.group, "");
	while (subscriber &&
		   (number = mq_pending_find(subscriber, &info->head.id, number)) != 0)
	{
		const MqPending *entry = mq_pending_at(subscriber, number);

		if (mq_pending_compare(&entry->head, &info->head) != 0)
			continue;
		info->head.message_position = entry->head.message_position;
		info->place = entry->place;
		break;
	}
	LWLockRelease(&topic->lock);
	return number != 0;
}

/* False with damage. */
static bool
read_reason(const MqPendingInfo *info, const char **reason, MqDamage *damage)
{
	const MqRecord *record;
	size_t length;

	*reason = info->reason;
	if (info->is_own || !info->head.has_reason)
		return true;
	mq_wait_for_position(info->place.position + 1);
	record = mq_commitlog_read(info->place.position, damage);
	*reason = record ? mq_record_reason(record, &length) : NULL;
	if (*reason)
		*reason = pnstrdup(*reason, length);
	return record != NULL;
}

/* Read a pending message, which may be on the move. */
bool
mq_inspect_message(MqTopic *topic, const MqPendingInfo *info,
				   MqMessage *message, const char **reason)
{
	MqPendingInfo now = *info;

	for (;;)
	{
		MqAddress address = {now.head.message_position, now.head.queue_offset,
							 now.head.queue};
		MqDamage damage;

		if (address.position >= mq_get(&mq_shared->log_start))
		{
			if (read_reason(&now, reason, &damage) &&
				mq_read_pending(topic, &address, message, &damage) == MQ_FOUND)
				return true;
			if (address.position >= mq_get(&mq_shared->log_start))
			{
				mq_meet_damage(&damage);
				return false;
			}
		}
		if (!find_again(topic, &now) ||
			now.head.message_position == address.position)
			return false;
	}
}

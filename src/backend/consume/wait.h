/*
 * wait.h
 *	  Waiting until a group has something to pull.
 */
#ifndef MQ_WAIT_H
#define MQ_WAIT_H

#include "backend/consume/group.h"
#include "clock.h"

/* In each queue, a stretch that is known to hold nothing for the group. */
typedef struct MqRejected
{
	int64 from;
	int64 to;
} MqRejected;

/* One look at one topic.  The caller has locked the group. */
typedef struct MqLook
{
	MqTopic *topic;
	const MqGroup *group;
	const char *consumer;
	MqRejected *rejected;
	bool is_last;		/* the caller will wait no longer */
	TimestampTz due_at; /* lowered to when time alone may change the answer */

	/*
	 * Whether it has found messages that the filter rejects.  It passes them if it
	 * is given an empty buffer, for which the group's settings must be locked.
	 */
	bool has_rejected;
	StringInfo passes;
} MqLook;

extern bool mq_wait_look(MqLook *look);

extern void mq_wait_begin(int topics);
extern void mq_wait_watch(int index, const MqLook *look);
extern bool mq_wait_is_first(int index);
extern void mq_wait_sleep(MqInstant until);
extern void mq_wait_end(bool will_pull);

#endif

/*
 * pull.h
 *	  Handing a group's next messages to one of its members.
 */
#ifndef MQ_PULL_H
#define MQ_PULL_H

#include "utils/snapshot.h"

#include "backend/consume/group.h"

typedef struct MqPullRequest
{
	int64 max_messages;
	int64 lease_us;		  /* 0 for none */
	const char *consumer; /* empty for none */
	Snapshot snapshot;
	void (*emit)(const MqMessage *message, int32 attempt, void *argument);
	void *argument;
} MqPullRequest;

/* The caller has locked the group. */
extern void mq_pull_messages(MqTopic *topic, const MqGroup *group,
							 const MqPullRequest *request);

#endif

/*
 * pull.h
 *	  Handing a group's next messages to one of its members, one at a time.
 *
 * A message is consumed, or leased, by the call that returns it, in the
 * subtransaction of that call.  Between calls the pull holds no LWLock, and the
 * transaction may do anything: nack, seek, roll back to a savepoint, pull again.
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
	bool can_wait; /* the caller waits after an empty pull, and pulls again */
} MqPullRequest;

typedef struct MqPull MqPull;

/*
 * The caller has locked the group.  The pull is made in the current context, and
 * must not be used after the transaction.
 */
extern MqPull *mq_pull_begin(MqTopic *topic, const MqGroup *group,
							 const MqPullRequest *request);

/*
 * The caller will go on to the pull's end, unless an error stops it, and do
 * nothing to the store meanwhile.  Messages may then be taken ahead of their calls.
 */
extern void mq_pull_promise_all(MqPull *pull);

/* Inside a reading bracket, which must last as long as the message is used. */
extern bool mq_pull_next(MqPull *pull, Snapshot snapshot, MqMessage *message,
						 int32 *attempt);

/* Only counts and wakes, so an error may skip it. */
extern void mq_pull_end(MqPull *pull);

#endif

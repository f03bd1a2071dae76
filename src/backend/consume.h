/*
 * consume.h
 *	  What a member or the owner of a group can do.  The caller has locked
 *	  the group.
 */
#ifndef MQ_CONSUME_H
#define MQ_CONSUME_H

#include "backend/hold.h"

#define MQ_ANY_ATTEMPT 0

/* pull.c */
typedef struct MqPullRequest
{
	int64 max_messages;
	int64 lease_us;		  /* 0 for none */
	const char *consumer; /* empty for none */
	Snapshot snapshot;
	void (*emit)(const MqMessage *message, int32 attempt, void *argument);
	void *argument;
} MqPullRequest;

extern void mq_pull_messages(MqTopic *topic, const MqGroup *group,
							 const MqPullRequest *request);
extern int32 mq_next_in_order(MqMember *member, int queue, int32 after,
							  TimestampTz now, TimestampTz *blocked_until);

/* lease.c */
typedef struct MqNack
{
	int64 attempt;
	bool has_delay;
	int64 delay_us;
	const char *reason;
	bool dead;
} MqNack;

extern int64 mq_interval_us(const Interval *interval);
extern bool mq_lease_end(MqMember *member, const pg_uuid_t *id, int64 attempt);
extern bool mq_lease_extend(MqMember *member, const pg_uuid_t *id,
							int64 attempt, int64 lease_us);
extern bool mq_lease_nack(MqMember *member, const MqGroup *group,
						  const pg_uuid_t *id, const MqNack *nack);
extern bool mq_dead_letter_end(MqMember *member, const pg_uuid_t *id,
							   bool redrive);
extern void mq_forget_pending(MqMember *member, const int64 *from_offsets);

/* group.c */
typedef enum MqSeekKind
{
	MQ_SEEK_EARLIEST,
	MQ_SEEK_LATEST,
	MQ_SEEK_TIME,
	MQ_SEEK_OFFSET
} MqSeekKind;

typedef struct MqSeek
{
	MqSeekKind kind;
	int queue; /* or -1 for all */
	TimestampTz since;
	int64 offset;
} MqSeek;

extern MqOp mq_group_op(const MqGroup *group);
extern void mq_group_configure(MqTopic *topic, const MqGroup *group);
extern void mq_group_start(MqMember *member, const MqGroup *group);
extern void mq_group_drop(MqTopic *topic, uint64 group);
extern bool mq_consumer_exists(MqMember *member);
extern List *mq_consumer_names(MqTopic *topic, uint64 group);
extern void mq_group_seek(MqTopic *topic, const MqGroup *group,
						  const char *consumer, const MqSeek *seek);

#endif

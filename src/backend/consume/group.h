/*
 * group.h
 *	  Starting, moving and dropping groups and their consumers.
 */
#ifndef MQ_GROUP_H
#define MQ_GROUP_H

#include "nodes/pg_list.h"

#include "backend/consume/member.h"
#include "backend/read/filter.h"

/* A group's settings. */
typedef struct MqGroup
{
	uint64 id;
	char name[NAMEDATALEN];
	MqFilter filter;
	bool start_latest;
	bool broadcast;
	bool ordered;
	bool ordered_by_key;
	bool by_key_is_unset; /* then it is off for pulls, and on for handlers */
	MqLimits limits;
	bool paused;
	bool has_handler;
	bool keep_unread;
	int32 max_attempts;
	int retry_delay_count;
	Interval *retry_delays;
} MqGroup;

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

extern void mq_group_copy(const MqGroup *group, MqGroup *copy);
extern void mq_refuse_broadcast(const MqGroup *group);
extern MqOp mq_group_op(const MqGroup *group);
extern MqMember *mq_group_member(MqTopic *topic, const MqGroup *group,
								 const char *consumer);
extern MqFlow mq_group_flow(const MqMember *member, const MqGroup *group);
extern const char *mq_group_waits_for(MqTopic *topic, const MqGroup *group);
extern void mq_member_keep_order(MqMember *member, bool ordered, bool by_key);
extern List *mq_consumer_names(MqTopic *topic, uint64 group);

/* The caller has locked the group. */
extern void mq_group_configure(MqTopic *topic, const MqGroup *group);
extern void mq_group_start(MqMember *member, const MqGroup *group);
extern void mq_group_drop(MqTopic *topic, uint64 group);
extern void mq_group_seek(MqTopic *topic, const MqGroup *group,
						  const char *consumer, const MqSeek *seek);

#endif

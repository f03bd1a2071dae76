/*
 * member.h
 *	  This transaction as a member of a group: its claims, and the operations
 *	  that it will commit.
 */
#ifndef MQ_MEMBER_H
#define MQ_MEMBER_H

#include "nodes/pg_list.h"
#include "storage/lockdefs.h"

#include "backend/cursor.h"
#include "log/subscriber.h"

/* A group's settings. */
typedef struct MqGroup
{
	uint64 id;
	char name[NAMEDATALEN];
	MqFilter filter;
	bool start_latest;
	bool broadcast;
	bool ordered;
	bool keep_unread;
	int32 max_attempts;
	int retry_delay_count;
	Interval *retry_delays;
} MqGroup;

/* Stands for a group, or for one consumer of a broadcast group. */
typedef struct MqMember
{
	MqTopic *topic;
	MqSubscriber *subscriber; /* pinned */
	uint32 lock_key;
	int last_drop;						  /* among the moves; 0 for none */
	int last_move[FLEXIBLE_ARRAY_MEMBER]; /* likewise, for each queue */
} MqMember;

/* To use a group, to keep or change its settings, to be alone with it. */
#define MQ_USE_GROUP RowShareLock
#define MQ_KEEP_GROUP ShareLock
#define MQ_CONFIGURE_GROUP ShareUpdateExclusiveLock
#define MQ_OWN_GROUP AccessExclusiveLock

/* In place of a queue: the right to create a broadcast consumer. */
#define MQ_NEW_CONSUMER MQ_MAX_QUEUES

/* lock.c */
extern int32 mq_me(void);
extern void mq_lock_group(Oid relation, const char *name, LOCKMODE mode);
extern bool mq_try_lock_group(Oid relation, const char *name, LOCKMODE mode);
extern void mq_unlock_group(Oid relation, const char *name, LOCKMODE mode);
extern void mq_lock_topic_name(const char *name);
extern void mq_lock_holder(int32 holder, bool wait_for_it);
extern void mq_unlock_holder(int32 holder);
extern bool mq_claim(MqMember *member, int queue);
extern void mq_unclaim(MqMember *member, int queue);

/* member.c */
extern MqMember *mq_member(MqTopic *topic, uint64 group, const char *consumer);
extern MqMember *mq_member_if_any(MqTopic *topic, uint64 group,
								  const char *consumer);
extern bool mq_member_exists(const MqMember *member);
extern MqPositionImage mq_member_position(const MqMember *member, int queue);
extern bool mq_member_has_claimed(const MqMember *member, int queue);
extern bool mq_member_went_back(const MqMember *member, int queue,
								int64 offset, int moves_before);
extern void mq_members_end(void);

extern void mq_move_to(MqMember *member, int queue, int64 offset,
					   int64 missed);
extern void mq_move_past(MqMember *member, int queue, int64 offset);
extern void mq_move_drop(MqMember *member, MqOpKind kind);
extern void mq_move_add(MqTopic *topic, const MqOp *op, const char *name);
extern void mq_move_note_ddl(void);
extern bool mq_is_being_dropped(const MqTopic *topic);
extern int mq_move_count(void);
extern void mq_moves_truncate(int count);
extern void mq_moves_append(uint64 xid);
extern void mq_moves_publish(void);

#endif

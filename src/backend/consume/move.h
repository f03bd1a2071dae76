/*
 * move.h
 *	  The operations that this transaction will commit.
 */
#ifndef MQ_MOVE_H
#define MQ_MOVE_H

#include "backend/consume/member.h"

/*
 * A subscriber as this transaction sees it, with its own seeks and drops.  The
 * first needs the subscriber's lock.
 */
extern bool mq_view_exists(const MqSubscriber *subscriber);
extern bool mq_member_exists(const MqMember *member);
extern MqView mq_member_view(const MqMember *member, int queue);
extern MqView mq_subscriber_view(const MqSubscriber *subscriber, int queue);
extern int64 mq_view_missed(const MqSubscriber *subscriber, int queue);
extern int64 mq_member_glance(const MqMember *member, int queue);
extern bool mq_member_went_back(const MqMember *member, int queue,
								int64 offset, int moves_before);

extern bool mq_move_by_seek(MqMember *member, int queue, int64 offset,
							int64 missed, bool keeps_unread);
extern void mq_move_over(MqMember *member, int queue, int64 from, int64 to);
extern void mq_move_drop(MqMember *member, MqOpKind kind);
extern void mq_move_add(MqTopic *topic, const MqOp *op, const char *name);
extern void mq_move_note_ddl(void);

extern int mq_move_count(void);
extern void mq_moves_truncate(int count);
extern void mq_moves_merge(int count, SubTransactionId parent);
extern void mq_moves_append(uint64 xid);
extern void mq_moves_publish(void);
extern void mq_moves_end(void);

#endif

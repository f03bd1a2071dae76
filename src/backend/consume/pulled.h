/*
 * pulled.h
 *	  The record of what this transaction has pulled.
 */
#ifndef MQ_PULLED_H
#define MQ_PULLED_H

#include "backend/consume/member.h"

/* What became of the last offset of a step. */
typedef enum MqOutcome
{
	MQ_SKIPPED,	 /* like those before it, it has nothing for the group */
	MQ_CONSUMED, /* delivered without a lease, and open to a nack */
	MQ_DELIVERED /* with a lease, or to a broadcast consumer */
} MqOutcome;

/* A pull's steps.  Each needs one of the first two, which make room, before it. */
extern void mq_pulled_prepare(MqMember *member);
extern void mq_pulled_prepare_next(void);
extern MqRange *mq_pulled_take(MqMember *member, const MqView *view,
							   int64 from, int64 to,
							   const MqDelivery *delivery, MqOutcome outcome,
							   bool locks_key);
extern void mq_pulled_begin_growth(MqRange *range);
extern void mq_pulled_end_growth(MqMember *member, int64 to,
								 const MqDelivery *delivery,
								 MqOutcome outcome);
extern void mq_pulled_again(MqMember *member, const MqDelivery *delivery,
							MqOutcome outcome);

/* For nacks. */
extern bool mq_pulled_find(MqMember *member, const pg_uuid_t *id,
						   int64 attempt, MqDelivery *delivery);
extern bool mq_pulled_is_in_hand(MqMember *member, const MqDelivery *delivery);
extern bool mq_pulled_next_behind(MqMember *member, const MqDelivery *failed,
								  bool by_key, int *cursor,
								  MqDelivery *delivery);

/* For commit.c. */
extern bool mq_has_consumed(void);
extern int mq_pulled_count(void);
extern void mq_pulled_truncate(int count);
extern void mq_pulled_pass(void);
extern void mq_pulled_end(bool committed);

#endif

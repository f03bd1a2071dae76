/*
 * pulled.h
 *	  What this transaction has pulled without a lease, and so may yet nack.
 */
#ifndef MQ_PULLED_H
#define MQ_PULLED_H

#include "backend/consume/member.h"

extern void mq_pulled_add(MqMember *member, const MqDelivery *delivery);
extern bool mq_pulled_find(MqMember *member, const pg_uuid_t *id,
						   int64 attempt, MqDelivery *delivery);
extern bool mq_pulled_is_in_hand(MqMember *member, const MqDelivery *delivery);
extern bool mq_pulled_pop_later(MqMember *member, const MqAddress *address,
								MqDelivery *delivery);
extern bool mq_pulled_next_unheld(MqMember *member, const MqDelivery *failed,
								  int *cursor, MqDelivery *delivery);

extern int mq_pulled_count(void);
extern void mq_pulled_truncate(int count);
extern void mq_pulled_end(void);

#endif

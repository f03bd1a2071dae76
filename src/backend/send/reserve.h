/*
 * reserve.h
 *	  The ids that this transaction has reserved, in order to send them once.
 */
#ifndef MQ_RESERVE_H
#define MQ_RESERVE_H

#include "shared/topic.h"

extern bool mq_reserve_id(MqTopic *topic, const pg_uuid_t *id,
						  TransactionId *rival);
extern void mq_reservations_confirm(int from);

extern int mq_reservation_count(void);
extern void mq_reservations_truncate(int count);
extern void mq_reservations_end(void);

#endif

/*
 * pulled.h
 *	  What this transaction has pulled without a lease, and so may yet nack.
 */
#ifndef MQ_PULLED_H
#define MQ_PULLED_H

#include "backend/member.h"

typedef struct MqPulled
{
	MqMember *member;
	pg_uuid_t id;
	uint64 position;
	int64 queue_offset;
	int32 attempt;
	int32 queue;
	int moves_before; /* to tell a later seek from an earlier one */
} MqPulled;

extern void mq_pulled_add(const MqPulled *message);
extern MqPulled *mq_pulled_at(size_t index);
extern size_t mq_pulled_count(void);
extern void mq_pulled_truncate(size_t count);
extern void mq_pulled_end(void);

#endif

/*
 * lease.h
 *	  Ending, extending and failing leases, and dealing with dead letters.
 */
#ifndef MQ_LEASE_H
#define MQ_LEASE_H

#include "backend/consume/group.h"

typedef struct MqNack
{
	int64 attempt;
	bool has_delay;
	int64 delay_us;
	const char *reason;
	bool dead;
	bool is_release; /* no failure is counted */
} MqNack;

extern int64 mq_interval_us(const Interval *interval);

/* The caller has locked the group.  False if the message is in no such state. */
extern bool mq_lease_end(MqMember *member, const pg_uuid_t *id, int64 attempt);
extern bool mq_lease_extend(MqMember *member, const pg_uuid_t *id,
							int64 attempt, int64 lease_us);
extern bool mq_lease_nack(MqMember *member, const MqGroup *group,
						  const pg_uuid_t *id, const MqNack *nack);
extern bool mq_dead_letter_end(MqMember *member, const pg_uuid_t *id,
							   bool redrive);

#endif

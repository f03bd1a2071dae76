/*
 * member.h
 *	  This transaction as a member of groups, the queues that it claims, and the
 *	  pending messages that it holds.
 */
#ifndef MQ_MEMBER_H
#define MQ_MEMBER_H

#include "group/claim.h"
#include "pending/list.h"
#include "pending/rules.h"
#include "shared/topic.h"

typedef struct MqMemberQueue
{
	int last_seek;	 /* the number of a move, or 0: see move.c */
	int stops_pulls; /* those up to this number take no more from it */
	MqResume resume;
} MqMemberQueue;

/* Stands for a group, or for one consumer of a broadcast group. */
typedef struct MqMember
{
	MqTopic *topic;
	MqSubscriber *subscriber; /* pinned */
	int last_drop;			  /* among the moves */
	bool new_goes_first;	  /* the subscriber's, once we commit */
	bool has_pulled;
	bool has_pulled_by_key;
	int pulls;		   /* how many it has begun; they are numbered from 1 */
	int ends_pulls;	   /* those up to this number have met a seek or a drop */
	const char *label; /* the consumer that its last pull named, or NULL */

	/* As last seen.  A change puts the holds in doubt: see pending/hold.h. */
	bool ordered;
	bool ordered_by_key;
	uint32 redrives;

	MqMemberQueue queues[FLEXIBLE_ARRAY_MEMBER];
} MqMember;

extern MqMember *mq_member(MqTopic *topic, uint64 group, const char *consumer);
extern MqMember *mq_member_if_known(MqTopic *topic, uint64 group);
extern MqMember *mq_member_in_visit(MqTopic *topic,
									const MqSubscriber *subscriber);
extern MqMember *mq_member_of(const MqSubscriber *subscriber);
extern void mq_members_end(bool committed);

/* Its open pulls could not go on in order there. */
static inline void
mq_stop_open_pulls(MqMember *member, int queue)
{
	member->queues[queue].stops_pulls = member->pulls;
}

extern bool mq_claim(MqMember *member, int queue);
extern int mq_claim_count(void);
extern void mq_claims_truncate(int count);

extern MqHolder *mq_holder(void);
extern MqHolder *mq_holder_so_far(void);

#endif

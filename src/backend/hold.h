/*
 * hold.h
 *	  This transaction's changes to pending messages.
 *
 * To change a pending message, a transaction holds its shared entry until the
 * end; others see the entry as committed, and leave it alone.
 */
#ifndef MQ_HOLD_H
#define MQ_HOLD_H

#include "backend/member.h"
#include "log/pending.h"

/* What a pending message is to become. */
typedef struct MqChange
{
	MqPendingHead head;
	int64 from_commit_us; /* if not 0, due no sooner after the commit */
	const char *reason;	  /* NULL for none, or for that of its record */
	bool was_nacked;	  /* by this transaction */
} MqChange;

extern void mq_hold_prepare(void);

/* These need the topic's lock. */
extern MqChange mq_hold_view(const MqPending *entry);
extern void mq_hold_change(MqMember *member, int32 number,
						   const MqChange *change);
extern int32 mq_hold_new(MqMember *member, const MqChange *change);

extern int mq_hold_count(void);
extern void mq_holds_truncate(int count);
extern void mq_holds_append(uint64 xid);
extern void mq_holds_publish(void);
extern void mq_holds_end(void);

#endif

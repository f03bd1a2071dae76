/*
 * xact_status.h
 *	  What has become of the transaction that wrote a record.
 */
#ifndef MQ_XACT_STATUS_H
#define MQ_XACT_STATUS_H

#include "utils/snapshot.h"

#include "shared/shared.h"
#include "store/message.h"

typedef enum MqXactStatus
{
	MQ_RUNNING,
	MQ_COMMITTED,
	MQ_ABORTED
} MqXactStatus;

/* A snapshot, and its last answer: records come in runs of one transaction. */
typedef struct MqVisibility
{
	Snapshot snapshot;
	bool ignores_standbys; /* the caller shows no offsets: see unconfirmed.c */

	/* If set, removals count only if the snapshot sees them: see recall.c. */
	struct MqRecall *recall;
	uint64 xid;
	MqXactStatus status;
} MqVisibility;

/*
 * Take this before reading a queue entry, and put it into the message.  A
 * verdict makes the tombstones of aborted messages before it counts here, so in
 * the other order we could take such a message for a committed one.
 */
static inline MqDecided
mq_decided(void)
{
	MqDecided decided;

	/* In this order: see verdicts.c. */
	decided.count = mq_get(&mq_shared->verdict_count);
	decided.position = mq_get(&mq_shared->decided);
	decided.covered = mq_get(&mq_shared->covered);
	decided.lowest_open_xid = mq_get(&mq_shared->lowest_open_xid);
	return decided;
}

/* For a message that is known to have committed, such as a pending one. */
#define MQ_ALL_DECIDED \
	((MqDecided){.count = PG_UINT64_MAX, .position = PG_UINT64_MAX})

/*
 * Whether a verdict had then dealt with a transaction's record.  It may say no
 * for one whose id is above an open one's, which pg_xact cannot forget.
 */
static inline bool
mq_was_decided(MqDecided decided, uint64 position, uint64 xid)
{
	return position < decided.position ||
		   (position < decided.covered && xid < decided.lowest_open_xid);
}

/* Whether there has been a verdict since.  Never after MQ_ALL_DECIDED. */
static inline bool
mq_has_decided_since(MqDecided decided)
{
	return decided.count < mq_get(&mq_shared->verdict_count);
}

extern MqXactStatus mq_xact_status(MqVisibility *visibility, uint64 xid);
extern MqXactStatus mq_sender_status(MqVisibility *visibility,
									 const MqMessage *message);
extern bool mq_is_running(uint64 xid, Snapshot snapshot);
extern bool mq_listed_has_ended(Snapshot snapshot, uint64 bound);
extern bool mq_snapshot_is_current(Snapshot snapshot);
extern uint64 mq_widen_xid(TransactionId xid);

extern void mq_find_oldest_outcome(void);
extern bool mq_find_outcome(uint64 xid, bool *committed);
extern bool mq_status_is_unknown(uint64 xid);
extern void mq_report_unknown_status(int elevel, uint64 xid);

#endif

/*
 * undecided.c
 *	  The records whose status the commitlog does not tell yet.
 *
 * They are those beyond "decided", and the sends of prepared transactions.
 * The worker deals with both long before vacuum truncates pg_xact, but after
 * a crash it may never start.  Recovery cannot append a verdict, and holding
 * vacuum back would harm the tables.  So it saves the outcomes in a file.
 */
#include "postgres.h"

#include "access/transam.h"
#include "access/twophase.h"
#include "miscadmin.h"
#include "utils/builtins.h"

#include "log/read/queue.h"
#include "log/undecided.h"
#include "log/xact_status.h"
#include "shared/verdicts.h"
#include "store/commitlog.h"
#include "store/outcomes.h"

typedef struct Saving
{
	TransactionId *prepared; /* sorted */
	int prepared_count;
	StringInfoData outcomes;
} Saving;

/* The first record of each run of one transaction's that awaits a verdict. */
void
mq_each_undecided(MqUndecidedCallback callback, void *argument)
{
	uint64 last_xid = 0;
	MqLogScan scan;

	mq_log_scan_begin(&scan, mq_get(&mq_shared->decided),
					  mq_get(&mq_shared->applied));
	scan.trusted = mq_get(&mq_shared->trusted);
	while (mq_log_scan_next(&scan))
	{
		CHECK_FOR_INTERRUPTS();
		if (scan.damaged || (scan.record->flags & MQ_SETTLED) ||
			scan.record->xid == last_xid ||
			mq_is_decided(scan.record->position, scan.record->xid))
			continue;
		last_xid = scan.record->xid;
		callback(scan.record, argument);
	}
}

/* The same for a topic's prepared queue. */
void
mq_each_prepared(MqTopic *topic, MqUndecidedCallback callback, void *argument)
{
	int64 end = mq_queue_next(topic, MQ_PREPARED_QUEUE);
	uint64 last_xid = 0;

	for (int64 offset = mq_queue_min(topic, MQ_PREPARED_QUEUE); offset < end;
		 offset++)
	{
		const MqRecord *record;
		MqDamage ignored;

		CHECK_FOR_INTERRUPTS();
		if (mq_queue_read(topic, MQ_PREPARED_QUEUE, offset, &record,
						  &ignored) != MQ_FOUND ||
			record->xid == last_xid)
			continue;
		last_xid = record->xid;
		callback(record, argument);
	}
}

static void
add_outcome(const MqRecord *record, void *argument)
{
	Saving *saving = argument;
	TransactionId xid = (TransactionId) record->xid;
	bool committed;
	uint64 outcome;

	if ((saving->prepared_count > 0 &&
		 bsearch(&xid, saving->prepared, saving->prepared_count, sizeof(xid),
				 xidComparator)) ||
		!mq_find_outcome(record->xid, &committed))
		return;
	outcome = mq_outcome(record->xid, committed);
	appendBinaryStringInfo(&saving->outcomes, (const char *) &outcome,
						   sizeof(outcome));
}

/*
 * For the startup process, at a consistent point where every transaction has
 * ended unless it is prepared.  A crash leaves the old file or the new.
 */
void
mq_save_outcomes(void)
{
	Saving saving = {0};

	(void) PrescanPreparedTransactions(&saving.prepared,
									   &saving.prepared_count);
	if (saving.prepared_count > 0)
		qsort(saving.prepared, saving.prepared_count, sizeof(TransactionId),
			  xidComparator);
	initStringInfo(&saving.outcomes);
	mq_each_undecided(add_outcome, &saving);
	mq_foreach_topic(topic)
		mq_each_prepared(topic, add_outcome, &saving);
	mq_outcomes_write((uint64 *) saving.outcomes.data,
					  saving.outcomes.len / sizeof(uint64));
}

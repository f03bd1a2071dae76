/*
 * past.h
 *	  A topic's subscribers and pending messages as they were at a snapshot.
 */
#ifndef MQ_PAST_H
#define MQ_PAST_H

#include "utils/hsearch.h"

#include "backend/consume/group.h"
#include "dump/shown.h"
#include "dump/spans.h"
#include "log/read/pending_queue.h"

/* A bookmark as it was last set, and all that is passed. */
typedef struct MqTrack
{
	uint64 version; /* 0 if it is not known to have been set */
	bool is_dropped;
	int64 missed;
	MqSpans passed;
} MqTrack;

/* A subscriber in one queue. */
typedef struct MqPastPlace
{
	MqTrack track; /* as it is now; in the end, as it was */
	bool has_moved;
	bool is_inexact; /* it was there, or further on */

	MqTrack logged; /* by the transactions that the snapshot sees */
	MqSpans undone; /* passed by the others */
	bool has_advanced;
	bool needs_log; /* nothing of the present can be used */
} MqPastPlace;

typedef struct MqPastName
{
	uint64 group;
	NameData consumer;
} MqPastName;

typedef struct MqPastSubscriber
{
	MqPastName name;
	MqPastPlace *places;
	bool has_stood_still; /* that is known without the commitlog */
	bool is_unknown;

	/* For a group itself. */
	const MqGroup *group;
	List *consumers; /* an MqPastSubscriber for each, if it is broadcast */
	bool was_dropped;
	bool was_configured;
} MqPastSubscriber;

typedef struct MqPast
{
	MqTopic *topic;
	const MqShown *shown;
	List *groups;	   /* an MqPastSubscriber for each */
	List *all;		   /* those, and the consumers */
	HTAB *subscribers; /* the same, by name */

	/* In the end, by group and address. */
	MqStoredPending *pending;
	size_t pending_count;

	/* Where the delayed messages are that have been taken back since. */
	uint64 *cancelled;
	size_t cancelled_count;

	bool is_unknown;	/* the commitlog no longer tells what has changed */
	bool lacks_records; /* of some pending or cancelled messages */

	/* Offsets in the internal queues. */
	MqSpans unseen; /* of pending records that are too new */
	MqSpans wanted_pending;
	MqSpans wanted_delayed;

	/* How many of those two have yet to be found. */
	int64 missing_pending;
	int64 missing_delayed;
} MqPast;

extern MqPast *mq_past_begin(const MqShown *shown, List *groups);

/* What the commitlog says; see history.c. */
extern void mq_past_replay_from(MqPast *past, uint64 position);
extern void mq_past_redo(MqPast *past, const MqOp *op, uint64 version);
extern void mq_past_undo(MqPast *past, const MqOp *op);
extern void mq_past_add_pending(MqPast *past, const MqRecord *record,
								bool is_seen);
extern void mq_past_end_replay(MqPast *past);
extern bool mq_past_wants_more(const MqPast *past);
extern void mq_past_offer_op(MqPast *past, const MqOp *op);
extern void mq_past_offer_record(MqPast *past, const MqRecord *record);
extern void mq_past_find_still(MqPast *past, uint64 xmin);
extern void mq_past_end(MqPast *past, bool saw_whole_log);

#endif

/*
 * past.h
 *	  A topic's subscribers and pending messages as they were at a snapshot.
 */
#ifndef MQ_PAST_H
#define MQ_PAST_H

#include "utils/hsearch.h"

#include "backend/consume/group.h"
#include "dump/scanned.h"
#include "pending/copy.h"
#include "offset_set.h"

/* How a bookmark was last set outright: by a start, a seek or a drop. */
typedef struct MqLastSetting
{
	uint64 version; /* 0 if it is not known to have been set */
	bool is_dropped;
	int64 missed;
} MqLastSetting;

/* Offsets that one operation has passed. */
typedef struct MqLoggedPass
{
	int64 from;
	int64 to;
	uint64 version;
} MqLoggedPass;

/* A subscriber in one queue. */
typedef struct MqPastPlace
{
	/* As they are now; after mq_past_end(), as they were. */
	MqLastSetting setting;
	MqOffsetSet passed;
	bool has_moved;	 /* since the snapshot */
	bool is_inexact; /* it was there, or further on */

	/* What the commitlog has of the transactions that the snapshot sees. */
	MqLastSetting logged_setting;
	MqLoggedPass *logged_passes;
	size_t logged_count;

	MqOffsetSet undone; /* passed by the other transactions */
	bool has_rejected;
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
	bool has_stood_still; /* until the topic's messages were out */

	/* A broadcast consumer may have come about after the snapshot. */
	bool exists;  /* at present */
	uint64 began; /* as in MqSubscriber */
	bool began_too_late;

	/* For a group itself. */
	const MqGroup *group;
	List *consumers; /* an MqPastSubscriber for each, if it is broadcast */
	bool was_dropped;
	bool was_configured;
} MqPastSubscriber;

typedef struct MqPast
{
	MqTopic *topic;
	const MqScanned *scanned; /* or NULL */
	uint64 read_from;  /* the log's end when the first message was read */
	int64 *truncated;  /* by queue: where a truncation has yet to move them */
	List *groups;	   /* an MqPastSubscriber for each */
	List *all;		   /* those, and the consumers */
	HTAB *subscribers; /* the same, by name */

	/* In the end, by group and address. */
	MqStoredPending *pending;
	size_t pending_count;

	bool is_unknown;	/* the commitlog no longer tells what has changed */
	bool lacks_records; /* of some pending or removed messages */

	/* Offsets in the pending queue. */
	MqOffsetSet forgotten; /* by mq_past_replay_from() */
	MqOffsetSet unseen;	   /* of records that are too new */
	MqOffsetSet retired;   /* since the snapshot, and wanted back */
	int64 missing;		   /* so many of those have yet to be found */

	MqOffsetSet cancelled; /* in the delayed queue, since the snapshot */
	MqOffsetSet *deleted;  /* likewise, for each numbered queue */
	struct MqPendingScan *present; /* of one group, once a record has moved */
	uint64 present_group;
} MqPast;

extern MqPast *mq_past_begin(MqTopic *topic, const MqScanned *scanned,
							 List *groups);
extern MqPastSubscriber *mq_past_group(const MqPast *past, uint64 id);
extern bool mq_past_is_unread(const MqPast *past, int queue, int64 offset,
							  uint64 position);
extern bool mq_past_read_message(MqPast *past, const MqStoredPending *stored,
								 MqMessage *message);
extern void mq_past_read_note(MqPast *past, const MqStoredPending *stored,
							  MqDeliveryNote *note);

/* What the commitlog says; see history.c. */
extern void mq_past_replay_from(MqPast *past, uint64 position);
extern void mq_past_redo(MqPast *past, const MqOp *op, uint64 version);
extern void mq_past_undo(MqPast *past, const MqOp *op, uint64 version);
extern void mq_past_note_rejected(MqPast *past, const MqOp *op);
extern void mq_past_add_pending(MqPast *past, const MqRecord *record,
								bool is_seen);
extern void mq_past_end_replay(MqPast *past);
extern bool mq_past_wants_more(const MqPast *past);
extern void mq_past_offer_op(MqPast *past, const MqOp *op);
extern void mq_past_offer_record(MqPast *past, const MqRecord *record);
extern void mq_past_find_still(MqPast *past, uint64 xmin);
extern void mq_past_end(MqPast *past, bool saw_whole_log);

#endif

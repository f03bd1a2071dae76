/*
 * copy.h
 *	  A process's own copy of the pending messages that the files have.
 */
#ifndef MQ_PENDING_COPY_H
#define MQ_PENDING_COPY_H

#include "log/xact_status.h"
#include "offset_set.h"
#include "pending/list.h"
#include "shared/topic.h"

typedef struct MqStoredPending
{
	uint64 group;
	MqPendingInfo info;
} MqStoredPending;

typedef bool (*MqRemovalTest)(MqTopic *topic, const MqAddress *address);

typedef struct MqPendingCopy
{
	MqStoredPending *all; /* by group and address */
	size_t count;

	MqTopic *topic;
	const uint64 *group;	  /* or NULL for all */
	MqRemovalTest is_removed; /* or NULL */

	/* How far the pending queue has been read. */
	int64 end;
	MqOffsetSet undecided; /* before that */
	MqDecided decided;	   /* when those were last looked at */
} MqPendingCopy;

extern MqPendingCopy *mq_pending_copy(MqTopic *topic, const uint64 *group,
									  MqRemovalTest is_removed);
extern const MqStoredPending *mq_pending_copy_find(MqPendingCopy *copy,
												   uint64 group,
												   const MqAddress *address);
extern bool mq_pending_copy_refresh(MqPendingCopy *copy, uint64 group,
									MqPendingInfo *info);
extern void mq_pending_copy_free(MqPendingCopy *copy);
extern size_t mq_pending_keep_newest(MqStoredPending *all, size_t count);

#endif

/*
 * trace.h
 *	  What has become of the messages with a key, in each group.
 */
#ifndef MQ_TRACE_H
#define MQ_TRACE_H

#include "utils/snapshot.h"

#include "backend/consume/group.h"
#include "pending/rules.h"

typedef struct MqTraceRow
{
	const pg_uuid_t *id;
	int queue;
	int64 offset;				  /* -1 until the commit */
	const MqGroup *group;		  /* NULL while it is delayed */
	TimestampTz due_at;			  /* if it is */
	const MqPendingInfo *pending; /* with its note; or NULL */
	bool is_unread;
	bool is_deleted; /* since the snapshot; then the two above mean nothing */
} MqTraceRow;

typedef struct MqTraceRequest
{
	const char *key; /* or extra key, or id as text */
	size_t length;
	List *groups; /* of MqGroup */
	Snapshot snapshot;
	void (*emit)(const MqTraceRow *row, void *argument);
	void *argument;
} MqTraceRequest;

extern void mq_trace_key(MqTopic *topic, const MqTraceRequest *request);

#endif

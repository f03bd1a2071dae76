/*
 * left_over_keys.h
 *	  A session's index of the pending messages that have left their queues.
 */
#ifndef MQ_LEFT_OVER_KEYS_H
#define MQ_LEFT_OVER_KEYS_H

#include "nodes/pg_list.h"

#include "log/read/sought.h"
#include "shared/topic.h"

typedef struct MqKeyNote
{
	uint64 group;
	int64 offset;
	int32 queue;
	uint32 hash;
	uint32 next; /* in its bucket, counted from 1 */
} MqKeyNote;

/* An index that is being made.  Begins as zeros, but for the first two. */
typedef struct MqKeyNotes
{
	MemoryContext context;
	uint64
		version; /* from before the first entry was looked at; 0 to give up */
	MqKeyNote *items;
	size_t count;
} MqKeyNotes;

extern uint64 mq_left_over_version(MqTopic *topic);
extern void mq_note_keys(MqKeyNotes *notes, uint64 group,
						 const MqAddress *address, const MqMessage *message);
extern void mq_keep_key_notes(const MqKeyNotes *notes);
extern bool mq_find_key_notes(uint64 version, const MqSought *sought,
							  List **found);

#endif

/*
 * consumequeue.h
 *	  One queue's array of entries that point into the commitlog.
 */
#ifndef MQ_CONSUMEQUEUE_H
#define MQ_CONSUMEQUEUE_H

#include "store/files/file_queue.h"
#include "store/record.h"

#define MQ_ENTRY_BYTES 20

/* They fit into the overlap of two windows. */
#define MQ_MAX_ENTRIES_AT_ONCE 200

typedef struct MqEntry
{
	uint64 position;
	uint32 size; /* 0 for a tombstone, which keeps its position */
	int32 tag_hash;
} MqEntry;

static inline MqFileQueue
mq_consumequeue_files(uint32 topic, const char *topic_dir, int queue)
{
	return (MqFileQueue){topic, queue, topic_dir,
						 mq_geometry->queue_file_entries * MQ_ENTRY_BYTES};
}

/* Whether a record is an entry's.  Only then can its payload's head be read. */
static inline bool
mq_entry_belongs(const MqFileQueue *queue, int64 offset, const MqEntry *entry,
				 const MqRecord *record)
{
	const MqMessageHead *head = mq_record_payload(record);
	bool is_pending = queue->queue == MQ_PENDING_QUEUE;

	return !(record->flags & MQ_ERASED) && record->topic == queue->topic &&
		   record->queue == queue->queue && record->offset == offset &&
		   record->size == entry->size &&
		   record->type ==
			   (is_pending ? MQ_RECORD_PENDING : MQ_RECORD_MESSAGE) &&
		   record->size >=
			   mq_record_payload_start(record) + sizeof(MqMessageHead) &&
		   entry->tag_hash == (is_pending ? 0 : head->tag_hash);
}

extern MqEntry mq_entry_of(const MqRecord *record);
extern bool mq_entry_read(const MqFileQueue *queue, int64 offset,
						  MqEntry *entry, MqDamage *damage);
extern int mq_entries_read(const MqFileQueue *queue, int64 offset, int count,
						   MqEntry *entries);
extern const MqRecord *mq_entry_record(const MqFileQueue *queue, int64 offset,
									   const MqEntry *entry, MqDamage *damage);
extern bool mq_entry_is_confirmed(const MqFileQueue *queue, int64 offset,
								  const MqEntry *entry);
extern void mq_entry_write(const MqFileQueue *queue, int64 offset,
						   const MqEntry *entry);
extern uint64 mq_entry_make_tombstone(const MqFileQueue *queue, int64 offset);
extern bool mq_consumequeue_is_whole(const MqFileQueue *queue, int64 from,
									 int64 to);

#endif

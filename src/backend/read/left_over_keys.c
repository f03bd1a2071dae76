/*
 * left_over_keys.c
 *	  A session's index of the pending messages that have left their queues.
 *
 * A search by key that has had to walk all of a topic's dead letters keeps what
 * it has learnt.  That lacks none of them for as long as no dead letter leaves
 * its queue, no other message dies, and no tombstone strands a lease or retry.
 * Only the last topic's is kept.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "miscadmin.h"
#include "utils/memutils.h"

#include "array.h"
#include "backend/read/left_over_keys.h"
#include "store/hash.h"

typedef struct KeyIndex
{
	uint64 version;
	uint32 *buckets; /* as many as there are notes, and one more */
	size_t count;
	MqKeyNote notes[FLEXIBLE_ARRAY_MEMBER];
} KeyIndex;

static KeyIndex *kept;

typedef struct Version
{
	MqTopic *topic;
	uint64 digest;
} Version;

static void
mix(Version *version, uint64 value)
{
	version->digest = hash_bytes_extended((const unsigned char *) &value,
										  sizeof(value), version->digest);
}

/* Expiry goes by offset, so the last that has expired stands for them all. */
static void
mix_group(const MqSubscriber *group, void *argument)
{
	Version *version = argument;

	if (!group->exists || mq_set_of(group)->deaths == 0)
		return;
	mix(version, group->durable.group);
	mix(version, mq_set_of(group)->deaths);
	for (int q = 0; q < group->queues; q++)
	{
		const MqPending *last = mq_set_dead_before(mq_set_of(group), q,
												   mq_queue_min(version->topic,
																q));

		mix(version, last && last->delivery.address.queue == q ?
						 last->delivery.address.offset :
						 -1);
	}
}

/* A digest of all that could put an index out of date; 0 while that changes. */
uint64
mq_left_over_version(MqTopic *topic)
{
	uint64 strandings = mq_get(&topic->strandings);
	Version version = {topic, 0};

	if (strandings % 2 == 1)
		return 0;
	mix(&version, topic->id);
	mix(&version, strandings);
	mix(&version, mq_get(&mq_shared->file_generation));
	mq_subscribers_visit_active(&topic->subscribers, mix_group, &version);
	return version.digest;
}

static void
add_note(MqKeyNotes *notes, MqKeyNote note, const char *key, size_t length)
{
	if (notes->count * sizeof(MqKeyNote) >=
		Min((size_t) maintenance_work_mem * 1024, MaxAllocSize / 2))
		notes->version = 0;
	if (notes->version == 0)
		return;
	note.hash = mq_index_hash(0, key, length);
	notes->items = mq_grow_array(notes->context, notes->items, notes->count,
								 sizeof(MqKeyNote));
	notes->items[notes->count++] = note;
}

/* Its id, key and extra keys. */
void
mq_note_keys(MqKeyNotes *notes, uint64 group, const MqAddress *address,
			 const MqMessage *message)
{
	MqKeyNote note = {.group = group,
					  .offset = address->offset,
					  .queue = address->queue};

	add_note(notes, note, (const char *) &message->head.id, UUID_LEN);
	if (message->key)
		add_note(notes, note, message->key, message->head.key_length);
	mq_foreach_extra_key(key, message)
		add_note(notes, note, key, strlen(key));
}

/* Once every entry has been looked at. */
void
mq_keep_key_notes(const MqKeyNotes *notes)
{
	size_t count = notes->count;

	if (notes->version == 0)
		return;
	if (kept)
		pfree(kept);
	kept = NULL;
	kept = MemoryContextAllocZero(TopMemoryContext,
								  sizeof(KeyIndex) +
									  count * sizeof(MqKeyNote) +
									  (count + 1) * sizeof(uint32));
	kept->version = notes->version;
	kept->buckets = (uint32 *) (kept->notes + count);
	kept->count = count;

	/* Backwards, so that a bucket has them in the order of the walk. */
	for (size_t i = count; i > 0; i--)
	{
		MqKeyNote *note = &kept->notes[i - 1];
		uint32 *bucket;

		*note = notes->items[i - 1];
		bucket = &kept->buckets[note->hash % (count + 1)];
		note->next = *bucket;
		*bucket = i;
	}
}

/* Copies of the notes with the key's hash.  False if there is no such index. */
bool
mq_find_key_notes(uint64 version, const MqSought *sought, List **found)
{
	uint32 hash = mq_index_hash(0, sought->key, sought->length);

	*found = NIL;
	if (!kept || kept->version != version)
		return false;
	for (uint32 at = kept->buckets[hash % (kept->count + 1)]; at != 0;
		 at = kept->notes[at - 1].next)
		if (kept->notes[at - 1].hash == hash)
			*found = lappend(*found,
							 memcpy(palloc(sizeof(MqKeyNote)),
									&kept->notes[at - 1], sizeof(MqKeyNote)));
	return true;
}

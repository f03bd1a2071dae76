/*
 * places.c
 *	  Places in the transaction's buffer of sends, found by a hash.
 *
 * Unlike the server's hash tables, this one can give up its newest items
 * without their keys, which is what rolling back to a savepoint needs.
 */
#include "postgres.h"

#include "backend/send/places.h"
#include "backend/xact.h"

#define MIN_CAPACITY 64
#define MAX_CAPACITY ((uint32) 1 << 31)

static inline uint32 *
bucket_of(const MqPlaces *places, uint32 hash)
{
	return &places->buckets[hash & (places->capacity - 1)];
}

static inline void
link_item(MqPlaces *places, uint32 index)
{
	uint32 *bucket = bucket_of(places, places->items[index].hash);

	places->items[index].previous = *bucket;
	*bucket = index + 1;
}

/* Double the buckets.  An ERROR leaves it as it was. */
static void
grow(MqPlaces *places)
{
	size_t capacity = Max(2 * (size_t) places->capacity, MIN_CAPACITY);
	uint32 *buckets;

	if (capacity > MAX_CAPACITY)
		ereport(ERROR, (errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
						errmsg("too many messages in one transaction"),
						errhint("Commit more often.")));
	mq_xact_join();
	buckets = MemoryContextAllocExtended(mq_xact_context,
										 capacity * sizeof(uint32),
										 MCXT_ALLOC_HUGE | MCXT_ALLOC_ZERO);
	if (places->buckets)
		pfree(places->buckets);
	places->buckets = buckets;
	places->capacity = capacity;
	for (uint32 i = 0; i < places->count; i++)
		link_item(places, i);
}

void
mq_places_add(MqPlaces *places, uint32 hash, uint64 place)
{
	if (places->count == places->capacity)
		grow(places);
	places->items = mq_xact_grow(places->items, places->count,
								 sizeof(MqPlaceItem));
	places->items[places->count] = (MqPlaceItem){.place = place, .hash = hash};
	link_item(places, places->count++);
}

/* Remove the newest item.  Cannot fail. */
void
mq_places_pop(MqPlaces *places)
{
	const MqPlaceItem *item = &places->items[places->count - 1];

	Assert(*bucket_of(places, item->hash) == places->count);
	*bucket_of(places, item->hash) = item->previous;
	places->count--;
}

static uint32
first_with_hash(const MqPlaces *places, uint32 number, uint32 hash)
{
	while (number != 0 && places->items[number - 1].hash != hash)
		number = places->items[number - 1].previous;
	return number;
}

/* The number of the newest item with a hash, from 1; or 0. */
uint32
mq_places_newest(const MqPlaces *places, uint32 hash)
{
	return places->count == 0 ?
			   0 :
			   first_with_hash(places, *bucket_of(places, hash), hash);
}

/* The next older item with the same hash.  Newer ones may have been added. */
uint32
mq_places_older(const MqPlaces *places, uint32 number)
{
	const MqPlaceItem *item = &places->items[number - 1];

	Assert(number <= places->count);
	return first_with_hash(places, item->previous, item->hash);
}

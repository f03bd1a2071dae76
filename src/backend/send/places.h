/*
 * places.h
 *	  Places in the transaction's buffer of sends, found by a hash.
 */
#ifndef MQ_PLACES_H
#define MQ_PLACES_H

typedef struct MqPlaceItem
{
	uint64 place;
	uint32 hash;
	uint32 previous; /* in its bucket; items count from 1 */
} MqPlaceItem;

/* Begins as zeros, and lasts no longer than the transaction. */
typedef struct MqPlaces
{
	MqPlaceItem *items; /* in the order in which they were added */
	uint32 *buckets;
	uint32 count;
	uint32 capacity; /* of the buckets */
} MqPlaces;

extern void mq_places_add(MqPlaces *places, uint32 hash, uint64 place);
extern void mq_places_pop(MqPlaces *places);
extern uint32 mq_places_newest(const MqPlaces *places, uint32 hash);
extern uint32 mq_places_older(const MqPlaces *places, uint32 number);

#endif

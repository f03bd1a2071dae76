/*
 * key_floors.h
 *	  For some keys, a position below which all of their messages have gone.
 */
#ifndef MQ_KEY_FLOORS_H
#define MQ_KEY_FLOORS_H

/* What a search is for. */
typedef struct MqFloorKey
{
	uint64 hashes[2];
	uint32 topic;
	uint32 kind;
} MqFloorKey;

extern Size mq_key_floors_size(void);
extern void mq_key_floors_start(void);
extern void mq_key_floors_clear(void);

extern uint64 mq_key_floor(const MqFloorKey *key);
extern void mq_key_floor_set(const MqFloorKey *key, uint64 position);

#endif

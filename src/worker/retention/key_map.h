/*
 * key_map.h
 *	  The latest offset of each key, in bounded memory.
 */
#ifndef MQ_KEY_MAP_H
#define MQ_KEY_MAP_H

typedef struct MqKeyMap MqKeyMap;

typedef struct MqLatest
{
	int64 offset;
	uint16 length;
	bool ends_key; /* its body is empty */
	char key[FLEXIBLE_ARRAY_MEMBER];
} MqLatest;

extern MqKeyMap *mq_key_map_create(MemoryContext context);
extern MqLatest *mq_key_map_find(MqKeyMap *map, const char *key,
								 uint16 length);
extern MqLatest *mq_key_map_enter(MqKeyMap *map, const char *key,
								  uint16 length);

#endif

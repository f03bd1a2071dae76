/*
 * hash.h
 *	  The hashes that are part of the file format, and so never change.
 */
#ifndef MQ_HASH_H
#define MQ_HASH_H

#include "utils/uuid.h"

#include "store/crc.h"

/*
 * Delayed and prepared messages are indexed under a hash of their own, so that
 * lookups in the queues need not step over them.
 */
static inline uint32
mq_waiting_hash(uint32 index_hash)
{
	return ~index_hash;
}

extern uint32 mq_key_hash(const char *key, size_t length);
extern bool mq_key_is_uuid(const char *key, size_t length, pg_uuid_t *uuid);
extern uint32 mq_index_hash(uint32 topic, const char *key, size_t length);
extern int32 mq_tag_hash(const char *utf8, size_t length);

#endif

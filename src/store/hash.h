/*
 * hash.h
 *	  The hashes that are part of the file format, and so never change.
 */
#ifndef MQ_HASH_H
#define MQ_HASH_H

#include "port/pg_crc32c.h"
#include "utils/uuid.h"

/* Of a structure's bytes from one offset up to another. */
static inline pg_crc32c
mq_crc(const void *start, size_t from, size_t to)
{
	pg_crc32c crc;

	INIT_CRC32C(crc);
	COMP_CRC32C(crc, (const char *) start + from, to - from);
	FIN_CRC32C(crc);
	return crc;
}

/* Keeps delayed and prepared messages out of the way of other lookups. */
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

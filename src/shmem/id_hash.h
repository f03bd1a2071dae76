/*
 * id_hash.h
 *	  A hash of an id, for memory only.
 */
#ifndef MQ_ID_HASH_H
#define MQ_ID_HASH_H

#include "utils/uuid.h"

static inline uint64
mq_mix_bits(uint64 bits)
{
	bits = (bits ^ bits >> 32) * UINT64CONST(0x9E3779B97F4A7C15);
	bits = (bits ^ bits >> 29) * UINT64CONST(0xD6E8FEB86659FD93);
	return bits ^ bits >> 32;
}

/* Cheaper than hash_bytes(), since each mq_send_once() needs several. */
static inline uint64
mq_id_hash(const pg_uuid_t *id)
{
	uint64 halves[2];

	memcpy(halves, id->data, UUID_LEN);
	return mq_mix_bits(halves[0] ^ mq_mix_bits(halves[1]));
}

#endif

/*
 * digest.h
 *	  What the writer remembers of the records that it has just applied.
 */
#ifndef MQ_DIGEST_H
#define MQ_DIGEST_H

#include "store/index.h"

/* All the index keys of the records in [from, to), in order. */
typedef struct MqKeyDigest
{
	uint64 from;
	uint64 to;
	MqIndexKey *keys;
	uint32 count;
} MqKeyDigest;

/* Records in [from, to) to which a verdict adds nothing if xid committed. */
typedef struct MqRun
{
	uint64 from;
	uint64 to;
	uint64 xid; /* 0 if they are settled */
} MqRun;

extern void mq_digest_add(char *data, size_t length);
extern void mq_digest_forget(void);
extern MqKeyDigest mq_digest_take_keys(void);
extern bool mq_digest_run_at(uint64 position, MqRun *run);

#endif

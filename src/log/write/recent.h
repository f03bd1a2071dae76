/*
 * recent.h
 *	  What the writer remembers of the records that it has just applied.
 */
#ifndef MQ_RECENT_H
#define MQ_RECENT_H

#include "store/index.h"

/* All the index keys of the records in [from, to), in order. */
typedef struct MqRecentKeys
{
	uint64 from;
	uint64 to;
	MqIndexKey *keys;
	uint32 count;
} MqRecentKeys;

/* Records in [from, to) to which a verdict adds nothing if xid committed. */
typedef struct MqRecentStretch
{
	uint64 from;
	uint64 to;
	uint64 xid; /* 0 if they are settled */
} MqRecentStretch;

extern void mq_recent_add(char *data, size_t length);
extern void mq_recent_forget(void);
extern MqRecentKeys mq_recent_take_keys(void);
extern bool mq_recent_stretch_at(uint64 position, MqRecentStretch *stretch);

#endif

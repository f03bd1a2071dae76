/*
 * erase_key.h
 *	  Removing whatever has a key, extra key or id, in any state.
 */
#ifndef MQ_ERASE_KEY_H
#define MQ_ERASE_KEY_H

#include "utils/snapshot.h"

#include "shared/topic.h"

extern int64 mq_remove_key(MqTopic *topic, const char *key, size_t length,
						   Snapshot snapshot);

#endif

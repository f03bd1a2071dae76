/*
 * sought.h
 *	  The id or key that a search is for.
 */
#ifndef MQ_SOUGHT_H
#define MQ_SOUGHT_H

#include "store/message.h"

typedef enum MqSearchKind
{
	MQ_BY_ID,
	MQ_BY_KEY,
	MQ_BY_ANY_KEY /* or extra key, or the id as text */
} MqSearchKind;

typedef struct MqSought
{
	MqSearchKind kind;
	const char *key; /* or the bytes of the id; not copied */
	size_t length;
	bool has_id;
	pg_uuid_t id;

	/* Among queued messages: since <= stored_at < until. */
	TimestampTz since;
	TimestampTz until;
} MqSought;

extern MqSought mq_sought(MqSearchKind kind, const void *key, size_t length);
extern bool mq_is_sought(const MqSought *sought, const MqMessage *message);

#endif

/*
 * sought.c
 *	  The id or key that a search is for.
 */
#include "postgres.h"

#include "log/read/sought.h"
#include "store/hash.h"

MqSought
mq_sought(MqSearchKind kind, const void *key, size_t length)
{
	MqSought sought = {.kind = kind,
					   .key = key,
					   .length = length,
					   .has_id = kind == MQ_BY_ID,
					   .since = DT_NOBEGIN,
					   .until = DT_NOEND};

	if (kind == MQ_BY_ID)
		memcpy(&sought.id, key, UUID_LEN);
	else if (kind == MQ_BY_ANY_KEY)
		sought.has_id = mq_key_is_uuid(key, length, &sought.id);
	return sought;
}

static bool
is_key(const MqSought *sought, const char *key, size_t length)
{
	return key && length == sought->length &&
		   memcmp(key, sought->key, length) == 0;
}

/* Whether a message has the id or key, whenever it was stored. */
bool
mq_is_sought(const MqSought *sought, const MqMessage *message)
{
	if (sought->has_id &&
		memcmp(&message->head.id, &sought->id, UUID_LEN) == 0)
		return true;
	if (sought->kind != MQ_BY_ID &&
		is_key(sought, message->key, message->head.key_length))
		return true;
	if (sought->kind == MQ_BY_ANY_KEY)
		mq_foreach_extra_key(key, message)
			if (is_key(sought, key, strlen(key)))
				return true;
	return false;
}

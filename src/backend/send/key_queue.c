/*
 * key_queue.c
 *	  The queue that a key picks.
 *
 * That is a hash of the key's bytes, which depend on the database's encoding.
 * A topic that was restored into another encoding therefore goes on hashing
 * its keys in the one that it came from.  Otherwise a key's new messages would
 * not follow its old ones, and it would lose its order and its compaction.
 */
#include "postgres.h"

#include "catalog/pg_conversion.h"
#include "catalog/pg_namespace.h"
#include "mb/pg_wchar.h"

#include "backend/send/key_queue.h"
#include "store/hash.h"

/* The encoding in which a topic's keys are hashed. */
int
mq_key_encoding(const MqTopic *topic)
{
	MqSetting setting = topic->settings[MQ_SET_KEY_ENCODING];

	return PG_VALID_ENCODING(mq_setting_amount(&setting)) ?
			   (int) mq_setting_amount(&setting) :
			   GetDatabaseEncoding();
}

static bool
is_ascii(const char *key, int length)
{
	for (int i = 0; i < length; i++)
		if (IS_HIGHBIT_SET(key[i]))
			return false;
	return true;
}

/* NULL if the text, or an earlier step's, cannot be converted. */
static char *
convert(char *text, int from, int to)
{
	Oid conversion;
	char *result;
	int length;
	int size;

	if (!text || from == to)
		return text;
	conversion = FindDefaultConversion(PG_CATALOG_NAMESPACE, from, to);
	length = strlen(text);
	size = length * MAX_CONVERSION_GROWTH + 1;
	result = palloc(size);
	if (!OidIsValid(conversion) ||
		pg_do_encoding_conversion_buf(conversion, from, to, (uint8 *) text,
									  length, (uint8 *) result, size,
									  true) != length)
		return NULL;
	return result;
}

/*
 * By way of UTF8, since most pairs of encodings have no conversion.  A key that
 * the old encoding cannot hold is new, so any hash will do for it.
 */
static uint32
hash_converted(const char *key, int length, int encoding)
{
	char *old = convert(convert(pnstrdup(key, length), GetDatabaseEncoding(),
								PG_UTF8),
						PG_UTF8, encoding);

	return old ? mq_key_hash(old, strlen(old)) : mq_key_hash(key, length);
}

/* The message has a key. */
int
mq_queue_of_key(const MqTopic *topic, const MqMessage *message, int encoding)
{
	int length = message->head.key_length;
	uint32 hash = encoding == GetDatabaseEncoding() ||
						  is_ascii(message->key, length) ?
					  mq_key_hash(message->key, length) :
					  hash_converted(message->key, length, encoding);

	return hash % topic->head.queues;
}

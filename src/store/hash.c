/*
 * hash.c
 *	  The hashes that are part of the file format, and so never change.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "mb/pg_wchar.h"

#include "store/hash.h"

/* CRC32C is linear, so mix it before its low bits pick a queue. */
uint32
mq_key_hash(const char *key, size_t length)
{
	return murmurhash32(mq_crc(key, 0, length));
}

static int
hex_digit(char c)
{
	if (c >= '0' && c <= '9')
		return c - '0';
	return c >= 'a' && c <= 'f' ? c - 'a' + 10 : -1;
}

/* Whether a key is a uuid as the server prints it, and if so which. */
bool
mq_key_is_uuid(const char *key, size_t length, pg_uuid_t *uuid)
{
	if (length != 2 * UUID_LEN + 4)
		return false;
	for (int i = 0; i < UUID_LEN; i++, key += 2)
	{
		if ((i == 4 || i == 6 || i == 8 || i == 10) && *key++ != '-')
			return false;
		if (hex_digit(key[0]) < 0 || hex_digit(key[1]) < 0)
			return false;
		uuid->data[i] = hex_digit(key[0]) << 4 | hex_digit(key[1]);
	}
	return true;
}

/* Of a key, or of an id's bytes.  An id's text gives the same as its bytes. */
uint32
mq_index_hash(uint32 topic, const char *key, size_t length)
{
	pg_uuid_t uuid;

	if (mq_key_is_uuid(key, length, &uuid))
		return mq_index_hash(topic, (const char *) uuid.data, UUID_LEN);
	return mq_key_hash(key, length) ^ murmurhash32(topic);
}

/* Java's String.hashCode.  A byte that is not UTF-8 counts as one unit. */
int32
mq_tag_hash(const char *utf8, size_t length)
{
	const unsigned char *p = (const unsigned char *) utf8;
	const unsigned char *end = p + length;
	uint32 hash = 0;

	while (p < end)
	{
		pg_wchar unit = *p;
		int width = unit < 0x80 ? 1 : pg_utf_mblen(p);

		if (width > 1 && width <= end - p && pg_utf8_islegal(p, width))
			unit = utf8_to_unicode(p);
		else
			width = 1;
		if (unit > 0xFFFF)
		{
			hash = 31 * hash + 0xD800 + ((unit - 0x10000) >> 10);
			unit = 0xDC00 + (unit & 0x3FF);
		}
		hash = 31 * hash + unit;
		p += width;
	}
	return (int32) hash;
}

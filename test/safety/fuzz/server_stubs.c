/*
 * server_stubs.c
 *	  The little of the server that the decoders need in order to link.
 */
#include "postgres.h"

#include "lib/stringinfo.h"

/* A driver uses at most two such buffers at a time, and frees none. */
void
initStringInfo(StringInfo str)
{
	static uint64 room[2][4096];
	static int turn;

	*str = (StringInfoData){.data = (char *) room[turn++ % 2],
							.maxlen = sizeof(room[0])};
}

/* Each buffer has all its room beforehand. */
void
enlargeStringInfo(StringInfo str, int needed)
{
	if (needed < 0 || needed > str->maxlen - str->len)
		abort();
}

void
appendBinaryStringInfo(StringInfo str,
#if PG_VERSION_NUM >= 160000
					   const void *data,
#else
					   const char *data,
#endif
					   int datalen)
{
	enlargeStringInfo(str, datalen);
	memcpy(str->data + str->len, data, datalen);
	str->len += datalen;
}

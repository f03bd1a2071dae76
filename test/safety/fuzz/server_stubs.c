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

/* No input may lead a decoder to raise an error. */
bool
errstart(int elevel, const char *domain)
{
	(void) elevel;
	(void) domain;
	abort();
}

bool
errstart_cold(int elevel, const char *domain)
{
	return errstart(elevel, domain);
}

/* So these are never reached. */
void
errfinish(const char *filename, int lineno, const char *funcname)
{
	(void) filename;
	(void) lineno;
	(void) funcname;
}

int
errcode(int sqlerrcode)
{
	return sqlerrcode;
}

#define TEXT_STUB(name) \
	int name(const char *fmt, ...) \
	{ \
		return *fmt; \
	}

TEXT_STUB(errmsg)
TEXT_STUB(errdetail)
TEXT_STUB(errhint)

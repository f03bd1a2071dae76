/*
 * filter.c
 *	  Choosing messages by tag, by a jsonpath over their headers, and by body.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "mb/pg_wchar.h"
#include "utils/builtins.h"
#include "utils/memutils.h"

#include "backend/read/body_search.h"
#include "backend/read/filter.h"
#include "compat.h"
#include "log/read/reader.h"
#include "store/hash.h"

/* Of a tag in the database's encoding. */
int32
mq_hash_of_tag(const char *tag, int length)
{
	const char *utf8 = tag;

	if (GetDatabaseEncoding() != PG_UTF8 &&
		GetDatabaseEncoding() != PG_SQL_ASCII)
		utf8 = pg_server_to_any(tag, length, PG_UTF8);
	return mq_tag_hash(utf8, utf8 == tag ? (size_t) length : strlen(utf8));
}

/* NULL elements match nothing.  The filter points into the array. */
void
mq_filter_set_tags(MqFilter *filter, ArrayType *tags)
{
	Datum *values;
	bool *nulls;
	int count;

	deconstruct_array(tags, TEXTOID, -1, false, TYPALIGN_INT, &values, &nulls,
					  &count);
	filter->tags = palloc(count * sizeof(MqTag));
	filter->tag_count = 0;
	for (int i = 0; i < count; i++)
	{
		MqTag *tag = &filter->tags[filter->tag_count];

		if (nulls[i])
			continue;
		tag->text = VARDATA_ANY(DatumGetPointer(values[i]));
		tag->length = VARSIZE_ANY_EXHDR(DatumGetPointer(values[i]));
		tag->hash = mq_hash_of_tag(tag->text, tag->length);
		filter->tag_count++;
	}
}

bool
mq_filter_has_hash(const MqFilter *filter, int64 tag_hash)
{
	for (int i = 0; i < filter->tag_count; i++)
		if (filter->tags[i].hash == tag_hash)
			return true;
	return false;
}

Jsonb *
mq_message_headers(const MqMessage *message)
{
	Jsonb *headers = palloc(VARHDRSZ + message->head.headers_length);

	SET_VARSIZE(headers, VARHDRSZ + message->head.headers_length);
	memcpy(VARDATA(headers), message->headers, message->head.headers_length);
	mq_confirm_message(message);
	return headers;
}

static bool
has_tag(const MqFilter *filter, const MqMessage *message)
{
	for (int i = 0; message->tag && i < filter->tag_count; i++)
		if (filter->tags[i].length == message->head.tag_length &&
			memcmp(filter->tags[i].text, message->tag,
				   message->head.tag_length) == 0)
			return true;
	return false;
}

/* One pull may try millions of messages, hence a context of its own. */
static bool
satisfies(Datum predicate, const MqMessage *message)
{
	static MemoryContext context;
	MemoryContext caller;
	Datum result;

	LOCAL_FCINFO(call, 2);

	if (!context)
		context = AllocSetContextCreate(TopMemoryContext, "mqstore filter",
										ALLOCSET_DEFAULT_SIZES);
	MemoryContextReset(context);
	caller = MemoryContextSwitchTo(context);
	InitFunctionCallInfoData(*call, NULL, 2, InvalidOid, NULL, NULL);
	call->args[0].value = message->headers ?
							  PointerGetDatum(mq_message_headers(message)) :
							  DirectFunctionCall1(jsonb_in,
												  CStringGetDatum("{}"));
	call->args[1].value = predicate;
	call->args[0].isnull = call->args[1].isnull = false;

	/* Like @@, except that a time without a zone cannot stop the group. */
	result = jsonb_path_match_tz(call);
	MemoryContextSwitchTo(caller);
	return !call->isnull && DatumGetBool(result);
}

/* NULL matches all. */
bool
mq_filter_matches(const MqFilter *filter, const MqMessage *message)
{
	if (!filter)
		return true;
	if ((filter->tags && !has_tag(filter, message)) ||
		(filter->searches != NIL &&
		 !mq_searches_may_match(filter->searches, message)))
	{
		/* Erasure waits for no reader that begins after the tombstone. */
		if (unlikely(message->is_recalled))
			mq_confirm_message(message);
		return false;
	}
	return !filter->predicate || satisfies(filter->predicate, message);
}

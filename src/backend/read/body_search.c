/*
 * body_search.c
 *	  Ruling a message out by the text that its body lacks, before any copy.
 *
 * A search never rejects a body for which its condition is true.  Unless it is
 * exact, the server's operator judges those that it lets through.  The
 * conditions must compare bytes, as they do in a deterministic collation.  LIKE
 * serves for the key too, whose index knows only whole keys.
 */
#include "postgres.h"

#include "mb/pg_wchar.h"
#include "miscadmin.h"

#include "backend/read/body_search.h"
#include "backend/read/substring.h"
#include "compat.h"

#define MAX_PIECES 8

/* Literal text, and what a pattern allows before it. */
typedef struct Piece
{
	int gap;	 /* so many characters */
	bool floats; /* and then any number */
	int length;	 /* 0 only after the last gap */
	const char *bytes;
} Piece;

struct MqBodySearch
{
	bool is_exact;
	bool is_of_key;		  /* and not of the body */
	bool is_for_json;	  /* the pieces come in any order, or escaped */
	bool has_short_forms; /* some character has an escape other than \u */
	int count;
	Piece pieces[MAX_PIECES];
};

static void
add_piece(MqBodySearch *search, Piece piece)
{
	piece.bytes = pnstrdup(piece.bytes, piece.length);
	if (search->count < MAX_PIECES)
		search->pieces[search->count++] = piece;
	else
		search->is_exact = false;
}

/*
 * In a server's encoding, an ASCII byte is never part of a longer character, so
 * the pattern can be read by bytes.  But only in UTF-8 can a longer character's
 * bytes not be found astride two others: elsewhere _ is taken for %.  So is the
 * end of a pattern.
 */
MqBodySearch *
mq_search_for_like(const text *pattern, bool is_of_key)
{
	bool knows_characters = GetDatabaseEncoding() == PG_UTF8 ||
							pg_database_encoding_max_length() == 1;
	MqBodySearch *search = palloc0(sizeof(MqBodySearch));
	const char *p = VARDATA_ANY(pattern);
	const char *end = p + VARSIZE_ANY_EXHDR(pattern);
	char *literal = palloc(end - p);
	Piece piece = {.bytes = literal};

	search->is_of_key = is_of_key;
	search->is_exact = knows_characters;
	for (; p < end; p++)
	{
		if ((*p == '%' || *p == '_') && piece.length > 0)
		{
			add_piece(search, piece);
			piece = (Piece){.bytes = literal};
		}
		if (*p == '_' && knows_characters)
			piece.gap++;
		else if (*p == '%' || *p == '_')
			piece.floats = true;
		else if (*p == '\\' && ++p == end)
			return NULL; /* the server has an error for it */
		else
			literal[piece.length++] = *p;
	}
	search->is_exact &= piece.floats && piece.length == 0;
	if (piece.length > 0 || piece.gap > 0)
		add_piece(search, piece);
	pfree(literal);
	return search;
}

static void
add_json_string(MqBodySearch *search, const char *bytes, int length)
{
	search->is_for_json = true;
	for (int i = 0; i < length; i++)
		search->has_short_forms |= (uint8) bytes[i] < ' ' ||
								   strchr("\"\\/", bytes[i]) != NULL;
	if (length > 0)
		add_piece(search, (Piece){.length = length, .bytes = bytes});
}

/*
 * For a value that ->> gives.  jsonb prints numbers, objects and arrays anew, so
 * what may be one of those can stand in the body in any number of ways.
 */
MqBodySearch *
mq_search_for_json_text(const text *value)
{
	const char *string = pnstrdup(VARDATA_ANY(value),
								  VARSIZE_ANY_EXHDR(value));
	const char *digits = string + (string[0] == '-');
	MqBodySearch *search;

	if (string[0] == '{' || string[0] == '[' ||
		digits[strspn(digits, "0123456789.")] == '\0')
		return NULL;
	search = palloc0(sizeof(MqBodySearch));
	add_json_string(search, string, strlen(string));
	return search;
}

static void
add_json_strings(MqBodySearch *search, Jsonb *part, bool of_keys)
{
	JsonbIterator *iterator = JsonbIteratorInit(&part->root);
	JsonbIteratorToken token;
	JsonbValue value;

	while ((token = JsonbIteratorNext(&iterator, &value, false)) != WJB_DONE)
		if ((of_keys ? token == WJB_KEY :
					   token == WJB_VALUE || token == WJB_ELEM) &&
			value.type == jbvString)
			add_json_string(search, value.val.string.val,
							value.val.string.len);
}

/* For the right side of @>.  Its values are likelier to be rare than its keys. */
MqBodySearch *
mq_search_for_json_part(Jsonb *part)
{
	MqBodySearch *search = palloc0(sizeof(MqBodySearch));

	add_json_strings(search, part, false);
	add_json_strings(search, part, true);
	return search->count > 0 ? search : NULL;
}

/* Whether the condition is true for every body that the search lets through. */
bool
mq_body_search_is_exact(const MqBodySearch *search)
{
	return search && search->is_exact;
}

/* Whether any in a List of them looks at the body. */
bool
mq_searches_use_body(const List *searches)
{
	ListCell *cell;

	foreach(cell, searches)
		if (!((const MqBodySearch *) lfirst(cell))->is_of_key)
			return true;
	return false;
}

/* An escape may hide a piece. */
static pg_noinline bool
may_match_json(const MqBodySearch *search, const char *body, size_t length)
{
	const char *escape = memchr(body, '\\', length);

	if (escape &&
		(search->has_short_forms ||
		 mq_find_substring(escape, body + length - escape, "\\u", 2)))
		return true;
	for (int i = 0; i < search->count; i++)
		if (!mq_find_substring(body, length, search->pieces[i].bytes,
							   search->pieces[i].length))
			return false;
	return true;
}

/* NULL if there are not so many. */
static inline const char *
skip_characters(const char *at, const char *end, int count)
{
	for (; count > 0 && at < end; count--)
		at += GetDatabaseEncoding() == PG_UTF8 ?
				  Min(pg_utf_mblen((const unsigned char *) at), end - at) :
				  1;
	return count == 0 ? at : NULL;
}

/* The end of some pieces that stand right here, one after another; or NULL. */
static const char *
match_in_place(const Piece *piece, const Piece *stop, const char *at,
			   const char *end)
{
	for (; piece < stop; at += piece++->length)
	{
		at = skip_characters(at, end, piece->gap);
		if (!at || end - at < piece->length ||
			memcmp(at, piece->bytes, piece->length) != 0)
			return NULL;
	}
	return at;
}

/*
 * What stands between two % has a fixed number of characters, so its first match
 * leaves the most for the rest.  Returns the end of that, or NULL.
 */
static const char *
find_pieces(const Piece *piece, const Piece *stop, const char *at,
			const char *end)
{
	at = skip_characters(at, end, piece->gap);
	if (!at || piece->length == 0)
		return at;
	while ((at = mq_find_substring(at, end - at, piece->bytes, piece->length)))
	{
		const char *after = match_in_place(piece + 1, stop, at + piece->length,
										   end);

		if (after)
			return after;
		CHECK_FOR_INTERRUPTS();
		at++;
	}
	return NULL;
}

static pg_noinline bool
may_match_like(const MqBodySearch *search, const char *at, const char *end)
{
	const Piece *last = search->pieces + search->count;

	for (const Piece *piece = search->pieces, *stop; at && piece < last;
		 piece = stop)
	{
		for (stop = piece + 1; stop < last && !stop->floats;)
			stop++;
		at = piece->floats ? find_pieces(piece, stop, at, end) :
							 match_in_place(piece, stop, at, end);
	}
	return at != NULL;
}

static inline bool
may_match(const MqBodySearch *search, const MqMessage *message)
{
	const char *body = message->body;
	size_t length = message->head.body_length;

	if (search->is_of_key)
		return message->key &&
			   may_match_like(search, message->key,
							  message->key + message->head.key_length);

	/* Its column "body" is NULL. */
	if (message->head.flags & MQ_BINARY_BODY)
		return false;
	if (!search->is_for_json)
		return may_match_like(search, body, body + length);

	/* Most bodies have neither the first piece nor an escape. */
	if (!mq_may_have_substring_or_byte(body, length, search->pieces[0].bytes,
									   search->pieces[0].length, '\\'))
		return false;
	return may_match_json(search, body, length);
}

/* For a List of searches, in the form of a sieve's test. */
bool
mq_searches_may_match(const void *searches, const MqMessage *message)
{
	ListCell *cell;

	foreach(cell, (const List *) searches)
		if (!may_match(lfirst(cell), message))
			return false;
	return true;
}

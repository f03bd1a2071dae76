/*
 * jsonb_text.c
 *	  Printing a jsonb body: the text of jsonb_out(), in a fraction of its time.
 *
 * The server's printer allocates for each string, number and container, and
 * appends byte by byte.  This one reads the stored form, which pg_upgrade keeps
 * fixed, and copies strings a block at a time.  In every server encoding the
 * bytes of a multibyte character are above 127, so none looks like an escape.
 *
 * Each function takes the place to write at and returns the next.  Room is
 * checked before each member or element, and again for a long string or
 * number.  The slack beyond takes short ones, punctuation, and the unused end
 * of a block.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/builtins.h"

#include "backend/send/send.h"
#include "compat.h"
#include "datum/jsonb_text.h"
#include "settings.h"

#define BLOCK 16
#define SLACK 192

/*
 * The first two bytes of a numeric in its short form; base 10,000 digits
 * follow.
 */
#define FORM_BITS 0xC000
#define SHORT_FORM 0x8000
#define IS_NEGATIVE 0x2000
#define SCALE_OF(header) ((header) >> 7 & 0x3F)
#define WEIGHT_OF(header) (((header) &0x3F) - ((header) &0x40))

/* With no more than these, a number fits into the slack. */
#define MAX_WEIGHT 9
#define MAX_SCALE 63

StaticAssertDecl(4 * (MAX_WEIGHT + 1) + MAX_SCALE + 3 * BLOCK < SLACK,
				 "a short key and a short number must fit");

/* The compiler uses vector instructions where the processor has them. */
typedef uint8 Block __attribute__((vector_size(BLOCK)));

typedef struct Printer
{
	char *start;
	char *limit;		  /* SLACK before the end of the allocation */
	uintptr_t last_block; /* of the input: none may be read from further on */
} Printer;

static char *print_container(Printer *printer, char *out,
							 const JsonbContainer *container);

/* A few bytes of jsonb can stand for 131,072 digits, so refuse early. */
static pg_noinline char *
grow(Printer *printer, const char *out, size_t more)
{
	size_t used = out - printer->start;
	size_t size = Min(2 * (used + more), (size_t) mq_max_message_bytes);

	CHECK_FOR_INTERRUPTS();
	if (used + more > size)
		mq_refuse_large_body(used + more, false);
	printer->start = repalloc(printer->start, size + SLACK);
	printer->limit = printer->start + size;
	return printer->start + used;
}

/* The text must be sure to grow by at least so many bytes. */
static inline char *
make_room(Printer *printer, char *out, size_t more)
{
	return likely(printer->limit - out >= (ptrdiff_t) more) ?
			   out :
			   grow(printer, out, more);
}

static inline char *
put(char *out, const char *bytes, size_t length)
{
	memcpy(out, bytes, length);
	return out + length;
}

static char *
put_escape(char *out, uint8 byte)
{
	static const char letters[] =
		{['\b'] = 'b', ['\t'] = 't', ['\n'] = 'n', ['\f'] = 'f',
		 ['\r'] = 'r', ['"'] = '"',	 ['\\'] = '\\'};

	*out++ = '\\';
	*out++ = letters[byte] ? letters[byte] : 'u';
	if (letters[byte])
		return out;
	out = put(out, "00", 2);
	return out + hex_encode((const char *) &byte, 1, out);
}

/*
 * Copy a whole block.  True if its first bytes, up to a count, need no escape.
 */
static inline bool
copy_plain(char *out, const char *in, uint32 count)
{
	static const uint8 masks[2 * BLOCK] = {255, 255, 255, 255, 255, 255,
										   255, 255, 255, 255, 255, 255,
										   255, 255, 255, 255};
	uint64 halves[2];
	Block bytes;
	Block found;

	memcpy(&bytes, in, BLOCK);
	memcpy(out, &bytes, BLOCK);
	memcpy(&found, &masks[BLOCK - count], BLOCK);

	/* Flipping this bit puts the quote right after the control characters. */
	found &= (Block) (((bytes ^ 2) <= ('"' ^ 2)) | (bytes == '\\'));
	memcpy(halves, &found, BLOCK);
	return (halves[0] | halves[1]) == 0;
}

/* Of any length, and anywhere in the input. */
static pg_noinline char *
print_characters(Printer *printer, char *out, const char *in, uint32 length)
{
	const char *end = in + length;

	out = make_room(printer, out, length);
	while (in < end)
	{
		uint32 count = Min(end - in, BLOCK);

		if ((uintptr_t) in <= printer->last_block &&
			copy_plain(out, in, count))
		{
			in += count;
			out += count;
			continue;
		}
		while (count-- > 0)
		{
			uint8 byte = *in++;

			if (byte >= ' ' && byte != '"' && byte != '\\')
				*out++ = byte;
			else
				out = make_room(printer, put_escape(out, byte), end - in);
		}
	}
	return out;
}

static pg_attribute_always_inline char *
print_string(Printer *printer, char *out, const char *in, uint32 length)
{
	*out++ = '"';
	if (likely(length <= BLOCK && (uintptr_t) in <= printer->last_block &&
			   copy_plain(out, in, length)))
		out += length;
	else
		out = print_characters(printer, out, in, length);
	*out++ = '"';
	return out;
}

/* The four decimals of a digit, less some of the first.  Writes four bytes. */
static inline char *
put_digit(char *out, uint32 digit, int skipped)
{
	uint32 pairs = digit / 100 | digit % 100 << 16;
	uint32 tens = pairs * 103 >> 10 & 0x000F000F;
	uint32 decimals = (tens | (pairs - tens * 10) << 8 | 0x30303030) >>
					  8 * skipped;

	for (int i = 0; i < 4; i++)
		out[i] = (char) (decimals >> 8 * i);
	return out + 4 - skipped;
}

/* Zeros at either end are not stored. */
static inline uint32
digit_at(const uint16 *digits, int count, int place)
{
	return place >= 0 && place < count ? digits[place] : 0;
}

static char *
print_short_number(char *out, uint16 header, const uint16 *digits, int count)
{
	int weight = WEIGHT_OF(header);
	int scale = SCALE_OF(header);
	uint32 first = weight < 0 ? 0 : digit_at(digits, count, 0);

	if (header & IS_NEGATIVE)
		*out++ = '-';
	out = put_digit(out, first, (first < 1000) + (first < 100) + (first < 10));
	for (int place = 1; place <= weight; place++)
		out = put_digit(out, digit_at(digits, count, place), 0);
	if (scale == 0)
		return out;
	*out++ = '.';
	for (int done = 0; done < scale; done += 4)
		(void) put_digit(out + done,
						 digit_at(digits, count, weight + 1 + done / 4), 0);
	return out + scale;
}

static pg_noinline char *
print_any_number(Printer *printer, char *out, const char *number)
{
	char *digits = DatumGetCString(
		DirectFunctionCall1(numeric_out, PointerGetDatum(number)));
	size_t length = strlen(digits);

	out = put(make_room(printer, out, length), digits, length);
	pfree(digits);
	CHECK_FOR_INTERRUPTS();
	return out;
}

static inline char *
print_number(Printer *printer, char *out, const char *number)
{
	const uint16 *words = (const uint16 *) VARDATA(number);

	if (!VARATT_IS_4B_U(number) || (words[0] & FORM_BITS) != SHORT_FORM ||
		WEIGHT_OF(words[0]) > MAX_WEIGHT)
		return print_any_number(printer, out, number);
	return print_short_number(out, words[0], &words[1],
							  (VARSIZE(number) - VARHDRSZ) / 2 - 1);
}

/* The child at an offset of a container's data, which moves on to the next. */
static pg_attribute_always_inline char *
print_child(Printer *printer, char *out, JEntry entry, const char *data,
			uint32 *offset)
{
	uint32 start = *offset;

	JBE_ADVANCE_OFFSET(*offset, entry);
	if (JBE_ISSTRING(entry))
		return print_string(printer, out, data + start, *offset - start);
	data += INTALIGN(start);
	if (JBE_ISNUMERIC(entry))
		return print_number(printer, out, data);
	if (JBE_ISCONTAINER(entry))
		return print_container(printer, out, (const JsonbContainer *) data);
	if (JBE_ISBOOL_FALSE(entry))
		return put(out, "false", 5);
	return put(out, JBE_ISNULL(entry) ? "null" : "true", 4);
}

/* The entries and the data of all keys come before those of the values. */
static inline char *
print_members(Printer *printer, char *out, const JEntry *keys, uint32 count)
{
	const char *data = (const char *) (keys + 2 * (size_t) count);
	uint32 key_offset = 0;
	uint32 value_offset = 0;

	for (uint32 i = 0; i < count; i++)
		JBE_ADVANCE_OFFSET(value_offset, keys[i]);
	for (uint32 i = 0; i < count; i++)
	{
		uint32 start = key_offset;

		JBE_ADVANCE_OFFSET(key_offset, keys[i]);
		out = make_room(printer, out, 0);
		out = print_string(printer, out, data + start, key_offset - start);
		out = print_child(printer, put(out, ": ", 2), keys[count + i], data,
						  &value_offset);
		out = put(out, ", ", 2);
	}
	return out;
}

static inline char *
print_elements(Printer *printer, char *out, const JEntry *entries,
			   uint32 count)
{
	uint32 offset = 0;

	for (uint32 i = 0; i < count; i++)
	{
		out = print_child(printer, make_room(printer, out, 0), entries[i],
						  (const char *) (entries + count), &offset);
		out = put(out, ", ", 2);
	}
	return out;
}

/* A scalar at the top is stored as an array of one. */
static char *
print_container(Printer *printer, char *out, const JsonbContainer *container)
{
	uint32 count = JsonContainerSize(container);
	bool is_object = JsonContainerIsObject(container);
	bool has_brackets = !JsonContainerIsScalar(container);

	check_stack_depth();
	CHECK_FOR_INTERRUPTS();
	if (has_brackets)
		*out++ = is_object ? '{' : '[';
	if (is_object)
		out = print_members(printer, out, container->children, count);
	else
		out = print_elements(printer, out, container->children, count);

	/* Take back the comma after the last child. */
	out = make_room(printer, count > 0 ? out - 2 : out, 0);
	if (has_brackets)
		*out++ = is_object ? '}' : ']';
	return out;
}

/*
 * The text of a detoasted value, which does not end in NUL.  One that is over
 * mqstore.max_message_size is an error, unless by only a few bytes.
 */
const char *
mq_jsonb_text(const Jsonb *value, size_t *length)
{
	size_t size = Min(VARSIZE(value), (size_t) mq_max_message_bytes);
	Printer printer = {.start = palloc(size + SLACK),
					   .last_block = (uintptr_t) value + VARSIZE(value) -
									 BLOCK};
	char *end;

	printer.limit = printer.start + size;
	end = print_container(&printer, printer.start, &value->root);
	Assert(end <= printer.limit + SLACK);
	*length = end - printer.start;
	return printer.start;
}

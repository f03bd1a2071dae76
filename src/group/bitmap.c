/*
 * bitmap.c
 *	  Which offsets beyond a bookmark are passed, and which are parked.
 *
 * Passing is a union, so it may be applied twice and in any order, and needs
 * no log record before the commit's own.
 *
 * The bits are kept in aligned windows.  One that spans several is a run, all
 * of it passed, so one old gap costs nothing for the messages behind it.
 */
#include "postgres.h"

#include "port/pg_bitutils.h"

#include "group/bitmap.h"

#define WORDS MQ_PASSED_WORDS
#define WIDTH MQ_PASSED_OFFSETS
#define ALL PG_UINT64_MAX

typedef enum Kind
{
	PASSED,
	PARKED,
	KINDS
} Kind;

typedef struct Window
{
	MqBlock block;
	MqTreeLinks links;
	int64 from;
	int64 to;
	uint64 bits[KINDS][WORDS];
} Window;

static int
compare_windows(const void *a, const void *b)
{
	return MQ_COMPARE(((const Window *) a)->to, ((const Window *) b)->to);
}

static const MqTreeOrder by_end = {offsetof(Window, links), compare_windows};

/* The window that holds an offset, or else the next, or NULL. */
static Window *
window_from(const MqBitmap *bitmap, int64 offset)
{
	Window probe;

	probe.block.self = InvalidDsaPointer;
	probe.to = offset + 1;
	return mq_tree_first_from(bitmap->windows, &by_end, &probe);
}

static bool
is_run(const Window *window)
{
	return window->to - window->from > WIDTH;
}

static bool
all_are(const Window *window, Kind kind, uint64 word)
{
	for (int i = 0; i < WORDS; i++)
		if (window->bits[kind][i] != word)
			return false;
	return true;
}

/* The bits of a word for the offsets in a range.  Not for a run. */
static uint64
mask_of(const Window *window, int word, int64 from, int64 to)
{
	int64 base = window->from + (int64) word * 64;
	int64 low = Max(from, base) - base;
	int64 high = Min(to, base + 64) - base;

	return low < high ? ALL >> (64 - (high - low)) << low : 0;
}

/* The first word that can have offsets from one on.  A run is all alike. */
static int
first_word(const Window *window, int64 from)
{
	return is_run(window) ? 0 : Min(Max(from - window->from, 0) / 64, WORDS);
}

/* A run is set or cleared as a whole. */
static void
set_bits(Window *window, Kind kind, int64 from, int64 to, bool on)
{
	for (int i = first_word(window, from); i < WORDS; i++)
	{
		uint64 mask = is_run(window) ? ALL : mask_of(window, i, from, to);

		if (mask == 0)
			break;
		window->bits[kind][i] = on ? window->bits[kind][i] | mask :
									 window->bits[kind][i] & ~mask;
	}
}

/* The first offset from one on that is, or is not, of a kind up to the last. */
static int64
find_in(const Window *window, int64 from, Kind last, bool is_set)
{
	for (int i = first_word(window, from); i < WORDS; i++)
	{
		uint64 word = 0;

		for (Kind kind = PASSED; kind <= last; kind++)
			word |= window->bits[kind][i];
		word = is_set ? word : ~word;
		if (is_run(window))
			return word != 0 ? from : window->to;
		word &= mask_of(window, i, from, window->to);
		if (word != 0)
			return window->from + (int64) i * 64 +
				   pg_rightmost_one_pos64(word);
	}
	return window->to;
}

static Window *
enter_window(MqBitmap *bitmap, Window *window, int64 from, int64 to)
{
	window->from = from;
	window->to = to;
	mq_tree_insert(&bitmap->windows, &by_end, window);
	return window;
}

/*
 * The window for the start of a range.  A new run must be set at once.  NULL
 * if the budget may refuse, and does.
 */
static Window *
window_for(MqBitmap *bitmap, int64 from, int64 to, MqNeed need)
{
	Window *window = window_from(bitmap, from);
	int64 start = from - from % WIDTH;

	if (window && window->from <= from)
		return window;
	to = Min(to - to % WIDTH, window ? window->from : to);
	if (start != from || to <= from)
		to = start + WIDTH;
	window = need == MQ_MAY_REFUSE ?
				 mq_area_try_allocate(MQ_SHARE_TOPICS, sizeof(Window)) :
				 mq_area_allocate(MQ_SHARE_TOPICS, sizeof(Window), need);
	return window ? enter_window(bitmap, window, start, to) : NULL;
}

static void
remove_window(MqBitmap *bitmap, Window *window)
{
	mq_tree_remove(&bitmap->windows, &by_end, window);
	mq_area_free(MQ_SHARE_TOPICS, window, sizeof(Window));
}

static bool
is_full(const Window *window)
{
	return window && all_are(window, PASSED, ALL);
}

/* Free a window that says nothing, and join a full one to its neighbours. */
static void
tidy(MqBitmap *bitmap, int64 bookmark, Window *window)
{
	Window *other;

	if (window->to <= bookmark ||
		(all_are(window, PASSED, 0) && all_are(window, PARKED, 0)))
	{
		remove_window(bitmap, window);
		return;
	}
	if (!is_full(window))
		return;
	other = window_from(bitmap, window->from - 1);
	if (other != window && is_full(other))
	{
		window->from = other->from;
		remove_window(bitmap, other);
	}
	other = window_from(bitmap, window->to);
	if (is_full(other) && other->from == window->to)
	{
		other->from = window->from;
		remove_window(bitmap, window);
	}
}

/* The first offset from one on that is not passed. */
int64
mq_bitmap_next_unread(const MqBitmap *bitmap, int64 offset)
{
	const Window *window;

	do
		window = window_from(bitmap, offset);
	while (window && window->from <= offset &&
		   (offset = find_in(window, offset, PASSED, false)) == window->to);
	return offset;
}

/*
 * Step over the offsets that are passed, or also parked, as far as one window
 * goes.  If the result is the offset itself, the next such offset is *end.
 */
int64
mq_bitmap_step(const MqBitmap *bitmap, int64 offset, bool with_parked,
			   int64 *end)
{
	const Window *window = window_from(bitmap, offset);
	Kind last = with_parked ? PARKED : PASSED;

	if (window && window->from <= offset &&
		(*end = find_in(window, offset, last, false)) > offset)
		return *end;
	for (; window; window = window_from(bitmap, window->to))
		if ((*end = find_in(window, Max(offset, window->from), last, true)) <
			window->to)
			return offset;
	*end = PG_INT64_MAX;
	return offset;
}

/* Move the bookmark up to an offset, and over all that is passed there. */
static void
raise_bookmark(MqBitmap *bitmap, int64 *bookmark, int64 offset)
{
	Window *window;

	*bookmark = mq_bitmap_next_unread(bitmap, Max(*bookmark, offset));
	for (int64 at = 0;
		 (window = window_from(bitmap, at)) && window->from < *bookmark;)
	{
		at = window->to;

		/* Or the last window would stay, though it says nothing. */
		if (!is_run(window))
		{
			set_bits(window, PASSED, 0, *bookmark, false);
			set_bits(window, PARKED, 0, *bookmark, false);
		}
		tidy(bitmap, *bookmark, window);
	}
}

/*
 * A range that begins at the bookmark takes no memory.  With MQ_MAY_REFUSE this
 * raises no error, and passes as much as there is memory for.
 */
void
mq_bitmap_pass(MqBitmap *bitmap, int64 *bookmark, int64 from, int64 to,
			   MqNeed need)
{
	bool is_next = from <= *bookmark;
	Window *window;

	while (!is_next && from < to &&
		   (window = window_for(bitmap, from, to, need)))
	{
		int64 end = Min(to, window->to);

		set_bits(window, PASSED, from, end, true);
		tidy(bitmap, *bookmark, window);
		from = end;
	}
	raise_bookmark(bitmap, bookmark, is_next ? to : 0);
}

/* How many offsets of a range are passed. */
int64
mq_bitmap_count(const MqBitmap *bitmap, int64 from, int64 to)
{
	const Window *window;
	int64 count = 0;

	for (; from < to && (window = window_from(bitmap, from));
		 from = window->to)
	{
		if (is_run(window) && all_are(window, PASSED, ALL))
			count += Max(Min(to, window->to) - Max(from, window->from), 0);
		for (int i = 0; !is_run(window) && i < WORDS; i++)
			count += pg_popcount64(window->bits[PASSED][i] &
								   mask_of(window, i, from, to));
	}
	return count;
}

/* For one more window.  These count against the limit on what a mark holds. */
bool
mq_bitmap_has_room(void)
{
	return mq_area_has_room(MQ_SHARE_TOPICS, mq_area_cost(sizeof(Window)));
}

/* False if there is no memory for it. */
bool
mq_bitmap_park(MqBitmap *bitmap, int64 offset)
{
	Window *window = window_for(bitmap, offset, offset + 1, MQ_MAY_REFUSE);

	if (window)
		set_bits(window, PARKED, offset, offset + 1, true);
	return window != NULL;
}

/* The offset need not be parked any more, as after a seek. */
void
mq_bitmap_unpark(MqBitmap *bitmap, int64 bookmark, int64 offset)
{
	Window *window = window_from(bitmap, offset);

	if (!window || window->from > offset)
		return;
	set_bits(window, PARKED, offset, offset + 1, false);
	tidy(bitmap, bookmark, window);
}

/* Append an MqPassedImage for each window that has passed offsets. */
void
mq_bitmap_capture(const MqBitmap *bitmap, int queue, StringInfo buffer)
{
	for (const Window *window = window_from(bitmap, 0); window;
		 window = window_from(bitmap, window->to))
	{
		MqPassedImage image = {.queue = queue,
							   .from = window->from,
							   .to = window->to};

		memcpy(image.bits, window->bits[PASSED], sizeof(image.bits));
		if (!all_are(window, PASSED, 0))
			appendBinaryStringInfo(buffer, (const char *) &image,
								   sizeof(image));
	}
}

void
mq_bitmap_restore(MqBitmap *bitmap, const MqPassedImage *image)
{
	Window *window = mq_area_allocate(MQ_SHARE_TOPICS, sizeof(Window),
									  MQ_IS_LOGGED);

	memcpy(window->bits[PASSED], image->bits, sizeof(image->bits));
	(void) enter_window(bitmap, window, image->from, image->to);
}

/* Free up to *budget windows.  Until it returns true, the rest is unusable. */
bool
mq_bitmap_free(MqBitmap *bitmap, int *budget)
{
	for (; *budget > 0 && !mq_bitmap_is_empty(bitmap); (*budget)--)
		mq_area_free(MQ_SHARE_TOPICS,
					 mq_tree_dismantle(&bitmap->windows, &by_end),
					 sizeof(Window));
	return mq_bitmap_is_empty(bitmap);
}

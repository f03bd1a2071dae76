/*
 * ahead.c
 *	  What a subscriber has done in one queue, ahead of its bookmark.
 *
 * Leased pulls share a queue, and commit in any order.  So the bookmark stays
 * at the first unread offset, and each offset beyond it is one of:
 *
 *	 passed	 consumed, pending, or not for this group; committed and logged
 *	 taken	 by an open pull, to be passed at its commit or else given back
 *	 parked	 unread, and known to wait behind its key (see parked.c)
 *	 free	 unread, and for the next pull to look at
 *
 * Passing is a union, so it may be applied twice and in any order, and needs
 * no log record before the commit's own.  A crash leaves only what is passed.
 *
 * The states are bits in aligned windows.  One that spans several is a run,
 * passed or taken as a whole, so one old gap costs nothing for all behind it.
 */
#include "postgres.h"

#include "port/pg_bitutils.h"

#include "group/ahead.h"
#include "group/offset_bits.h"

#define WORDS MQ_PASSED_WORDS
#define WIDTH MQ_PASSED_OFFSETS
#define ALL PG_UINT64_MAX

typedef enum Kind
{
	PASSED,
	TAKEN,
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
window_from(const MqAhead *ahead, int64 offset)
{
	Window probe;

	probe.block.self = InvalidDsaPointer;
	probe.to = offset + 1;
	return mq_tree_first_from(ahead->windows, &by_end, &probe);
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

/* Past all offsets of a kind up to the last, from one on. */
static int64
skip(const MqAhead *ahead, int64 offset, Kind last)
{
	const Window *window;

	do
	{
		if (last == PARKED && offset >= ahead->busy_from)
			offset = Max(offset, ahead->busy_to);
		window = window_from(ahead, offset);
	} while (window && window->from <= offset &&
			 (offset = find_in(window, offset, last, false)) == window->to);
	return offset;
}

static Window *
add_window(MqAhead *ahead, int64 from, int64 to, MqNeed need)
{
	Window *window = mq_area_allocate(MQ_SHARE_TOPICS, sizeof(Window), need);

	window->from = from;
	window->to = to;
	mq_tree_insert(&ahead->windows, &by_end, window);
	return window;
}

/* The window for the start of a range.  A new run must be set at once. */
static Window *
window_for(MqAhead *ahead, int64 from, int64 to, MqNeed need)
{
	Window *window = window_from(ahead, from);
	int64 start = from - from % WIDTH;

	if (window && window->from <= from)
		return window;
	to = Min(to - to % WIDTH, window ? window->from : to);
	return add_window(ahead, start,
					  start == from && to > from ? to : start + WIDTH, need);
}

static void
remove_window(MqAhead *ahead, Window *window)
{
	mq_tree_remove(&ahead->windows, &by_end, window);
	mq_area_free(MQ_SHARE_TOPICS, window, sizeof(Window));
}

static bool
is_full(const Window *window)
{
	return window && all_are(window, PASSED, ALL) && all_are(window, TAKEN, 0);
}

/* Free a window that says nothing, and join a full one to its neighbours. */
static void
tidy(MqAhead *ahead, int64 bookmark, Window *window)
{
	Window *other;

	if (!all_are(window, TAKEN, 0))
		return;
	if (window->to <= bookmark ||
		(all_are(window, PASSED, 0) && all_are(window, PARKED, 0)))
	{
		remove_window(ahead, window);
		return;
	}
	if (!is_full(window))
		return;
	other = window_from(ahead, window->from - 1);
	if (other != window && is_full(other))
	{
		window->from = other->from;
		remove_window(ahead, other);
	}
	other = window_from(ahead, window->to);
	if (is_full(other) && other->from == window->to)
	{
		other->from = window->from;
		remove_window(ahead, window);
	}
}

static void
raise_bookmark(MqAhead *ahead, int64 *bookmark, int64 offset)
{
	Window *window;

	*bookmark = skip(ahead, Max(*bookmark, offset), PASSED);
	for (int64 at = 0;
		 (window = window_from(ahead, at)) && window->from < *bookmark;)
	{
		at = window->to;

		/* Or the last window would stay, though it says nothing. */
		if (!is_run(window))
		{
			set_bits(window, PASSED, 0, *bookmark, false);
			set_bits(window, PARKED, 0, *bookmark, false);
		}
		tidy(ahead, *bookmark, window);
	}
}

/* Allocates nothing for a range that is taken, or begins at the bookmark. */
void
mq_ahead_pass(MqAhead *ahead, int64 *bookmark, int64 from, int64 to)
{
	bool is_next = from <= *bookmark;

	while (!is_next && from < to)
	{
		Window *window = window_for(ahead, from, to, MQ_IS_LOGGED);
		int64 end = Min(to, window->to);

		set_bits(window, PASSED, from, end, true);
		tidy(ahead, *bookmark, window);
		from = end;
	}
	raise_bookmark(ahead, bookmark, is_next ? to : 0);
}

static void
clear_everywhere(MqAhead *ahead, Kind kind)
{
	Window *window;

	for (int64 at = 0; (window = window_from(ahead, at));)
	{
		at = window->to;
		set_bits(window, kind, window->from, window->to, false);
		tidy(ahead, 0, window);
	}
	ahead->scan_from = ahead->busy_from = ahead->busy_to = 0;
}

/* The bookmark has been set, and everything from there on is unread. */
void
mq_ahead_reset(MqAhead *ahead)
{
	clear_everywhere(ahead, PASSED);
	clear_everywhere(ahead, PARKED);
}

/* How many offsets of a range are passed. */
int64
mq_ahead_count(const MqAhead *ahead, int64 from, int64 to)
{
	const Window *window;
	int64 count = 0;

	for (; from < to && (window = window_from(ahead, from)); from = window->to)
	{
		if (is_run(window) && all_are(window, PASSED, ALL))
			count += Max(Min(to, window->to) - Max(from, window->from), 0);
		for (int i = 0; !is_run(window) && i < WORDS; i++)
			count += pg_popcount64(window->bits[PASSED][i] &
								   mask_of(window, i, from, to));
	}
	return count;
}

int64
mq_ahead_next_unread(const MqAhead *ahead, int64 from)
{
	return skip(ahead, from, PASSED);
}

/* The first free offset from one on.  All up to *end are, and perhaps more. */
int64
mq_ahead_next_free(const MqAhead *ahead, int64 from, int64 *end)
{
	const Window *window;

	from = skip(ahead, Max(from, ahead->scan_from), PARKED);
	window = window_from(ahead, from);
	if (!window)
		*end = PG_INT64_MAX;
	else if (window->from > from)
		*end = window->from;
	else
		*end = find_in(window, from, PARKED, true);
	return from;
}

/* Of an offset that is not before the bookmark. */
bool
mq_ahead_is_free(const MqAhead *ahead, int64 offset)
{
	const Window *window = window_from(ahead, offset);
	uint64 used = 0;

	if (!window || window->from > offset)
		return true;
	for (Kind kind = PASSED; kind < KINDS; kind++)
		used |= window->bits[kind][first_word(window, offset)];
	return (used & mq_offset_bit(offset)) == 0;
}

/* Take the first part of a free range, and return its end; or fail as a whole. */
int64
mq_ahead_take(MqAhead *ahead, int64 from, int64 to)
{
	Window *window = window_for(ahead, from, to, MQ_MAY_REFUSE);

	to = Min(to, window->to);
	Assert(find_in(window, from, PARKED, true) >= to);
	set_bits(window, TAKEN, from, to, true);
	return to;
}

/* Some of a range is free again.  What is known of the offsets after it stays. */
static void
note_free(MqAhead *ahead, int64 from, int64 to)
{
	if (to < ahead->scan_from && ahead->busy_to <= ahead->scan_from)
	{
		ahead->busy_from = to;
		ahead->busy_to = ahead->scan_from;
	}
	else if (from < ahead->busy_to)
		ahead->busy_from = Max(ahead->busy_from, to);
	ahead->scan_from = Min(ahead->scan_from, from);
}

/* After a commit has passed the range, or after a rollback.  Cannot fail. */
void
mq_ahead_give_back(MqAhead *ahead, int64 bookmark, int64 from, int64 to)
{
	if (skip(ahead, Max(from, bookmark), PASSED) < to)
		note_free(ahead, from, to);
	while (from < to)
	{
		Window *window = window_from(ahead, from);
		int64 end = Min(to, window->to);

		Assert(window->from <= from);
		set_bits(window, TAKEN, from, end, false);
		tidy(ahead, bookmark, window);
		from = end;
	}
}

void
mq_ahead_park(MqAhead *ahead, int64 offset)
{
	set_bits(window_for(ahead, offset, offset + 1, MQ_MAY_REFUSE), PARKED,
			 offset, offset + 1, true);
}

/* It need not be parked any more, as after a seek. */
void
mq_ahead_unpark(MqAhead *ahead, int64 bookmark, int64 offset)
{
	Window *window = window_from(ahead, offset);

	if (!window || window->from > offset)
		return;
	set_bits(window, PARKED, offset, offset + 1, false);
	tidy(ahead, bookmark, window);
	note_free(ahead, offset, offset + 1);
}

void
mq_ahead_unpark_all(MqAhead *ahead)
{
	clear_everywhere(ahead, PARKED);
}

/* Append an MqPassedImage for each window that has passed offsets. */
void
mq_ahead_capture(const MqAhead *ahead, int queue, StringInfo buffer)
{
	for (const Window *window = window_from(ahead, 0); window;
		 window = window_from(ahead, window->to))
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
mq_ahead_restore(MqAhead *ahead, const MqPassedImage *image)
{
	memcpy(add_window(ahead, image->from, image->to, MQ_IS_LOGGED)
			   ->bits[PASSED],
		   image->bits, sizeof(image->bits));
}

/* Free up to *budget windows.  Until it returns true, the rest is unusable. */
bool
mq_ahead_free(MqAhead *ahead, int *budget)
{
	for (; *budget > 0 && !mq_ahead_is_empty(ahead); (*budget)--)
		mq_area_free(MQ_SHARE_TOPICS,
					 mq_tree_dismantle(&ahead->windows, &by_end),
					 sizeof(Window));
	return mq_ahead_is_empty(ahead);
}

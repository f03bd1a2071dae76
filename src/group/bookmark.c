/*
 * bookmark.c
 *	  Where a subscriber stands in one queue, and what open pulls have of it.
 *
 * Pulls may share a queue, and commit in any order.  So the bookmark stays at
 * the first unread offset, and each offset beyond it is one of:
 *
 *	 passed	 consumed, pending, or not for this group; committed and logged
 *	 taken	 in a range that an open transaction owns
 *	 parked	 unread, and known to wait for its key (see parked.c)
 *	 free	 unread, and for the next pull to look at
 *
 * A commit passes its ranges, and a rollback gives them back.  A crash leaves
 * only what is passed.
 */
#include "postgres.h"

#include "group/bookmark.h"

/*
 * The ranges of one view never overlap, and one grows only into free offsets.
 * So their order holds while an owner moves an end without the lock.
 */
static int
compare_ranges(const void *a, const void *b)
{
	const MqRange *left = a;
	const MqRange *right = b;
	int64 left_end = mq_range_end(left);
	int64 right_end = mq_range_end(right);

	if (left == right)
		return 0;
	if (left->seek != right->seek)
		return MQ_COMPARE(left->seek, right->seek);
	return MQ_COMPARE(left_end, right_end);
}

static const MqTreeOrder by_end = {offsetof(MqRange, links), compare_ranges};

/* A view's range that holds an offset, or else its next, or NULL. */
static MqRange *
range_from(const MqBookmark *bookmark, int32 seek, int64 offset)
{
	MqRange probe = {.seek = seek};
	MqRange *range;

	pg_atomic_init_u64(&probe.to, offset + 1);
	range = mq_tree_first_from(bookmark->ranges, &by_end, &probe);
	return range && range->seek == seek ? range : NULL;
}

/* Of all views and owners.  For NULL, the first. */
MqRange *
mq_bookmark_range_after(const MqBookmark *bookmark, const MqRange *range)
{
	return mq_tree_next(bookmark->ranges, &by_end,
						range ? range : &(MqRange){0});
}

static void
remove_range(MqBookmark *bookmark, MqRange *range)
{
	mq_tree_remove(&bookmark->ranges, &by_end, range);
	mq_area_free(MQ_SHARE_TOPICS, range, sizeof(MqRange));
}

static bool
is_passed(const MqBookmark *bookmark, const MqRange *range)
{
	return mq_bitmap_next_unread(&bookmark->bitmap,
								 Max(range->from, bookmark->durable.offset)) >=
		   mq_range_end(range);
}

/* Those that overlap some offsets: see mq_bookmark_release(). */
static void
remove_committed_ranges(MqBookmark *bookmark, int64 from, int64 to,
						bool only_passed)
{
	MqRange *range;

	while (from < to && (range = range_from(bookmark, 0, from)) &&
		   range->from < to)
	{
		from = mq_range_end(range);
		if (range->owner == MQ_COMMITTED_OWNER &&
			(!only_passed || is_passed(bookmark, range)))
			remove_range(bookmark, range);
	}
}

static int64
busy_from(const MqBookmark *bookmark)
{
	return bookmark->busy_to - bookmark->busy_length;
}

/* To know less than all of it only costs time. */
static void
set_busy(MqBookmark *bookmark, int64 from, int64 to)
{
	bookmark->busy_to = to;
	bookmark->busy_length = Min(Max(to - from, 0), PG_UINT32_MAX);
}

/* For a seek or a drop: everything from the new offset on is unread. */
void
mq_bookmark_set(MqBookmark *bookmark, MqBookmarkImage durable)
{
	int budget = PG_INT32_MAX;

	bookmark->durable = durable;
	(void) mq_bitmap_free(&bookmark->bitmap, &budget);
	remove_committed_ranges(bookmark, 0, PG_INT64_MAX, false);
	bookmark->scan_from = 0;
	set_busy(bookmark, 0, 0);
}

/* With MQ_MAY_REFUSE it cannot fail, but may pass only a part. */
void
mq_bookmark_pass(MqBookmark *bookmark, int64 from, int64 to, MqNeed need)
{
	mq_bitmap_pass(&bookmark->bitmap, &bookmark->durable.offset, from, to,
				   need);
	remove_committed_ranges(bookmark, from, to, true);
}

/* The first of a view's ranges from an offset on that it counts as read. */
static const MqRange *
read_range_from(const MqBookmark *bookmark, const MqView *view, int64 offset)
{
	const MqRange *range = range_from(bookmark, view->seek, offset);

	while (range && view->owner != 0 && range->owner != view->owner &&
		   range->owner != MQ_COMMITTED_OWNER)
		range = range_from(bookmark, view->seek, mq_range_end(range));
	return range;
}

/*
 * The first offset from one on that is unread, or also free.  All up to *end
 * are so too, and perhaps more.
 */
static int64
next_offset(const MqBookmark *bookmark, const MqView *view, int64 from,
			bool must_be_free, int64 *end)
{
	bool is_shared = view->seek == 0;
	int64 offset = Max(from,
					   is_shared ? bookmark->durable.offset : view->offset);

	if (is_shared && must_be_free)
		offset = Max(offset, bookmark->scan_from);
	do
	{
		const MqRange *range;

		from = offset;
		*end = PG_INT64_MAX;
		if (is_shared && must_be_free && offset >= busy_from(bookmark))
			offset = Max(offset, bookmark->busy_to);
		if (is_shared)
			offset = mq_bitmap_step(&bookmark->bitmap, offset, must_be_free,
									end);
		range = must_be_free ? range_from(bookmark, view->seek, offset) :
							   read_range_from(bookmark, view, offset);
		if (range && range->from <= offset)
			offset = mq_range_end(range);
		else if (range)
			*end = Min(*end, range->from);
	} while (offset != from);
	return offset;
}

int64
mq_bookmark_next_unread(const MqBookmark *bookmark, const MqView *view,
						int64 from, int64 *end)
{
	return next_offset(bookmark, view, from, false, end);
}

int64
mq_bookmark_next_free(const MqBookmark *bookmark, const MqView *view,
					  int64 from, int64 *end)
{
	return next_offset(bookmark, view, from, true, end);
}

/* The same from the start, and remembered for the next search. */
int64
mq_bookmark_first_free(MqBookmark *bookmark, const MqView *view, int64 *end)
{
	int64 offset = next_offset(bookmark, view, 0, true, end);

	if (view->seek == 0)
		bookmark->scan_from = offset;
	return offset;
}

/* How many offsets of a range are unread. */
int64
mq_bookmark_count_unread(const MqBookmark *bookmark, const MqView *view,
						 int64 from, int64 to)
{
	const MqBitmap *passed = view->seek == 0 ? &bookmark->bitmap :
											   &(MqBitmap){0};
	const MqRange *range;
	int64 count;

	from = Max(from,
			   view->seek == 0 ? bookmark->durable.offset : view->offset);
	if (from >= to)
		return 0;
	count = to - from - mq_bitmap_count(passed, from, to);
	while (from < to && (range = read_range_from(bookmark, view, from)) &&
		   range->from < to)
	{
		int64 start = Max(range->from, from);

		from = Min(mq_range_end(range), to);
		count -= from - start - mq_bitmap_count(passed, start, from);
	}
	return count;
}

/*
 * Pass all before an end, which has expired.  Returns how many offsets from
 * "from" on that counts as missed: those that no pull had, up to a limit.
 */
int64
mq_bookmark_expire(MqBookmark *bookmark, int64 from, int64 to, int64 at_most)
{
	int64 missed = mq_bookmark_count_unread(bookmark, &(MqView){0}, from, to);

	missed = Min(missed, at_most);
	bookmark->durable.missed += missed;
	mq_bookmark_pass(bookmark, 0, to, MQ_IS_LOGGED);
	return missed;
}

/*
 * Take some free offsets, and return the range that now ends with them.
 *
 * A queue's first range is never refused, so that a plain pull works however
 * full the budget is.  It is smaller than the bookmark, which was paid for.
 */
MqRange *
mq_bookmark_take(MqBookmark *bookmark, const MqView *view, int64 from,
				 int64 to)
{
	MqRange *range = range_from(bookmark, view->seek, from - 1);

	Assert(from < to);
	Assert(!range || mq_range_end(range) == from || range->from >= to);
	if (range && range->owner == view->owner && mq_range_end(range) == from)
	{
		mq_range_extend(range, to);
		return range;
	}
	range = mq_area_allocate(MQ_SHARE_TOPICS, sizeof(MqRange),
							 DsaPointerIsValid(bookmark->ranges) ?
								 MQ_MAY_REFUSE :
								 MQ_IS_LOGGED);
	range->owner = view->owner;
	range->seek = view->seek;
	range->from = from;
	pg_atomic_init_u64(&range->to, to);
	pg_atomic_init_u32(&range->is_growing, 0);
	mq_tree_insert(&bookmark->ranges, &by_end, range);
	return range;
}

/* Some offsets are free again.  What is known of those after them stays. */
static void
note_free(MqBookmark *bookmark, int64 from, int64 to)
{
	if (to < bookmark->scan_from && bookmark->busy_to <= bookmark->scan_from)
		set_busy(bookmark, to, bookmark->scan_from);
	else if (from < bookmark->busy_to)
		set_busy(bookmark, Max(busy_from(bookmark), to), bookmark->busy_to);
	bookmark->scan_from = Min(bookmark->scan_from, from);
}

/* Give up the end of a range from an offset on, or all of it.  Cannot fail. */
void
mq_bookmark_give_back(MqBookmark *bookmark, MqRange *range, int64 from)
{
	if (range->seek == 0)
		note_free(bookmark, from, mq_range_end(range));
	if (from == range->from)
		remove_range(bookmark, range);
	else
		pg_atomic_write_u64(&range->to, from);
}

/*
 * Let go of a range after its commit, which cannot fail.  If there was no
 * memory to pass it, it stays in the way of other pulls until the verdict
 * passes it again.
 */
void
mq_bookmark_release(MqBookmark *bookmark, MqRange *range)
{
	if (is_passed(bookmark, range))
	{
		remove_range(bookmark, range);
		return;
	}
	mq_tree_remove(&bookmark->ranges, &by_end, range);
	range->owner = MQ_COMMITTED_OWNER;
	range->seek = 0;
	mq_tree_insert(&bookmark->ranges, &by_end, range);
}

void
mq_bookmark_unpark(MqBookmark *bookmark, int64 offset)
{
	mq_bitmap_unpark(&bookmark->bitmap, bookmark->durable.offset, offset);
	note_free(bookmark, offset, offset + 1);
}

/* Free up to *budget blocks.  Until it returns true, the rest is unusable. */
bool
mq_bookmark_free(MqBookmark *bookmark, int *budget)
{
	remove_committed_ranges(bookmark, 0, PG_INT64_MAX, false);
	Assert(!DsaPointerIsValid(bookmark->ranges));
	return mq_bitmap_free(&bookmark->bitmap, budget);
}

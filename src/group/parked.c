/*
 * parked.c
 *	  The unread messages of a group that wait behind their keys.
 *
 * This only spares a pull reading them again.  It is not logged: after a
 * restart they are read, and parked, once more.  A key's offsets are bits in
 * strips of 64, so a long backlog behind one key takes a few bytes a message.
 */
#include "postgres.h"

#include "port/pg_bitutils.h"

#include "group/bitmap.h"
#include "group/offset_bits.h"
#include "group/parked.h"

/* Parking stops, and with it the queue, well before leases are refused. */
#define BUDGET_PARTS_KEPT 4

typedef struct Strip
{
	MqBlock block;
	MqTreeLinks by_key;
	MqTreeLinks ready;
	MqOrderKey key;
	int64 base;
	uint64 bits;   /* never 0 */
	bool is_ready; /* only a key's first strip can be */
} Strip;

static int64
first_offset(const Strip *strip)
{
	return strip->base + pg_rightmost_one_pos64(strip->bits);
}

static int
compare_keys(const void *a, const void *b)
{
	const Strip *left = a;
	const Strip *right = b;

	if (left->key.hash != right->key.hash)
		return MQ_COMPARE(left->key.hash, right->key.hash);
	if (left->key.queue != right->key.queue)
		return left->key.queue - right->key.queue;
	return MQ_COMPARE(left->base, right->base);
}

static int
compare_offsets(const void *a, const void *b)
{
	const Strip *left = a;
	const Strip *right = b;

	if (left->key.queue != right->key.queue)
		return left->key.queue - right->key.queue;
	return MQ_COMPARE(first_offset(left), first_offset(right));
}

static const MqTreeOrder by_key = {offsetof(Strip, by_key), compare_keys};
static const MqTreeOrder by_offset = {offsetof(Strip, ready), compare_offsets};

/* The key's first strip from a base on, or NULL. */
static Strip *
strip_from(const MqParked *parked, MqOrderKey key, int64 base)
{
	Strip probe = {.key = key, .base = base};
	Strip *strip = mq_tree_first_from(parked->by_key, &by_key, &probe);

	return strip && strip->key.hash == key.hash &&
				   strip->key.queue == key.queue ?
			   strip :
			   NULL;
}

static void
set_ready(MqParked *parked, Strip *strip, bool is_ready)
{
	if (!strip || strip->is_ready == is_ready)
		return;
	if (is_ready)
		mq_tree_insert(&parked->ready, &by_offset, strip);
	else
		mq_tree_remove(&parked->ready, &by_offset, strip);
	strip->is_ready = is_ready;
}

void
mq_parked_set_ready(MqParked *parked, MqOrderKey key, bool is_ready)
{
	set_ready(parked, strip_from(parked, key, 0), is_ready);
}

/* Make a key ready, in every queue that it was sent to. */
void
mq_parked_wake(MqParked *parked, uint64 hash)
{
	Strip probe = {.key.hash = hash};
	Strip *strip;

	while ((strip = mq_tree_first_from(parked->by_key, &by_key, &probe)) &&
		   strip->key.hash == hash)
	{
		set_ready(parked, strip, true);
		probe.key.queue = strip->key.queue + 1;
	}
}

/* Some key that has parked messages, and its first offset.  There is one. */
int64
mq_parked_any(const MqParked *parked, MqOrderKey *key)
{
	*key = ((const Strip *) mq_area_address(parked->by_key))->key;
	return mq_parked_first(parked, *key);
}

bool
mq_parked_has_room(void)
{
	return mq_area_has_room(MQ_SHARE_PENDING,
							mq_area_budget() / BUDGET_PARTS_KEPT) &&
		   mq_bitmap_has_room();
}

/* The key stays as ready as it was. */
void
mq_parked_add(MqParked *parked, MqOrderKey key, int64 offset)
{
	int64 base = mq_word_start(offset);
	Strip *first = strip_from(parked, key, 0);
	Strip *strip = strip_from(parked, key, base);
	bool was_ready = first && first->is_ready;

	if (!strip || strip->base != base)
	{
		strip = mq_area_allocate(MQ_SHARE_PENDING, sizeof(Strip),
								 MQ_MAY_REFUSE);
		strip->key = key;
		strip->base = base;
		mq_tree_insert(&parked->by_key, &by_key, strip);
	}
	set_ready(parked, first, false);
	strip->bits |= mq_offset_bit(offset);
	if (was_ready)
		mq_parked_set_ready(parked, key, true);
}

/* PG_INT64_MAX if it has none. */
int64
mq_parked_first(const MqParked *parked, MqOrderKey key)
{
	const Strip *strip = strip_from(parked, key, 0);

	return strip ? first_offset(strip) : PG_INT64_MAX;
}

/* Of a ready key, which stays so. */
void
mq_parked_remove_first(MqParked *parked, MqOrderKey key)
{
	Strip *strip = strip_from(parked, key, 0);

	Assert(strip->is_ready);
	set_ready(parked, strip, false);
	strip->bits &= strip->bits - 1;
	if (strip->bits == 0)
	{
		mq_tree_remove(&parked->by_key, &by_key, strip);
		mq_area_free(MQ_SHARE_PENDING, strip, sizeof(Strip));
	}
	mq_parked_set_ready(parked, key, true);
}

/* The lowest offset of a ready key in key->queue, and its hash; or PG_INT64_MAX. */
int64
mq_parked_first_ready(const MqParked *parked, MqOrderKey *key)
{
	Strip probe = {.key = *key, .bits = 1};
	const Strip *strip = mq_tree_first_from(parked->ready, &by_offset, &probe);

	if (!strip || strip->key.queue != key->queue)
		return PG_INT64_MAX;
	*key = strip->key;
	return first_offset(strip);
}

/*
 * Forget some parked offsets of one queue, and return them as the bits of a
 * word that begins at *base.  The set is not empty.
 */
uint64
mq_parked_remove_any(MqParked *parked, int *queue, int64 *base)
{
	Strip *strip = mq_area_address(parked->by_key);
	uint64 bits = strip->bits;

	*queue = strip->key.queue;
	*base = strip->base;
	set_ready(parked, strip, false);
	mq_tree_remove(&parked->by_key, &by_key, strip);
	mq_parked_set_ready(parked, strip->key, true);
	mq_area_free(MQ_SHARE_PENDING, strip, sizeof(Strip));
	return bits;
}

/* Free up to *budget strips; true once all are gone.  The rest stay usable. */
bool
mq_parked_free(MqParked *parked, int *budget)
{
	int queue;
	int64 base;

	for (; *budget > 0 && !mq_parked_is_empty(parked); (*budget)--)
		(void) mq_parked_remove_any(parked, &queue, &base);
	return mq_parked_is_empty(parked);
}

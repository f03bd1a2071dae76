/*
 * key_use.c
 *	  How much of its limits each of a group's keys is using.
 *
 * A key is here only while it has a message out or its rate is holding it back,
 * so the memory follows the keys that are being limited now.  None of it is
 * logged: the counts are made again from the pending messages, and a restart
 * grants each key one more burst.
 */
#include "postgres.h"

#include "group/key_use.h"

static int
compare_hashes(const void *a, const void *b)
{
	return MQ_COMPARE(((const MqKeyUse *) a)->hash,
					  ((const MqKeyUse *) b)->hash);
}

static int
compare_timers(const void *a, const void *b)
{
	return MQ_COMPARE(((const MqKeyUse *) a)->timer_at,
					  ((const MqKeyUse *) b)->timer_at);
}

static const MqTreeOrder by_hash = {offsetof(MqKeyUse, by_hash),
									compare_hashes};
static const MqTreeOrder by_timer = {offsetof(MqKeyUse, by_timer),
									 compare_timers};

/* NULL if it uses nothing. */
MqKeyUse *
mq_key_use(const MqKeyUses *uses, uint64 hash)
{
	MqKeyUse *use = mq_tree_first_from(uses->by_hash, &by_hash,
									   &(MqKeyUse){.hash = hash});

	return use && use->hash == hash ? use : NULL;
}

/* Find or add one, or raise an error.  The caller gives a new one something to do. */
MqKeyUse *
mq_key_use_enter(MqKeyUses *uses, uint64 hash)
{
	MqKeyUse *use = mq_key_use(uses, hash);

	if (use)
		return use;
	use = mq_area_allocate_for(&uses->charge, MQ_SHARE_PENDING,
							   sizeof(MqKeyUse), MQ_MAY_REFUSE);
	use->hash = hash;
	mq_tree_insert(&uses->by_hash, &by_hash, use);
	return use;
}

/* 0 for none. */
void
mq_key_use_set_timer(MqKeyUses *uses, MqKeyUse *use, int64 time)
{
	if (use->timer_at != 0)
		mq_tree_remove(&uses->by_timer, &by_timer, use);
	use->timer_at = time;
	if (time != 0)
		mq_tree_insert(&uses->by_timer, &by_timer, use);
}

MqKeyUse *
mq_key_use_next_timer(const MqKeyUses *uses)
{
	return mq_tree_first_from(uses->by_timer, &by_timer, &(MqKeyUse){0});
}

void
mq_key_use_free_if_idle(MqKeyUses *uses, MqKeyUse *use)
{
	if (use->out > 0 || use->timer_at != 0)
		return;
	mq_tree_remove(&uses->by_hash, &by_hash, use);
	mq_area_free_for(&uses->charge, MQ_SHARE_PENDING, use, sizeof(MqKeyUse));
}

/* Free up to *budget keys.  Until it returns true, the rest is unusable. */
bool
mq_key_uses_free(MqKeyUses *uses, int *budget)
{
	uses->by_timer = InvalidDsaPointer;
	for (; *budget > 0 && DsaPointerIsValid(uses->by_hash); (*budget)--)
		mq_area_free_for(&uses->charge, MQ_SHARE_PENDING,
						 mq_tree_dismantle(&uses->by_hash, &by_hash),
						 sizeof(MqKeyUse));
	return !DsaPointerIsValid(uses->by_hash);
}

/*
 * id_index.c
 *	  A group's pending messages by their ids.
 */
#include "postgres.h"

#include "port/pg_bswap.h"

#include "group/id_index.h"
#include "shmem/id_hash.h"

/*
 * Ids come in no order, so in a large set each step down their tree would miss the
 * cache.  Such a set has a tree for each of many buckets.  There are few sizes, so
 * that a change seldom moves all entries, and then no more than 16,383.
 */
static const int bucket_counts[] = {1, 4095, 32767};

#define LEVELS ((int) lengthof(bucket_counts))

/* It goes to the next size at half of its buckets, and back at a sixteenth. */
#define GROW_PARTS 2
#define SHRINK_PARTS 16

typedef struct Buckets
{
	MqBlock block;
	MqTree trees[FLEXIBLE_ARRAY_MEMBER];
} Buckets;

static inline uint64
id_half(const pg_uuid_t *id, int half)
{
	uint64 bytes;

	memcpy(&bytes, id->data + half * sizeof(bytes), sizeof(bytes));
	return pg_ntoh64(bytes);
}

static int
compare_ids(const void *a, const void *b)
{
	const MqDelivery *left = &((const MqPending *) a)->delivery;
	const MqDelivery *right = &((const MqPending *) b)->delivery;

	for (int half = 0; half < 2; half++)
		if (id_half(&left->id, half) != id_half(&right->id, half))
			return id_half(&left->id, half) < id_half(&right->id, half) ? -1 :
																		  1;
	return mq_address_compare(&left->address, &right->address);
}

static const MqTreeOrder by_id = {offsetof(MqPending, by_id), compare_ids};

static size_t
size_at(int level)
{
	return offsetof(Buckets, trees) + bucket_counts[level] * sizeof(MqTree);
}

static MqTree *
trees_of(const MqPendingSet *set)
{
	return set->id_level == 0 ?
			   &unconstify(MqPendingSet *, set)->by_id :
			   ((Buckets *) mq_area_address(set->by_id))->trees;
}

static MqTree *
tree_for_id(const MqPendingSet *set, const pg_uuid_t *id)
{
	return trees_of(set) + (set->id_level == 0 ?
								0 :
								mq_id_hash(id) % bucket_counts[set->id_level]);
}

static void
enter_id(MqPendingSet *set, MqPending *entry)
{
	mq_tree_insert(tree_for_id(set, &entry->delivery.id), &by_id, entry);
}

/* Move all entries to the buckets of another size, if there is the memory. */
static void
resize(MqPendingSet *set, int level)
{
	MqPendingSet old = *set;
	Buckets *buckets = NULL;
	MqPending *entry;

	if (level > 0 &&
		!(buckets = mq_area_try_allocate_for(&set->charge, MQ_SHARE_PENDING,
											 size_at(level))))
		return;
	set->by_id = buckets ? buckets->block.self : InvalidDsaPointer;
	set->id_level = level;
	for (int i = 0; i < bucket_counts[old.id_level]; i++)
		while ((entry = mq_tree_dismantle(&trees_of(&old)[i], &by_id)))
			enter_id(set, entry);
	if (old.id_level > 0)
		mq_area_free_for(&set->charge, MQ_SHARE_PENDING,
						 mq_area_address(old.by_id), size_at(old.id_level));
}

/* Before the set counts it.  Cannot fail. */
void
mq_id_index_add(MqPendingSet *set, MqPending *entry)
{
	int next = set->id_level + 1;

	if (next < LEVELS && set->total == bucket_counts[next] / GROW_PARTS)
		resize(set, next);
	enter_id(set, entry);
}

/* While the set still counts it.  Cannot fail. */
void
mq_id_index_remove(MqPendingSet *set, MqPending *entry)
{
	mq_tree_remove(tree_for_id(set, &entry->delivery.id), &by_id, entry);

	/* The last step takes no memory, so it is made even if others were refused. */
	for (int level = 1; level < LEVELS; level++)
		if (level <= set->id_level &&
			set->total == bucket_counts[level] / SHRINK_PARTS)
			resize(set, level - 1);
}

static bool
free_tree(MqPendingSet *set, MqTree *tree, int *budget)
{
	for (; *budget > 0 && DsaPointerIsValid(*tree); (*budget)--)
		mq_area_free_for(&set->charge, MQ_SHARE_PENDING,
						 mq_tree_dismantle(tree, &by_id), sizeof(MqPending));
	return !DsaPointerIsValid(*tree);
}

/* Free up to *budget of the entries themselves; true once all are gone. */
bool
mq_id_index_free(MqPendingSet *set, int *budget)
{
	for (int i = 0; i < bucket_counts[set->id_level]; i++)
		if (!free_tree(set, &trees_of(set)[i], budget))
			return false;
	resize(set, 0);
	return true;
}

static MqPending *
if_has_id(MqPending *entry, const pg_uuid_t *id)
{
	return entry && memcmp(&entry->delivery.id, id, UUID_LEN) == 0 ? entry :
																	 NULL;
}

/* INSERT lets ids repeat.  With an address, start no earlier than there. */
MqPending *
mq_set_first_with_id(const MqPendingSet *set, const pg_uuid_t *id,
					 const MqAddress *address)
{
	MqPending probe = {.delivery.id = *id};

	if (address)
		probe.delivery.address = *address;
	return if_has_id(mq_tree_first_from(*tree_for_id(set, id), &by_id, &probe),
					 id);
}

MqPending *
mq_set_next_with_id(const MqPendingSet *set, const MqPending *entry)
{
	return if_has_id(mq_tree_next(*tree_for_id(set, &entry->delivery.id),
								  &by_id, entry),
					 &entry->delivery.id);
}

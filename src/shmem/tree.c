/*
 * tree.c
 *	  Ordered sets of blocks in the shared area.
 *
 * These are treaps, with a hash of each item's address as its priority.  The
 * links are in the items, so no change allocates or can fail, which matters
 * after a commit.  The server's rbtree holds pointers of one process, and
 * dshash has no order and allocates as it grows.
 */
#include "postgres.h"

#include "shmem/tree.h"

static inline dsa_pointer
self_of(const void *item)
{
	return ((const MqBlock *) item)->self;
}

static inline MqTreeLinks *
links_of(const MqTreeOrder *order, void *item)
{
	return (MqTreeLinks *) ((char *) item + order->links_offset);
}

static inline uint64
priority(dsa_pointer pointer)
{
	uint64 mixed = pointer * UINT64CONST(0x9E3779B97F4A7C15);

	return (mixed ^ mixed >> 32) * UINT64CONST(0xD6E8FEB86659FD93);
}

static inline bool
is_before(const MqTreeOrder *order, const void *a, const void *b)
{
	int result = order->compare(a, b);

	return result != 0 ? result < 0 : self_of(a) < self_of(b);
}

/* The link to follow from a node towards an item. */
static inline dsa_pointer *
towards(const MqTreeOrder *order, dsa_pointer pointer, const void *item)
{
	void *node = mq_area_address(pointer);
	MqTreeLinks *links = links_of(order, node);

	return is_before(order, item, node) ? &links->left : &links->right;
}

void
mq_tree_insert(MqTree *tree, const MqTreeOrder *order, void *item)
{
	uint64 rank = priority(self_of(item));
	dsa_pointer *before = &links_of(order, item)->left;
	dsa_pointer *after = &links_of(order, item)->right;
	dsa_pointer rest;

	while (DsaPointerIsValid(*tree) && priority(*tree) > rank)
		tree = towards(order, *tree, item);

	/* The item takes this place, and what was here is split around it. */
	rest = *tree;
	*tree = self_of(item);
	while (DsaPointerIsValid(rest))
	{
		void *node = mq_area_address(rest);

		if (is_before(order, node, item))
		{
			*before = rest;
			before = &links_of(order, node)->right;
			rest = *before;
		}
		else
		{
			*after = rest;
			after = &links_of(order, node)->left;
			rest = *after;
		}
	}
	*before = *after = InvalidDsaPointer;
}

/* The item must compare as it did when it was inserted. */
void
mq_tree_remove(MqTree *tree, const MqTreeOrder *order, void *item)
{
	dsa_pointer before = links_of(order, item)->left;
	dsa_pointer after = links_of(order, item)->right;

	while (*tree != self_of(item))
	{
		Assert(DsaPointerIsValid(*tree));
		tree = towards(order, *tree, item);
	}
	while (DsaPointerIsValid(before) && DsaPointerIsValid(after))
	{
		if (priority(before) > priority(after))
		{
			*tree = before;
			tree = &links_of(order, mq_area_address(before))->right;
			before = *tree;
		}
		else
		{
			*tree = after;
			tree = &links_of(order, mq_area_address(after))->left;
			after = *tree;
		}
	}
	*tree = DsaPointerIsValid(before) ? before : after;
}

/*
 * Remove and return the first item, or NULL, in constant time on average.  The
 * tree loses its balance, so use this only to empty it.
 */
void *
mq_tree_dismantle(MqTree *tree, const MqTreeOrder *order)
{
	while (DsaPointerIsValid(*tree))
	{
		void *root = mq_area_address(*tree);
		MqTreeLinks *links = links_of(order, root);
		MqTreeLinks *below;

		if (!DsaPointerIsValid(links->left))
		{
			*tree = links->right;
			return root;
		}
		*tree = links->left;
		below = links_of(order, mq_area_address(*tree));
		links->left = below->right;
		below->right = self_of(root);
	}
	return NULL;
}

/* The first item after one that is in the tree, or NULL. */
void *
mq_tree_next(MqTree tree, const MqTreeOrder *order, const void *item)
{
	void *found = NULL;

	while (DsaPointerIsValid(tree))
	{
		void *node = mq_area_address(tree);
		bool is_later = is_before(order, item, node);

		if (is_later)
			found = node;
		tree = is_later ? links_of(order, node)->left :
						  links_of(order, node)->right;
	}
	return found;
}

/* The last item before one that is in the tree, or before a probe; or NULL. */
void *
mq_tree_previous(MqTree tree, const MqTreeOrder *order, const void *item)
{
	void *found = NULL;

	while (DsaPointerIsValid(tree))
	{
		void *node = mq_area_address(tree);
		bool is_earlier = is_before(order, node, item);

		if (is_earlier)
			found = node;
		tree = is_earlier ? links_of(order, node)->right :
							links_of(order, node)->left;
	}
	return found;
}

/*
 * The first item that is not less than a probe, or NULL.  A probe is an item
 * outside the area, whose MqBlock is zero.
 */
void *
mq_tree_first_from(MqTree tree, const MqTreeOrder *order, const void *probe)
{
	Assert(!DsaPointerIsValid(self_of(probe)));
	return mq_tree_next(tree, order, probe);
}

/*
 * In order, the items from one probe to another, both included; NULL is open.
 */
void
mq_tree_visit(MqTree tree, const MqTreeOrder *order, const void *from,
			  const void *to, MqTreeVisitor visitor, void *argument)
{
	while (DsaPointerIsValid(tree))
	{
		void *node = mq_area_address(tree);
		bool is_early = from && order->compare(node, from) < 0;
		bool is_late = to && order->compare(node, to) > 0;

		if (!is_early)
			mq_tree_visit(links_of(order, node)->left, order, from,
						  is_late ? to : NULL, visitor, argument);
		if (is_late)
			return;
		if (!is_early)
		{
			visitor(node, argument);
			from = NULL;
		}
		tree = links_of(order, node)->right;
	}
}

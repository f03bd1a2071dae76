/*
 * tree.h
 *	  Ordered sets of blocks in the shared area.
 */
#ifndef MQ_TREE_H
#define MQ_TREE_H

#include "shmem/area.h"

typedef struct MqTreeLinks
{
	dsa_pointer left;
	dsa_pointer right;
} MqTreeLinks;

/* Items that compare equal stand in an arbitrary, but fixed, order. */
typedef struct MqTreeOrder
{
	size_t links_offset; /* of an item's MqTreeLinks */
	int (*compare)(const void *a, const void *b);
} MqTreeOrder;

/* InvalidDsaPointer when it is empty.  Its owner provides the lock. */
typedef dsa_pointer MqTree;

typedef void (*MqTreeVisitor)(void *item, void *argument);

extern void mq_tree_insert(MqTree *tree, const MqTreeOrder *order, void *item);
extern void mq_tree_remove(MqTree *tree, const MqTreeOrder *order, void *item);
extern void *mq_tree_dismantle(MqTree *tree, const MqTreeOrder *order);

extern void *mq_tree_first_from(MqTree tree, const MqTreeOrder *order,
								const void *probe);
extern void *mq_tree_next(MqTree tree, const MqTreeOrder *order,
						  const void *item);
extern void *mq_tree_previous(MqTree tree, const MqTreeOrder *order,
							  const void *item);
extern void mq_tree_visit(MqTree tree, const MqTreeOrder *order,
						  const void *from, const void *to,
						  MqTreeVisitor visitor, void *argument);

#define MQ_COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

#endif

/*
 * fdw_condition.h
 *	  The conditions on a topic's table that the store can use.
 *
 * Those that the store understands narrow what is read.  The executor still
 * checks them on every row, unless the store's answer is exact.
 */
#ifndef MQ_FDW_CONDITION_H
#define MQ_FDW_CONDITION_H

#include "access/stratnum.h"
#include "nodes/primnodes.h"

#include "backend/read/bounds.h"
#include "datum/row.h"

/* In place of a B-tree's strategy, for the body; the first for the key too. */
#define MQ_LIKE (BTMaxStrategyNumber + 1)
#define MQ_BODY_JSON_TEXT (BTMaxStrategyNumber + 2) /* ... ->> k = value */
#define MQ_BODY_JSON_CONTAINS (BTMaxStrategyNumber + 3)

/*
 * column <strategy> value, or column = ANY (value).  For extra_keys it is that
 * they contain the value, or all of its elements.
 */
typedef struct MqCondition
{
	MqColumn column;
	StrategyNumber strategy;
	bool is_array;
	Oid type; /* of the value, or of its elements */
	Expr *value;
} MqCondition;

/* Whether it is tested on each message, and not looked up. */
static inline bool
mq_condition_is_search(const MqCondition *condition)
{
	return condition->strategy > BTMaxStrategyNumber;
}

extern bool mq_condition_of(Expr *clause, Index relid, MqCondition *condition);
extern bool mq_condition_is_range(const MqCondition *condition);
extern bool mq_condition_is_exact(const MqCondition *condition);
extern List *mq_condition_pack(const MqCondition *condition);
extern MqCondition mq_condition_unpack(List *packed);
extern Datum *mq_condition_values(const MqCondition *condition,
								  NullableDatum value, int *count);
extern void mq_narrow_bounds(MqScanBounds *bounds,
							 const MqCondition *condition,
							 NullableDatum value);
extern int mq_lookup_condition(const MqCondition *conditions, int count);

#endif

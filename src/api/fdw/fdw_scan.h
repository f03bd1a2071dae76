/*
 * fdw_scan.h
 *	  Scanning a topic's table, and explaining how.
 */
#ifndef MQ_FDW_SCAN_H
#define MQ_FDW_SCAN_H

#include "foreign/fdwapi.h"

/* The items of a plan's fdw_private. */
typedef enum MqPlanItem
{
	MQ_PLAN_COLUMNS, /* a bit for each that is needed */
	MQ_PLAN_MODE,
	MQ_PLAN_IS_BACKWARD,
	MQ_PLAN_BY_TIME,
	MQ_PLAN_CONDITIONS /* from here on, one for each of fdw_exprs */
} MqPlanItem;

/*
 * An own send has no offset yet, so DELETE knows it by its ctid: that is its
 * place in the buffer, which is a multiple of 8.
 */
static inline void
mq_set_place(ItemPointer tid, uint64 place)
{
	ItemPointerSet(tid, place >> 16, (place & 0xFFFF) + 1);
}

static inline uint64
mq_place_of(ItemPointer tid)
{
	return ((uint64) ItemPointerGetBlockNumber(tid) << 16) +
		   ItemPointerGetOffsetNumber(tid) - 1;
}

extern void mq_fdw_install_scanning(void);
extern void mq_fdw_add_scanning(FdwRoutine *routine);

#endif

/*
 * fdw_scan.h
 *	  Scanning a topic's table, and explaining how.
 */
#ifndef MQ_FDW_SCAN_H
#define MQ_FDW_SCAN_H

#include "foreign/fdwapi.h"

#include "store/message.h"

/* The items of a plan's fdw_private. */
typedef enum MqPlanItem
{
	MQ_PLAN_COLUMNS, /* a bit for each that is needed */
	MQ_PLAN_MODE,
	MQ_PLAN_IS_BACKWARD,
	MQ_PLAN_BY_TIME,
	MQ_PLAN_CONDITIONS /* from here on, one for each of fdw_exprs */
} MqPlanItem;

#define MQ_TID_ITEM_BITS 15
#define MQ_TID_OWN_SEND 0x80000000

/*
 * A row's ctid is its position in the commitlog, so that "WHERE ctid IN (SELECT
 * ctid ... LIMIT n)" takes those rows alone.  An own send has its place in the
 * buffer instead, by which DELETE knows it.  Both are multiples of 8.
 */
static inline void
mq_set_tid(ItemPointer tid, uint64 position, bool is_own_send)
{
	uint64 number = position / 8;
	BlockNumber block = (number >> MQ_TID_ITEM_BITS) & ~MQ_TID_OWN_SEND;

	ItemPointerSet(tid, is_own_send ? block | MQ_TID_OWN_SEND : block,
				   number % (1 << MQ_TID_ITEM_BITS) + 1);
}

/* Of an own send. */
static inline uint64
mq_place_of(ItemPointer tid)
{
	uint64 block = ItemPointerGetBlockNumber(tid) & ~MQ_TID_OWN_SEND;

	return ((block << MQ_TID_ITEM_BITS) + ItemPointerGetOffsetNumber(tid) -
			1) *
		   8;
}

extern void mq_fdw_install_scanning(void);
extern void mq_fdw_add_scanning(FdwRoutine *routine);

#endif

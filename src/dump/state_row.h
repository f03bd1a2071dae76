/*
 * state_row.h
 *	  Between a dump's items and rows of mq_dump.state.
 */
#ifndef MQ_STATE_ROW_H
#define MQ_STATE_ROW_H

#include "access/htup.h"
#include "access/tupdesc.h"

#include "backend/send/send.h"
#include "dump/item.h"

typedef struct MqDumpRow
{
	MqItem item;
	MqSend send; /* has the item's message */
} MqDumpRow;

extern HeapTuple mq_tuple_of_item(const MqItem *item, TupleDesc descriptor);
extern void mq_item_of_tuple(HeapTuple tuple, TupleDesc descriptor, int queues,
							 MqDumpRow *result);

#endif

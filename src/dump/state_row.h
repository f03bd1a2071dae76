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
	Oid topic;
	int64 line; /* among the topic's, from 1 */
	MqItem item;
	MqSend send; /* has the item's message */
} MqDumpRow;

extern HeapTuple mq_dump_tuple_of(Oid topic, int64 line, const MqItem *item,
								  TupleDesc descriptor);
extern Oid mq_dump_tuple_topic(HeapTuple tuple, TupleDesc descriptor);
extern void mq_dump_row_of(HeapTuple tuple, TupleDesc descriptor, int queues,
						   MqDumpRow *result);

#endif

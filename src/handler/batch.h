/*
 * batch.h
 *	  Calling a handler for the messages of one transaction.
 */
#ifndef MQ_BATCH_H
#define MQ_BATCH_H

#include "handler/board.h"
#include "schema/handler_function.h"

/* A pulled message. */
typedef struct MqParcel
{
	MqDelivery delivery; /* its id, address and attempt */
	Datum row;
} MqParcel;

/* What the process is doing, for whoever has to clear up after it. */
typedef struct MqProgressNote
{
	bool has_called;   /* user code has run in this transaction */
	bool is_on_record; /* the suspect is leased */
	bool is_blameless; /* the handler could not be called */
	bool has_conflict; /* with another transaction, which has ended this one */
	int timeouts;
	MqLostCall suspect; /* the only message that can be at fault, if any */
	int handled;		/* if the transaction commits */
	int failed;
	char error[MQ_ERROR_SIZE]; /* of the last that failed */
} MqProgressNote;

typedef struct MqHandlerBatch
{
	MemoryContext context; /* outlasts the transaction */
	const MqSeat *seat;
	MqProgressNote *note;

	/* Good for one transaction. */
	MqTopic *topic;
	const MqGroupRow *row;
	MqMember *member;
	MqHandlerFunction function;

	MqParcel *parcels;
	int count;
} MqHandlerBatch;

extern void mq_batch_pull(MqHandlerBatch *batch, int max, int64 lease_us);
extern void mq_batch_find_function(MqHandlerBatch *batch);
extern void mq_batch_run(MqHandlerBatch *batch);
extern void mq_note_suspect(MqProgressNote *note, const MqParcel *parcel);
extern bool mq_is_conflict(int sqlstate);

#endif

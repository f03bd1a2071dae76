/*
 * batch.h
 *	  Calling a handler for the messages of one transaction.
 */
#ifndef MQ_BATCH_H
#define MQ_BATCH_H

#include "handler/tasks.h"
#include "schema/groups.h"

/* A batch is simply repeated after up to so many conflicts in a row. */
#define MQ_MAX_CONFLICTS 5

typedef struct MqHandlerBatch MqHandlerBatch;

/* What differs between the server's processes and mq_consume. */
typedef struct MqCaller
{
	/* Before the first call: find the function, or raise an error. */
	void (*prepare)(MqHandlerBatch *batch);

	/* In a subtransaction, with an mq_message or an array of them. */
	void (*call)(MqHandlerBatch *batch, Datum argument);

	/*
	 * After a call was undone: whether its error is to end the transaction.  If
	 * not, its message, which this may change, is the reason for the nack.
	 */
	bool (*ends_batch)(MqHandlerBatch *batch, ErrorData *error);

	/* Between two calls: whether to leave the rest unread.  May be NULL. */
	bool (*gives_way)(const MqHandlerBatch *batch);
} MqCaller;

/* How far a transaction has got, for whoever commits it or clears up. */
typedef struct MqBatchProgress
{
	int64 pulled;
	bool has_called;	  /* user code has run */
	bool is_leased;		  /* an earlier transaction has leased the suspect */
	bool has_nacked_lost; /* the lost call was nacked */
	MqLostCall suspect;	  /* the only message that can be at fault, if any */
	MqDelivery last;	  /* the last that was pulled */
	int64 handled;
	int64 failed;
	char error[MQ_ERROR_SIZE]; /* of the last that failed */
} MqBatchProgress;

struct MqHandlerBatch
{
	const MqCaller *caller;
	MemoryContext context; /* outlasts the transaction */
	const char *consumer;
	MqLostCall lost; /* to be nacked, and not called again */

	/* Good for one transaction. */
	MqTopic *topic;
	const MqGroupRow *row;
	MqMember *member;
	bool takes_array;
	MqBatchProgress progress;

	/* From mq_batch_lease() to mq_batch_run_leased(). */
	MqDelivery leased;
	Datum leased_row;
};

extern void mq_batch_begin(MqHandlerBatch *batch, MqTopic *topic,
						   MqGroupRow *row);
extern void mq_batch_run(MqHandlerBatch *batch, int64 max_messages);
extern void mq_batch_lease(MqHandlerBatch *batch);
extern void mq_batch_run_leased(MqHandlerBatch *batch);
extern void mq_batch_suspect(MqHandlerBatch *batch,
							 const MqDelivery *delivery);
extern bool mq_is_conflict(const ErrorData *error);

#endif

/*
 * locator.h
 *	  Finding the messages with an id or key, wherever they are.
 */
#ifndef MQ_LOCATOR_H
#define MQ_LOCATOR_H

#include "utils/hsearch.h"

#include "backend/read/left_over.h"
#include "backend/send/buffer.h"
#include "log/read/search.h"

/* In the order in which a message passes through them. */
typedef enum MqPlace
{
	MQ_NOWHERE = 0,
	MQ_IN_BUFFER = 1 << 0, /* of this transaction, delayed or not */
	MQ_WAITING = 1 << 1,   /* delayed or prepared */
	MQ_QUEUED = 1 << 2,
	MQ_LEFT_OVER =
		1 << 3 /* only as some group's lease, retry or dead letter */
} MqPlace;

#define MQ_ANYWHERE (MQ_IN_BUFFER | MQ_WAITING | MQ_QUEUED | MQ_LEFT_OVER)

typedef struct MqLocator
{
	MqTopic *topic;
	MqSought sought;
	int places;				  /* those that it has yet to begin */
	MqPlace place;			  /* of the last message */
	MqPendingMatch pending;	  /* of the last message, if that is left over */
	CommandId command;		  /* the caller may set it: see MqBufferSearch */
	MqVisibility *visibility; /* likewise: see mq_search_begin() */

	MemoryContext context;
	MqBufferSearch own;
	MqSearch *search;
	MqLeftOver *left_over;
	HTAB *lost;	   /* the positions given to mq_locator_lost(), or NULL */
	bool has_lost; /* a new one, in this search of the waiting messages */
} MqLocator;

extern void mq_locator_begin(MqLocator *locator, MqTopic *topic,
							 const MqSought *sought, int places);
extern bool mq_locator_next(MqLocator *locator, MqMessage *message);
extern void mq_locator_lost(MqLocator *locator, const MqMessage *message);

#endif

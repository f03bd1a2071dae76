/*
 * send_index.h
 *	  Finding places in the transaction's buffer of sends.
 */
#ifndef MQ_SEND_INDEX_H
#define MQ_SEND_INDEX_H

#include "log/read/sought.h"

typedef enum MqSendIndex
{
	MQ_SENDS_BY_ID,
	MQ_SENDS_BY_KEY, /* and extra key */
	MQ_SENDS_BY_TOPIC,
	MQ_SEND_INDEXES
} MqSendIndex;

/* A walk back through the sends that may match.  Zeros are an empty one. */
typedef struct MqSendChains
{
	uint32 items[MQ_SEND_INDEXES]; /* where it stands in each index, or 0 */
} MqSendChains;

/* All are for buffer.c. */
extern uint64 mq_send_index_end(MqSendIndex kind);
extern void mq_send_index_add(MqSendIndex kind, uint32 topic,
							  const MqMessage *message, uint64 end);
extern void mq_send_index_span(uint32 topic, uint64 *first, uint64 *end);
extern void mq_send_chains_join(MqSendChains *chains, MqSendIndex kind,
								uint32 topic, const MqSought *sought);
extern int64 mq_send_chains_next(MqSendChains *chains, uint64 before,
								 CommandId command);

extern void mq_withdrawn_add(uint64 place, CommandId command);
extern CommandId mq_withdrawn_by(uint64 place);
extern uint32 mq_withdrawn_count(void);

extern void mq_send_index_roll_back(uint64 length, uint32 withdrawn);
extern void mq_send_index_reset(void);

#endif

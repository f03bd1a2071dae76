/*
 * buffer.h
 *	  The messages that this transaction has sent.
 */
#ifndef MQ_BUFFER_H
#define MQ_BUFFER_H

#include "backend/send/send_index.h"
#include "shared/topic.h"

/* What a savepoint goes back to. */
typedef struct MqBufferMark
{
	uint64 length;
	uint32 withdrawn;
	uint32 quota;
} MqBufferMark;

typedef struct MqBufferScan
{
	uint32 topic; /* or 0 for all */
	CommandId command;
	uint64 next;
	uint64 end;
	StringInfoData part; /* of the temporary file */
	uint64 part_place;
} MqBufferScan;

typedef struct MqBufferSearch
{
	uint32 topic;
	const MqSought *sought; /* NULL for all of the topic's */
	MqSendChains chains;
	uint64 before;	   /* the place last tried */
	CommandId command; /* if set, sends withdrawn before it are passed */
	MemoryContext context;
	MqBufferScan reader;
} MqBufferSearch;

extern void mq_buffer_add(const MqRecord *header, const MqRoute *route,
						  const MqMessage *message);
extern uint64 mq_buffer_length(void);
extern TimestampTz mq_buffer_next_time(TimestampTz now);
extern void mq_append_unbuffered(char *data, size_t length);
extern bool mq_buffer_withdraw(uint64 place, CommandId command);

/*
 * These return withdrawn sends too.  A message's place in the buffer is its
 * address.position, and it is good until the next call or the next send.
 */
extern void mq_buffer_scan_begin(MqBufferScan *scan, uint32 topic,
								 CommandId command);
extern bool mq_buffer_next(MqBufferScan *scan, uint32 *topic,
						   MqMessage *message);
extern void mq_buffer_search_begin(MqBufferSearch *search, uint32 topic,
								   const MqSought *sought);
extern bool mq_buffer_search_next(MqBufferSearch *search, MqMessage *message);
extern bool mq_buffer_shows(const MqMessage *message, CommandId command);

/* For commit.c. */
extern MqBufferMark mq_buffer_mark(void);
extern void mq_buffer_roll_back(MqBufferMark mark);
extern void mq_buffer_append(uint64 xid, bool prepared);
extern void mq_buffer_check_conflicts(void);
extern void mq_buffer_close(void);
extern void mq_buffer_end(bool committed);

#endif

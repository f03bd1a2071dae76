/*
 * buffer.h
 *	  The messages that this transaction has sent.
 */
#ifndef MQ_BUFFER_H
#define MQ_BUFFER_H

#include "shared/topic.h"

/* What a savepoint goes back to. */
typedef struct MqBufferMark
{
	uint64 length;
	uint32 withdrawn;
} MqBufferMark;

/* Its message has no offset, position or store time yet. */
typedef struct MqOwnSend
{
	uint64 place; /* in the buffer */
	uint32 topic;
	MqMessage message;
} MqOwnSend;

/* Begins as zeros.  Nothing may be sent or rolled back while it is in use. */
typedef struct MqBufferScan
{
	uint64 next;
	StringInfoData part; /* of the temporary file */
	uint64 part_place;
} MqBufferScan;

extern void mq_buffer_add(const MqRecord *header, const MqRoute *route,
						  const MqMessage *message);
extern uint64 mq_buffer_length(void);
extern bool mq_buffer_next(MqBufferScan *scan, MqOwnSend *send);
extern bool mq_buffer_find(uint32 topic, const pg_uuid_t *id, uint64 before,
						   MqOwnSend *send);
extern void mq_buffer_withdraw(uint64 place);
extern void mq_append_unbuffered(char *data, size_t length);

/* For commit.c. */
extern MqBufferMark mq_buffer_mark(void);
extern void mq_buffer_roll_back(MqBufferMark mark);
extern void mq_buffer_append(uint64 xid, bool prepared);
extern void mq_buffer_check_conflicts(void);
extern void mq_buffer_close(void);
extern void mq_buffer_end(bool committed);

#endif

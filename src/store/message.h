/*
 * message.h
 *	  A message, apart from where and how it is stored.
 */
#ifndef MQ_MESSAGE_H
#define MQ_MESSAGE_H

#include "datatype/timestamp.h"
#include "utils/uuid.h"

#define MQ_MAX_BODY_BYTES (16 * 1024 * 1024)
#define MQ_MAX_KEY_BYTES 1024
#define MQ_MAX_EXTRA_KEYS 64
#define MQ_MAX_HEADERS_BYTES (64 * 1024)

/* After such a body comes a checksum of all that stands before it. */
#define MQ_LARGE_BODY_BYTES 8192

#define MQ_HAS_KEY 0x01
#define MQ_HAS_TAG 0x02
#define MQ_HAS_EXTRA_KEYS 0x04
#define MQ_BINARY_BODY 0x08
#define MQ_RESCHEDULED 0x10

/* Followed by key, tag, extra keys (each ends in NUL), headers and body. */
typedef struct MqMessageHead
{
	pg_uuid_t id;
	TimestampTz sent_at;
	int32 tag_hash;
	int16 queue; /* the one it is meant for */
	uint16 flags;
	uint16 key_length;
	uint16 tag_length;
	uint32 extra_keys_length;
	uint32 headers_length;
	uint32 body_length;
} MqMessageHead;

/* What a message keeps wherever its bytes go. */
typedef struct MqAddress
{
	uint64 position; /* in the commitlog */
	int64 offset;
	int32 queue; /* an internal one while it waits */
} MqAddress;

/* How far the verdicts had got at some moment: see log/xact_status.h. */
typedef struct MqDecided
{
	uint64 count;
	uint64 position;
	uint64 covered;
	uint64 lowest_open_xid;
} MqDecided;

/*
 * An absent part is NULL.  In a message that was read, the parts point into
 * the store's own memory, and are good until the next one is read.
 */
typedef struct MqMessage
{
	MqMessageHead head;
	const char *key;
	const char *tag;
	const char *extra_keys;
	const char *headers; /* jsonb, without the length word */
	const char *body;

	/* The rest is given by the store, and unused in a send. */
	MqAddress address;
	uint64 origin; /* the same through relocating and firing */
	TimestampTz stored_at;
	TimestampTz due_at; /* if it is in the delayed queue */
	uint64 xid;			/* of the sender, with its epoch */
	bool is_settled;	/* it waits for no verdict */
	bool is_own_send;	/* in this transaction's buffer, at address.position */
	bool is_recalled;	/* its entry is a tombstone: see log/read/recall.c */
	MqDecided decided;	/* just before its queue entry was read */
	const uint8 *record_flags; /* for mq_confirm_message() */
} MqMessage;

/* Each is a C string. */
#define mq_foreach_extra_key(key, message) \
	for (const char *(key) = (message)->extra_keys; \
		 (key) != NULL && \
		 (key) < (message)->extra_keys + (message)->head.extra_keys_length; \
		 (key) += strlen(key) + 1)

/* Whether another transaction than its sender's sent it first. */
static inline bool
mq_is_rescheduled(const MqMessage *message)
{
	return (message->head.flags & MQ_RESCHEDULED) != 0;
}

/* Of all its parts together. */
static inline uint64
mq_content_bytes(const MqMessageHead *head)
{
	return (uint64) head->key_length + head->tag_length +
		   head->extra_keys_length + head->headers_length + head->body_length;
}

/* As it is written today.  Formats 1 and 2 had no second checksum. */
static inline uint64
mq_message_bytes(const MqMessageHead *head)
{
	return sizeof(MqMessageHead) + mq_content_bytes(head) +
		   (head->body_length >= MQ_LARGE_BODY_BYTES ? sizeof(uint32) : 0);
}

/* Point the parts at the bytes that follow a stored head. */
static inline void
mq_message_unpack(const MqMessageHead *head, MqMessage *message)
{
	const char *p = (const char *) (head + 1);

	message->head = *head;
	message->key = head->flags & MQ_HAS_KEY ? p : NULL;
	p += head->key_length;
	message->tag = head->flags & MQ_HAS_TAG ? p : NULL;
	p += head->tag_length;
	message->extra_keys = head->flags & MQ_HAS_EXTRA_KEYS ? p : NULL;
	p += head->extra_keys_length;
	message->headers = head->headers_length ? p : NULL;
	message->body = p + head->headers_length;
}

#endif

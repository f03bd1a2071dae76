/*
 * record.h
 *	  Commitlog records: their bytes, and how to build and check them.
 */
#ifndef MQ_RECORD_H
#define MQ_RECORD_H

#include "datatype/timestamp.h"
#include "lib/stringinfo.h"
#include "port/pg_crc32c.h"
#include "utils/uuid.h"

#include "store/layout.h"

#define MQ_MAX_BODY_BYTES (16 * 1024 * 1024)
#define MQ_MAX_KEY_BYTES 1024
#define MQ_MAX_EXTRA_KEYS 64
#define MQ_MAX_HEADERS_BYTES (64 * 1024)
#define MQ_MAX_REASON_BYTES 8192
#define MQ_MAX_RECORD_BYTES (MQ_MAX_BODY_BYTES + 256 * 1024)

#define MQ_ALIGN(size) TYPEALIGN64(8, size)

typedef enum MqRecordType
{
	MQ_RECORD_MESSAGE = 1, /* MqMessageHead; has a queue entry */
	MQ_RECORD_COPY,		   /* MqMessageHead; keeps a pending message alive */
	MQ_RECORD_PENDING,	   /* MqPendingHead; has a queue entry */
	MQ_RECORD_CONTROL,	   /* operations */
	MQ_RECORD_VERDICT,	   /* MqVerdictHead, then operations */
	MQ_RECORD_TOPIC,	   /* MqTopicHead, then operations */
	MQ_RECORD_PAD		   /* the rest of the file is unused */
} MqRecordType;

#define MQ_SETTLED 0x01 /* counts at once, and waits for no verdict */
#define MQ_ROUTED 0x02	/* an MqRoute comes before the payload */

typedef struct MqRecord
{
	pg_crc32c crc; /* of all that follows */
	uint32 size;   /* with this header, without the padding */
	uint8 type;
	uint8 flags;
	int16 queue;
	uint32 topic;
	uint64 position;
	uint64 xid; /* with its epoch; 0 for none */
	TimestampTz stored_at;
	int64 offset; /* in the queue */
} MqRecord;

/* What a record needs if it waits, or replaces one that did. */
typedef struct MqRoute
{
	TimestampTz time; /* when it is due; in a copy, the first stored_at */
	uint64 origin;	  /* where it first stood in the log, or 0 for here */
	int64 source_offset;
	uint32 source_size;
	int16 source_queue; /* the internal queue of the entry retired, or 0 */
	uint16 unused;
} MqRoute;

#define MQ_HAS_KEY 0x01
#define MQ_HAS_TAG 0x02
#define MQ_HAS_EXTRA_KEYS 0x04
#define MQ_BINARY_BODY 0x08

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

typedef enum MqPendingState
{
	MQ_NOT_PENDING,
	MQ_LEASED,
	MQ_LEASED_LAST, /* dead once the lease runs out */
	MQ_RETRYING,
	MQ_DEAD
} MqPendingState;

/* A message that one group still has to deal with; followed by the reason. */
typedef struct MqPendingHead
{
	pg_uuid_t id;
	uint64 group;
	uint64 message_position;
	int64 queue_offset;
	TimestampTz due_at;
	int32 attempt;
	int16 queue;
	uint8 state;
	uint8 has_reason;
} MqPendingHead;

/* Every transaction with records in [from, to) has ended. */
typedef struct MqVerdictHead
{
	uint64 from;
	uint64 to;
} MqVerdictHead;

typedef struct MqTopicHead
{
	Oid database;
	Oid relation;
	int32 queues;
	TransactionId creator; /* who may still roll it back, or 0 */
	char name[NAMEDATALEN];
} MqTopicHead;

typedef enum MqOpKind
{
	MQ_OP_HOLE = 1, /* value entries from offset, of "id" bytes, are void */
	MQ_OP_POSITION, /* the next offset to read; value counts those missed */
	MQ_OP_ADVANCE,	/* nothing before offset is for this group */
	MQ_OP_GROUP,	/* value holds MQ_GROUP_* flags */
	MQ_OP_DROP_GROUP,
	MQ_OP_DROP_CONSUMER,
	MQ_OP_RENAME_TOPIC,
	MQ_OP_DROP_TOPIC
} MqOpKind;

#define MQ_GROUP_KEEP_UNREAD 0x01
#define MQ_GROUP_BROADCAST 0x02

/* A change to the small state.  Followed by a name, padded with zeros. */
typedef struct MqOp
{
	uint8 kind;
	uint8 name_size; /* a multiple of 8; with the NUL, unless 0 */
	int16 queue;
	uint32 topic;
	uint64 version; /* where it first stood in the log, or 0 for here */
	uint64 id;		/* of the group */
	int64 offset;
	int64 value;
} MqOp;

/* A message's parts.  An absent one is NULL. */
typedef struct MqMessage
{
	MqMessageHead head;
	const char *key;
	const char *tag;
	const char *extra_keys;
	const char *headers; /* jsonb, without the length word */
	const char *body;
} MqMessage;

static inline const MqRoute *
mq_record_route(const MqRecord *record)
{
	return record->flags & MQ_ROUTED ? (const MqRoute *) (record + 1) : NULL;
}

static inline uint32
mq_record_payload_start(const MqRecord *record)
{
	return sizeof(MqRecord) +
		   (record->flags & MQ_ROUTED ? sizeof(MqRoute) : 0);
}

static inline const void *
mq_record_payload(const MqRecord *record)
{
	return (const char *) record + mq_record_payload_start(record);
}

static inline bool
mq_record_is_queued(const MqRecord *record)
{
	return record->type == MQ_RECORD_MESSAGE ||
		   record->type == MQ_RECORD_PENDING;
}

static inline const char *
mq_op_name(const MqOp *op)
{
	return op->name_size ? (const char *) (op + 1) : "";
}

static inline uint32
mq_op_size(const MqOp *op)
{
	return sizeof(MqOp) + op->name_size;
}

/* Walk the records of a buffer that was built with the functions below. */
#define mq_foreach_record(record, data, length) \
	for (MqRecord * (record) = (MqRecord *) (data); \
		 (char *) (record) < (data) + (length); \
		 (record) = \
			 (MqRecord *) ((char *) (record) + MQ_ALIGN((record)->size)))

/* Each is a C string. */
#define mq_foreach_extra_key(key, message) \
	for (const char *(key) = (message)->extra_keys; \
		 (key) != NULL && \
		 (key) < (message)->extra_keys + (message)->head.extra_keys_length; \
		 (key) += strlen(key) + 1)

#define mq_foreach_op(op, record) \
	for (const MqOp *(op) = mq_record_next_op(record, NULL); (op) != NULL; \
		 (op) = mq_record_next_op(record, op))

extern MqRecord *mq_record_add(StringInfo buffer, const MqRecord *header,
							   const MqRoute *route, const void *head,
							   size_t head_length, const void *rest,
							   size_t rest_length);
extern MqRecord *mq_record_add_message(StringInfo buffer,
									   const MqRecord *header,
									   const MqRoute *route,
									   const MqMessage *message);
extern MqRecord *mq_record_add_again(StringInfo buffer, const MqRecord *header,
									 const MqRoute *route,
									 const MqRecord *source);
extern void mq_record_seal(MqRecord *record);
extern void mq_op_add(StringInfo ops, const MqOp *op, const char *name);
extern void mq_op_add_hole(StringInfo ops, int *last, uint32 topic, int queue,
						   int64 offset, uint32 size);

extern const char *mq_record_shape_problem(const MqRecord *record);
extern const char *mq_record_problem(const MqRecord *record);
extern uint64 mq_message_bytes(const MqMessageHead *head);
extern void mq_record_message(const MqRecord *record, MqMessage *message);
extern const char *mq_record_reason(const MqRecord *record, size_t *length);
extern const MqOp *mq_record_next_op(const MqRecord *record, const MqOp *op);
extern uint64 mq_op_version(const MqRecord *record, const MqOp *op);

#endif

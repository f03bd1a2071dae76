/*
 * record.h
 *	  Commitlog records: their bytes, and how to build and check them.
 */
#ifndef MQ_RECORD_H
#define MQ_RECORD_H

#include "datatype/timestamp.h"
#include "lib/stringinfo.h"
#include "port/pg_crc32c.h"

#include "store/crc.h"
#include "store/delivery.h"
#include "store/op.h"

#define MQ_MAX_RECORD_BYTES (MQ_MAX_BODY_BYTES + 256 * 1024)

typedef enum MqRecordType
{
	MQ_RECORD_MESSAGE = 1, /* MqMessageHead; has a queue entry */
	MQ_RECORD_COPY,		   /* MqMessageHead; keeps a pending message alive */
	MQ_RECORD_PENDING,	   /* MqPendingHead; has a queue entry */
	MQ_RECORD_CONTROL,	   /* operations */
	MQ_RECORD_VERDICT,	   /* MqVerdictHead, then operations */
	MQ_RECORD_TOPIC,	   /* MqTopicHead, then operations */
	MQ_RECORD_PAD,		   /* the rest of the file is unused */
	MQ_RECORD_TYPES
} MqRecordType;

#define MQ_SETTLED 0x01	 /* counts at once, and waits for no verdict */
#define MQ_ROUTED 0x02	 /* an MqRoute comes before the payload */
#define MQ_ERASED 0x04	 /* its message or reason has been overwritten */
#define MQ_ERASING 0x08	 /* or is being, and the checksum is not right yet */
#define MQ_RESTORED 0x10 /* from a dump: it came with its stored_at */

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

#define MQ_HAS_REASON 0x01
#define MQ_HAS_DETAIL 0x02

/* An MqDelivery as it is stored; followed by detail, consumer and reason. */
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
	uint8 flags;
} MqPendingHead;

/* Format 1 has none. */
typedef struct MqPendingDetail
{
	uint64 key_hash;
	TimestampTz changed_at;
	int32 failures;
	uint32 consumer_length;
} MqPendingDetail;

/* Every transaction with records in [from, to) has ended. */
typedef struct MqVerdictHead
{
	uint64 from;
	uint64 to;
} MqVerdictHead;

/* A running transaction that a verdict has gone past: see verdicts.c. */
typedef struct MqOpenXact
{
	uint64 xid;
	uint64 from; /* its records that await a verdict are in [from, to) */
	uint64 to;
	uint64 has_ops; /* else only its abort needs anything said */
} MqOpenXact;

typedef struct MqTopicHead
{
	Oid database;
	Oid relation;
	int32 queues;
	TransactionId creator; /* who may still roll it back, or 0 */
	char name[NAMEDATALEN];
} MqTopicHead;

static inline const MqRoute *
mq_record_route(const MqRecord *record)
{
	return record->flags & MQ_ROUTED ? (const MqRoute *) (record + 1) : NULL;
}

/* Where its message stood first. */
static inline uint64
mq_record_origin(const MqRecord *record)
{
	const MqRoute *route = mq_record_route(record);

	return route && route->origin != 0 ? route->origin : record->position;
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

static inline pg_crc32c
mq_record_crc(const MqRecord *record)
{
	return mq_crc(record, offsetof(MqRecord, size), record->size);
}

static inline bool
mq_record_is_queued(const MqRecord *record)
{
	return record->type == MQ_RECORD_MESSAGE ||
		   record->type == MQ_RECORD_PENDING;
}

/* Walk the records of a buffer that was built with the functions below. */
#define mq_foreach_record(record, data, length) \
	for (MqRecord * (record) = (MqRecord *) (data); \
		 (char *) (record) < (data) + (length); \
		 (record) = \
			 (MqRecord *) ((char *) (record) + MQ_ALIGN((record)->size)))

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
extern MqRecord *mq_record_add_delivery(StringInfo buffer,
										const MqRecord *header,
										const MqRoute *route, uint64 group,
										const MqDelivery *delivery,
										MqDeliveryNote note);
extern void mq_record_seal(MqRecord *record);

extern bool mq_record_has_head_crc(const MqRecord *record);
extern bool mq_record_is_sound_but_for_body(const MqRecord *record);
extern bool mq_record_is_unknown(const MqRecord *record);
extern const char *mq_record_shape_problem(const MqRecord *record);
extern const char *mq_record_problem(const MqRecord *record);
extern void mq_record_message(const MqRecord *record, MqMessage *message);
extern uint64 mq_record_delivery(const MqRecord *record, MqDelivery *delivery);
extern const char *mq_record_consumer(const MqRecord *record, size_t *length);
extern const char *mq_record_reason(const MqRecord *record, size_t *length);
extern const MqOp *mq_record_next_op(const MqRecord *record, const MqOp *op);
extern uint64 mq_op_version(const MqRecord *record, const MqOp *op);

#endif

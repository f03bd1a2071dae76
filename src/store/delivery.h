/*
 * delivery.h
 *	  What one group still has to do about one message.
 */
#ifndef MQ_DELIVERY_H
#define MQ_DELIVERY_H

#include "common/hashfn.h"

#include "store/message.h"

#define MQ_MAX_REASON_BYTES 8192
#define MQ_LEASE_EXPIRED "lease expired" /* as a reason */

/* The key hash of a record of format 1, which has none.  A real one is odd. */
#define MQ_KEY_UNKNOWN 2

/* The numbers are part of the format. */
typedef enum MqPendingState
{
	MQ_NOT_PENDING,
	MQ_LEASED,
	MQ_LEASED_LAST, /* dead once the lease runs out */
	MQ_RETRYING,
	MQ_DEAD,
	MQ_PENDING_STATES
} MqPendingState;

typedef struct MqDelivery
{
	pg_uuid_t id;
	MqAddress address;
	uint64 key_hash; /* 0 for no key */
	TimestampTz due_at;
	TimestampTz changed_at; /* when it was leased or failed; 0 if not known */
	int32 attempt;	/* the one that is running, comes next, or was the last */
	int32 failures; /* nacks and expired leases so far */
	uint8 state;
	bool has_reason; /* the texts of these two are only in its record */
	bool has_consumer;
} MqDelivery;

/* What is only kept in the record.  Each is a C string, or NULL. */
typedef struct MqDeliveryNote
{
	const char *consumer; /* who leased or failed it */
	const char *reason;
} MqDeliveryNote;

/* Where the record of a delivery is. */
typedef struct MqPendingPlace
{
	uint64 position;
	int64 offset; /* in the pending queue */
	uint32 size;  /* 0 if there is no record yet */
} MqPendingPlace;

/*
 * The hash by which a group compares keys; 0 for no key.  It is stored, which
 * is safe because the server's hash partitions depend on the same function.
 */
static inline uint64
mq_order_hash(const MqMessage *message)
{
	return message->key ?
			   hash_bytes_extended((const unsigned char *) message->key,
								   message->head.key_length, 0) |
				   1 :
			   0;
}

/* Add one to a counter, stopping at its maximum: releases have no limit. */
static inline int32
mq_one_more(int32 count)
{
	return count + (count < PG_INT32_MAX);
}

/*
 * A lease's end is not logged: it is over when its time has passed.  Never
 * MQ_LEASED_LAST.
 */
static inline MqPendingState
mq_delivery_state(const MqDelivery *delivery, TimestampTz now)
{
	if (delivery->state == MQ_LEASED && delivery->due_at <= now)
		return MQ_RETRYING;
	if (delivery->state == MQ_LEASED_LAST)
		return delivery->due_at <= now ? MQ_DEAD : MQ_LEASED;
	return delivery->state;
}

static inline bool
mq_lease_has_expired(const MqDelivery *delivery, TimestampTz now)
{
	return delivery->due_at <= now &&
		   (delivery->state == MQ_LEASED || delivery->state == MQ_LEASED_LAST);
}

/* The same delivery, with the end of its lease counted if that has come. */
static inline MqDelivery
mq_delivery_at(MqDelivery delivery, TimestampTz now)
{
	if (mq_lease_has_expired(&delivery, now))
	{
		delivery.state = mq_delivery_state(&delivery, now);
		delivery.failures = mq_one_more(delivery.failures);
		delivery.changed_at = delivery.due_at;
		if (delivery.state == MQ_RETRYING)
			delivery.attempt = mq_one_more(delivery.attempt);
	}
	return delivery;
}

/* By queue and offset: the position changes when the message is copied. */
static inline int
mq_address_compare(const MqAddress *a, const MqAddress *b)
{
	if (a->queue != b->queue)
		return a->queue - b->queue;
	return (a->offset > b->offset) - (a->offset < b->offset);
}

#endif

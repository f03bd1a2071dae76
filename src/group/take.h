/*
 * take.h
 *	  Taking a queue's unread messages one by one, beside other pulls.
 */
#ifndef MQ_TAKE_H
#define MQ_TAKE_H

#include "group/holder.h"

/* One pull, at one queue. */
typedef struct MqTaker
{
	MqSubscriber *group;
	MqHolder *holder;
	int queue;
	pg_atomic_uint64 *min_offset;
	TimestampTz now;
	bool is_leased;
	bool by_key;
	bool is_alone;	 /* it moves the bookmark itself, under its claim */
	int first_range; /* those from this one on are its own */
} MqTaker;

typedef enum MqTaken
{
	MQ_TAKEN,
	MQ_LOOK_AGAIN, /* another pull was quicker, or it is parked or expired */
	MQ_QUEUE_STOPS
} MqTaken;

#define MQ_QUEUE_IS_CLAIMED (-1)

extern int64 mq_take_next_free(const MqTaker *taker, int64 from, int64 *end);
extern bool mq_take_unwanted(const MqTaker *taker, int64 from, int64 to);
extern MqTaken mq_take_message(const MqTaker *taker,
							   const MqDelivery *delivery, MqChange **change);

extern int64 mq_first_free(MqSubscriber *group, int queue, int64 from,
						   int64 *end);
extern int64 mq_first_ready(MqSubscriber *group, const MqHolder *holder,
							int queue, TimestampTz now);
extern bool mq_stops_queue(MqSubscriber *group, const MqHolder *holder,
						   const MqMessage *message, bool is_alone,
						   TimestampTz now);
extern void mq_forget_keys(MqSubscriber *group);

#endif

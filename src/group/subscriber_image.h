/*
 * subscriber_image.h
 *	  Writing a topic's subscribers into its image, and making them from one.
 */
#ifndef MQ_SUBSCRIBER_IMAGE_H
#define MQ_SUBSCRIBER_IMAGE_H

#include "group/subscriber.h"

extern uint32 mq_subscribers_capture(MqSubscribers *all, StringInfo buffer);
extern void mq_subscribers_restore(MqSubscribers *all,
								   const MqTopicImage *image);

#endif

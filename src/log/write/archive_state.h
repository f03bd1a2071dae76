/*
 * archive_state.h
 *	  A topic's settings and archive, in the image and after a mark.
 */
#ifndef MQ_ARCHIVE_STATE_H
#define MQ_ARCHIVE_STATE_H

#include "shared/topic.h"

extern void mq_archive_capture(StringInfo buffer, MqTopic *topic);
extern void mq_archive_restore(MqTopic *topic, const MqTopicImage *image);
extern bool mq_archive_sweep(MqTopic *topic);

#endif

/*
 * old_topic_dirs.h
 *	  Getting a topic's directory out of a name that backups skip.
 */
#ifndef MQ_OLD_TOPIC_DIRS_H
#define MQ_OLD_TOPIC_DIRS_H

#include "shared/topic.h"

extern bool mq_is_same_topic_dir(const char *a, const char *b);
extern void mq_topic_dir_restore(MqTopic *topic, const char *named);
extern bool mq_topic_dirs_convert(void);

#endif

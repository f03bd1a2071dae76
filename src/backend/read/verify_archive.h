/*
 * verify_archive.h
 *	  Checking a topic's list and segments, while the store runs.
 */
#ifndef MQ_VERIFY_ARCHIVE_H
#define MQ_VERIFY_ARCHIVE_H

#include "shared/topic.h"

/* Called with each fault, or with none and the bytes that were checked. */
typedef void (*MqArchiveChecked)(const MqDamage *damage, uint64 bytes,
								 void *argument);

extern void mq_verify_archive(MqTopic *topic, MqArchiveChecked checked,
							  void *argument);

#endif

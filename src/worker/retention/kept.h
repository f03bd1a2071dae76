/*
 * kept.h
 *	  The old commitlog files that have to stay while later ones go.
 */
#ifndef MQ_KEPT_H
#define MQ_KEPT_H

#include "shared/topic.h"

extern bool mq_is_kept_for_verdict(uint64 file_start);

/* In one step of cleaning. */
extern void mq_kept_begin(void);
extern void mq_keep_file_of(uint64 position);
extern bool mq_keep_unmoved(MqTopic *topic, uint64 position);
extern bool mq_let_others_go(uint64 position);

#endif

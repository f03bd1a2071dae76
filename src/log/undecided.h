/*
 * undecided.h
 *	  The records whose status the commitlog does not tell yet.
 */
#ifndef MQ_UNDECIDED_H
#define MQ_UNDECIDED_H

#include "shared/topic.h"

/* The record is good until the next file is read. */
typedef void (*MqUndecidedCallback)(const MqRecord *record, void *argument);

extern void mq_each_undecided(MqUndecidedCallback callback, void *argument);
extern void mq_each_prepared(MqTopic *topic, MqUndecidedCallback callback,
							 void *argument);
extern void mq_save_outcomes(void);

#endif

/*
 * state.h
 *	  Between the state in shared memory and its image.
 */
#ifndef MQ_STATE_H
#define MQ_STATE_H

#include "store/format.h"

extern void mq_state_load(void);
extern MqImage *mq_state_capture(void);
extern void mq_state_restore(const MqImage *image);

extern bool mq_store_is_newer(void);
extern void mq_report_newer_store(int elevel);

#endif

/*
 * checkpoint.h
 *	  The checkpoint file and the abort file.
 */
#ifndef MQ_CHECKPOINT_H
#define MQ_CHECKPOINT_H

#include "store/format.h"

/* The checkpoint file and its twin. */
#define MQ_CHECKPOINT_COPIES 2

extern bool mq_store_exists(void);
extern const MqImage *mq_checkpoint_read(int copy, MqDamage *damage);
extern bool mq_checkpoint_write(const MqImage *image, int elevel);
extern void mq_checkpoint_invalidate(void);
extern void mq_abort_file_create(void);
extern void mq_abort_file_remove(void);

#endif

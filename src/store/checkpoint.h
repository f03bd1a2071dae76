/*
 * checkpoint.h
 *	  The small files: checkpoint, abort, and those under config/.
 */
#ifndef MQ_CHECKPOINT_H
#define MQ_CHECKPOINT_H

#include "store/image.h"

/* The checkpoint file and its twin. */
#define MQ_CHECKPOINT_COPIES 2

extern bool mq_store_exists(void);
extern MqImage *mq_checkpoint_read(int copy, MqDamage *damage);
extern bool mq_checkpoint_write(const MqImage *image, int elevel);
extern void mq_checkpoint_invalidate(void);
extern void mq_abort_file_create(void);
extern void mq_abort_file_remove(void);

extern void mq_config_write(const MqImage *image);

#endif

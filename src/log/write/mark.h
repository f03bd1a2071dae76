/*
 * mark.h
 *	  Marks: the points up to which the files are durable without the WAL.
 */
#ifndef MQ_MARK_H
#define MQ_MARK_H

#include "access/xlogdefs.h"

#include "store/image.h"

extern uint32 mq_mark(int elevel);
extern bool mq_mark_complete(const MqImage *image, XLogRecPtr lsn, int elevel);
extern bool mq_try(void (*action)(void));

#endif

/*
 * sweep.h
 *	  Deleting the files, and freeing the memory, that a mark has left behind.
 */
#ifndef MQ_SWEEP_H
#define MQ_SWEEP_H

#include "access/xlogdefs.h"

extern void mq_sweep_drops(XLogRecPtr lsn);
extern void mq_sweep_files(void);
extern void mq_sweep_topics(void);
extern void mq_sweep_memory(void);
extern void mq_sweep_memory_if_grown(void);
extern void mq_measure_old_files(void);
extern void mq_measure_derived_files(void);

#endif

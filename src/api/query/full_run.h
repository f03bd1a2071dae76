/*
 * full_run.h
 *	  Knowing beforehand that a statement will read all rows of its pull.
 */
#ifndef MQ_FULL_RUN_H
#define MQ_FULL_RUN_H

#include "nodes/execnodes.h"

extern void mq_full_run_install(void);
extern bool mq_is_in_full_run(const EState *estate);

#endif

/*
 * fdw_plan.h
 *	  Planning a scan of a topic's table.
 */
#ifndef MQ_FDW_PLAN_H
#define MQ_FDW_PLAN_H

#include "foreign/fdwapi.h"

extern void mq_fdw_install(void);
extern void mq_fdw_add_planning(FdwRoutine *routine);

#endif

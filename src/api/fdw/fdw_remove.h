/*
 * fdw_remove.h
 *	  DELETE and TRUNCATE on a topic's table.
 */
#ifndef MQ_FDW_REMOVE_H
#define MQ_FDW_REMOVE_H

#include "foreign/fdwapi.h"

extern void mq_fdw_add_removing(FdwRoutine *routine);
extern void mq_fdw_begin_delete(ModifyTableState *node, ResultRelInfo *target);

#endif

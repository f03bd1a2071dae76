/*
 * fdw_scan.h
 *	  Scanning a topic's table, and explaining how.
 */
#ifndef MQ_FDW_SCAN_H
#define MQ_FDW_SCAN_H

#include "foreign/fdwapi.h"

extern void mq_fdw_add_scanning(FdwRoutine *routine);

#endif

/*
 * snapshot.h
 *	  Asking how transactions ended, from a process that runs none itself.
 */
#ifndef MQ_SNAPSHOT_H
#define MQ_SNAPSHOT_H

#include "log/xact_status.h"

extern MqVisibility mq_worker_visibility(void);

#endif

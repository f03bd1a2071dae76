/*
 * rescan.h
 *	  What a plan node can know of its rescans beforehand.
 */
#ifndef MQ_RESCAN_H
#define MQ_RESCAN_H

#include "nodes/plannodes.h"

extern bool mq_is_scanned_once(const PlannedStmt *statement, const Plan *node);
extern Bitmapset *mq_params_of(const PlannedStmt *statement, Node *expression);

#endif

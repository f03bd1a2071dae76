/*
 * paging.h
 *	  Telling from a query whether it reads a topic page by page.
 */
#ifndef MQ_PAGING_H
#define MQ_PAGING_H

#include "nodes/pathnodes.h"

#include "api/query/levels.h"
#include "backend/read/bounds.h"

extern void mq_pass_paging_down(const MqLevel *level);
extern bool mq_has_lower_bound(List *clauses, Index relid);
extern MqReadMode mq_read_mode(PlannerInfo *root, RelOptInfo *relation,
							   bool is_by_key);

#endif

/*
 * levels.h
 *	  Visiting a query and all its subqueries.
 */
#ifndef MQ_LEVELS_H
#define MQ_LEVELS_H

#include "nodes/parsenodes.h"

/* A query, with those around it, to which its outer references point. */
typedef struct MqLevel
{
	Query *query;
	const struct MqLevel *outer;
} MqLevel;

typedef void (*MqLevelVisitor)(const MqLevel *level, void *argument);

extern void mq_visit_levels(Query *query, MqLevelVisitor visit,
							void *argument);

#endif

/*
 * origins.h
 *	  Following a column of a query back to the scans that it comes from.
 */
#ifndef MQ_ORIGINS_H
#define MQ_ORIGINS_H

#include "api/query/levels.h"

/* A column of a foreign table, or of a function in FROM. */
typedef struct MqOrigin
{
	RangeTblEntry *entry;
	AttrNumber column;
	bool is_cut; /* on the way, by ORDER BY and LIMIT */
} MqOrigin;

extern List *mq_origins_of(const MqLevel *level, Node *expression);

#endif

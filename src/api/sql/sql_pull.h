/*
 * sql_pull.h
 *	  mq_pull and mq_next.
 */
#ifndef MQ_SQL_PULL_H
#define MQ_SQL_PULL_H

#include "api/stream.h"

/* The rows that this session's pulls have returned.  A rollback leaves them. */
typedef struct MqPullCounts
{
	uint64 consumed;
	uint64 leased;
} MqPullCounts;

extern MqPullCounts mq_pull_counts;
extern const MqStreamKind mq_pull_stream;
extern const MqStreamKind mq_next_stream;

#endif

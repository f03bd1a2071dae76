/*
 * at_commit.h
 *	  Work for the end of a transaction that may run user code.
 */
#ifndef MQ_AT_COMMIT_H
#define MQ_AT_COMMIT_H

#include "nodes/nodes.h"

typedef void (*MqCommitTask)(void);

extern void mq_at_commit(MqCommitTask task);
extern void mq_at_commit_close_portals(void);
extern void mq_at_commit_protect(NodeTag statement);

#endif

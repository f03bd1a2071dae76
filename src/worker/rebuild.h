/*
 * rebuild.h
 *	  Restoring consumequeue and index files from the commitlog.
 */
#ifndef MQ_REBUILD_H
#define MQ_REBUILD_H

extern bool mq_rebuild_queues(void);
extern bool mq_rebuild_store(bool asked);
extern bool mq_rebuild_is_running(void);
extern uint64 mq_rebuild_successes(void);

#endif

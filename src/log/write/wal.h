/*
 * wal.h
 *	  Replay of the store's WAL records.
 */
#ifndef MQ_WAL_H
#define MQ_WAL_H

extern void mq_wal_register(void);
extern void mq_wal_watch_checkpoints(void);
extern bool mq_wal_replay_deferred(void);

#endif

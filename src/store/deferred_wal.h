/*
 * deferred_wal.h
 *	  The WAL records that crash recovery kept while the store was missing.
 */
#ifndef MQ_DEFERRED_WAL_H
#define MQ_DEFERRED_WAL_H

#include "access/xlogdefs.h"

#define MQ_DEFERRED_WAL_PATH "mqstore.wal"

typedef void (*MqRedo)(uint8 info, char *data, size_t length, XLogRecPtr lsn);

extern void mq_deferred_wal_add(uint8 info, const char *data, size_t length,
								XLogRecPtr lsn);
extern void mq_deferred_wal_finish(void);
extern bool mq_deferred_wal_replay(MqRedo redo);
extern void mq_deferred_wal_remove(void);

#endif

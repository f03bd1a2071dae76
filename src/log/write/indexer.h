/*
 * indexer.h
 *	  Keeping the index files up with the commitlog.
 */
#ifndef MQ_INDEXER_H
#define MQ_INDEXER_H

#include "datatype/timestamp.h"

extern void mq_indexer_invalidate(void);
extern void mq_indexer_load(void);
extern void mq_indexer_open(bool repair);
extern void mq_indexer_reset(void);
extern bool mq_indexer_catch_up(uint64 max_bytes);
extern void mq_indexer_note_mark(uint64 position);
extern void mq_indexer_unmap(void);
extern void mq_indexer_write_header(void);
extern void mq_indexer_write_back(void);
extern bool mq_indexer_delete_expired(void);
extern TimestampTz mq_indexer_time(void);
extern uint64 mq_indexer_bytes(void);

#endif

/*
 * history.h
 *	  Reading in the commitlog what has happened to groups since a snapshot.
 */
#ifndef MQ_HISTORY_H
#define MQ_HISTORY_H

#include "utils/snapshot.h"

#include "dump/past.h"
#include "shared/verdicts.h"

typedef struct MqHistory MqHistory;

extern MqHistory *mq_go_back_to(Snapshot snapshot, List *pasts,
								const MqCoverage *coverage);
extern Snapshot mq_history_snapshot(const MqHistory *history);
extern size_t mq_find_cancelled(MqHistory *history, MqPast *past,
								uint64 **positions);
extern bool mq_may_have_deleted(const MqHistory *history, const MqPast *past);
extern bool mq_find_deleted(MqHistory *history, MqPast *past);
extern void mq_find_still(const MqHistory *history, MqPast *past);
extern bool mq_read_cancelled(uint64 position, MqMessage *message);

#endif

/*
 * hold.h
 *	  This transaction's changes to pending messages, and their records.
 */
#ifndef MQ_HOLD_H
#define MQ_HOLD_H

#include "group/pending.h"

extern MqHolder *mq_holder(void);
extern const MqHolder *mq_holder_so_far(void);

extern void mq_holds_doubt(void);
extern void mq_holds_truncate(int count);
extern void mq_holds_append(uint64 xid);
extern void mq_holds_publish(void);
extern void mq_holds_end(void);

#endif

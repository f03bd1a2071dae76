/*
 * identity.h
 *	  Making sure that the store is this cluster's, as of this moment.
 */
#ifndef MQ_IDENTITY_H
#define MQ_IDENTITY_H

#include "store/image.h"

extern bool mq_identity_admit(const MqImage *image);
extern bool mq_identity_may_be_accepted(void);
extern void mq_identity_miss_store(void);
extern void mq_identity_begin_store(void);
extern void mq_identity_advance(void);
extern bool mq_identity_save(const MqImage *image, int elevel);

extern bool mq_identity_admit_mark(const MqImage *image, bool is_first);
extern void mq_identity_end_recovery(void);

extern bool mq_store_is_missing(void);
extern const char *mq_refusal_message(void);
extern void mq_report_refusal(int elevel);

#endif

/*
 * prepared.h
 *	  Finishing the sends of prepared transactions.
 */
#ifndef MQ_PREPARED_H
#define MQ_PREPARED_H

extern bool mq_finish_prepared(bool asked);
extern void mq_prepared_reset(void);

#endif

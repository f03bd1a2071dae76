/*
 * citus.h
 *	  Keeping the store's changes atomic in a transaction that Citus spreads.
 */
#ifndef MQ_CITUS_H
#define MQ_CITUS_H

extern bool mq_citus_is_loaded;

extern void mq_citus_install(void);
extern void mq_citus_will_change(void);
extern bool mq_citus_before_commit(void);

#endif

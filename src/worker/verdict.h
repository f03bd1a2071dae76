/*
 * verdict.h
 *	  Writing down how transactions ended.
 */
#ifndef MQ_VERDICT_H
#define MQ_VERDICT_H

extern bool mq_decide(bool asked);
extern bool mq_settle_new_topics(bool asked);

#endif

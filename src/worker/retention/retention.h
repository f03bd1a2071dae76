/*
 * retention.h
 *	  Everything that lets messages and files go, in turn.
 */
#ifndef MQ_RETENTION_H
#define MQ_RETENTION_H

extern bool mq_retain(bool asked);
extern bool mq_expire_now(bool asked);

#endif

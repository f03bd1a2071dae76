/*
 * retention.h
 *	  Letting old commitlog files go.
 */
#ifndef MQ_RETENTION_H
#define MQ_RETENTION_H

extern bool mq_expire_files(bool asked);

#endif

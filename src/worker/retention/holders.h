/*
 * holders.h
 *	  Limits on the dumps and restores that keep commitlog files.
 */
#ifndef MQ_HOLDERS_H
#define MQ_HOLDERS_H

extern bool mq_dump_needs_log(void);
extern bool mq_watch_restores(bool asked);

#endif

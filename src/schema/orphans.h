/*
 * orphans.h
 *	  Removing from the store what has left the catalog unnoticed.
 */
#ifndef MQ_ORPHANS_H
#define MQ_ORPHANS_H

extern void mq_sweep_orphans(void);

#endif

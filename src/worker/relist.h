/*
 * relist.h
 *	  Restoring a topic's list of segments from the segments themselves.
 */
#ifndef MQ_RELIST_H
#define MQ_RELIST_H

extern void mq_restore_lists(void);

#endif

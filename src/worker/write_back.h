/*
 * write_back.h
 *	  Writing the commitlog to the disk ahead of the next mark.
 */
#ifndef MQ_WRITE_BACK_H
#define MQ_WRITE_BACK_H

extern bool mq_write_back(bool asked);
extern bool mq_write_back_for_mark(void);

#endif

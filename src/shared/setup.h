/*
 * setup.h
 *	  Setting up shared memory, and attaching to it.
 */
#ifndef MQ_SETUP_H
#define MQ_SETUP_H

extern void mq_shared_install(void);

#endif

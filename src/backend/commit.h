/*
 * commit.h
 *	  Committing, or rolling back, what a backend has done in the store.
 */
#ifndef MQ_COMMIT_H
#define MQ_COMMIT_H

extern void mq_commit_install(void);
extern void mq_commit_prepared_begins(void);

#endif

/*
 * worker.h
 *	  The background worker.
 */
#ifndef MQ_WORKER_H
#define MQ_WORKER_H

extern void mq_worker_register(void);
extern PGDLLEXPORT void mq_worker_main(Datum argument);

#endif

/*
 * process.h
 *	  A process that runs handlers, for one database and one owner.
 */
#ifndef MQ_PROCESS_H
#define MQ_PROCESS_H

extern PGDLLEXPORT void mq_handler_main(Datum argument);

#endif

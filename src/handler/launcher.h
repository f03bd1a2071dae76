/*
 * launcher.h
 *	  The process that shares out the handlers' processes.
 */
#ifndef MQ_LAUNCHER_H
#define MQ_LAUNCHER_H

extern PGDLLEXPORT void mq_launcher_main(Datum argument);

#endif

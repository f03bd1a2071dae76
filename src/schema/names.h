/*
 * names.h
 *	  What the extension's objects are called in the catalog.
 */
#ifndef MQ_NAMES_H
#define MQ_NAMES_H

#define MQ_SCHEMA "mq"
#define MQ_SERVER "mqstore" /* also the wrapper, and the extension */
#define MQ_DUMP_SCHEMA "mq_dump"
#define MQ_STATE_TABLE "state"
#define MQ_STAGED_TABLE "staged"
#define MQ_QUEUES_OPTION "queues"
#define MQ_DUMP_OPTION "dump"
#define MQ_DEFAULT_QUEUES 8

#endif

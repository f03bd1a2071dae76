/*
 * handler_renames.h
 *	  Keeping the names of handlers in step with their functions.
 */
#ifndef MQ_HANDLER_RENAMES_H
#define MQ_HANDLER_RENAMES_H

extern void mq_follow_rename(Oid catalog, Oid object);

#endif

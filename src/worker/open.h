/*
 * open.h
 *	  Creating the store, and opening it when the worker starts.
 */
#ifndef MQ_OPEN_H
#define MQ_OPEN_H

extern bool mq_open_store(bool asked);

#endif

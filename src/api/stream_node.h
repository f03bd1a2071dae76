/*
 * stream_node.h
 *	  A plan node that streams mq_messages() and mq_find_key() in FROM.
 */
#ifndef MQ_STREAM_NODE_H
#define MQ_STREAM_NODE_H

extern void mq_stream_install(void);

#endif

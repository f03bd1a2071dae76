/*
 * stream_node.h
 *	  A plan node that runs the functions of stream.h in FROM.
 */
#ifndef MQ_STREAM_NODE_H
#define MQ_STREAM_NODE_H

#include "nodes/nodes.h"

extern bool mq_is_pull(const Node *expression);
extern void mq_stream_install(void);

#endif

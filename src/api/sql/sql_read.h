/*
 * sql_read.h
 *	  mq_messages and mq_find_key.
 */
#ifndef MQ_SQL_READ_H
#define MQ_SQL_READ_H

#include "nodes/pathnodes.h"

#include "api/stream.h"

extern const MqStreamKind mq_messages_stream;
extern const MqStreamKind mq_find_key_stream;

extern double mq_messages_estimate(PlannerInfo *root, const FuncExpr *call);

#endif

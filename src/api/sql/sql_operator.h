/*
 * sql_operator.h
 *	  mq_peek and mq_retry.
 */
#ifndef MQ_SQL_OPERATOR_H
#define MQ_SQL_OPERATOR_H

#include "api/stream.h"

extern const MqStreamKind mq_peek_stream;

#endif

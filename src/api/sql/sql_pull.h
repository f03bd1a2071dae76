/*
 * sql_pull.h
 *	  mq_pull and mq_next.
 */
#ifndef MQ_SQL_PULL_H
#define MQ_SQL_PULL_H

#include "api/stream.h"

extern const MqStreamKind mq_pull_stream;
extern const MqStreamKind mq_next_stream;

#endif

/*
 * sql_pending.h
 *	  mq_pending and mq_dead_letters.
 */
#ifndef MQ_SQL_PENDING_H
#define MQ_SQL_PENDING_H

#include "api/stream.h"

/* The number of mq_pending's column due_at. */
#define MQ_DUE_AT_COLUMN 3

extern const MqStreamKind mq_pending_stream;
extern const MqStreamKind mq_dead_letters_stream;

#endif

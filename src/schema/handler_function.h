/*
 * handler_function.h
 *	  The function that a group's handler setting names, and who may choose it.
 */
#ifndef MQ_HANDLER_FUNCTION_H
#define MQ_HANDLER_FUNCTION_H

#include "schema/groups.h"

#define MQ_MAX_HANDLER_WORKERS 1024
#define MQ_MAX_HANDLER_BATCH 1000000

/* Bytes, with room for a schema, quotes and an argument list. */
#define MQ_MAX_HANDLER_NAME 1024

typedef struct MqHandlerFunction
{
	Oid function;
	Oid message_type;
	bool takes_array;
	const char *problem; /* why it cannot be called, or NULL */
} MqHandlerFunction;

extern Oid mq_message_type(void);
extern Oid mq_function_for_message(const char *name);
extern const char *mq_function_name(Oid function);
extern void mq_require_acting_as_owner(const MqGroupRow *row);
extern void mq_choose_handler(MqGroupRow *row, const char *name);
extern void mq_check_handler(const MqGroupRow *row);
extern MqHandlerFunction mq_find_handler(const MqGroupRow *row);

#endif

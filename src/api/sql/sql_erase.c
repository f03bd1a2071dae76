/*
 * sql_erase.c
 *	  mq_erase.
 */
#include "postgres.h"

#include "utils/snapmgr.h"

#include "backend/remove/erase_key.h"
#include "datum/args.h"
#include "schema/topics.h"

PG_FUNCTION_INFO_V1(mq_erase);

Datum
mq_erase(PG_FUNCTION_ARGS)
{
	int length;
	const char *key = mq_sought_key_arg(fcinfo, 1, &length);
	MqTopicRef topic;

	mq_open_topic(MQ_ARG(0), MQ_ACCESS_REMOVE, &topic);
	PG_RETURN_INT64(
		mq_remove_key(topic.store, key, length, GetActiveSnapshot()));
}

/*
 * finish.h
 *	  Finishing a topic's restore, once all its parts are in.
 */
#ifndef MQ_FINISH_H
#define MQ_FINISH_H

#include "dump/old_dumps.h"

extern const char *mq_awaited_part(Oid relation);
extern void mq_force_finish(Oid relation, bool discards);
extern void mq_try_to_finish(Oid relation, const MqLoadedRows *only_rows);

#endif

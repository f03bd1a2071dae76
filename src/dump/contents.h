/*
 * contents.h
 *	  Which topics and groups a dump of this database has.
 */
#ifndef MQ_CONTENTS_H
#define MQ_CONTENTS_H

#include "nodes/pg_list.h"
#include "utils/snapshot.h"

extern List *mq_dump_contents(Snapshot snapshot);

#endif

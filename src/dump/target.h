/*
 * target.h
 *	  What a statement of a dump is aimed at.
 */
#ifndef MQ_TARGET_H
#define MQ_TARGET_H

#include "catalog/objectaddress.h"

extern Oid mq_target_topic(const Node *statement);
extern bool mq_is_dump_drop(const Node *statement);
extern bool mq_may_drop_topic(Oid topic);
extern bool mq_lock_dropped(const Node *statement, ObjectAddress *object);

#endif

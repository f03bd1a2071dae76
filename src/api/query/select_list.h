/*
 * select_list.h
 *	  Moving a pull from a subquery's select list into its FROM.
 */
#ifndef MQ_SELECT_LIST_H
#define MQ_SELECT_LIST_H

#include "api/query/levels.h"

extern void mq_move_pull_to_from(const MqLevel *level);

#endif

/*
 * fdw_statistics.h
 *	  What the planner knows of the values in a topic's columns.
 */
#ifndef MQ_FDW_STATISTICS_H
#define MQ_FDW_STATISTICS_H

#include "datum/row.h"

extern void mq_fdw_install_statistics(void);
extern double mq_share_of_one_value(MqTopic *topic, MqColumn column);

#endif

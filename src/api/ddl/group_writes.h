/*
 * group_writes.h
 *	  Following the statements that write to mq_group_settings directly.
 */
#ifndef MQ_GROUP_WRITES_H
#define MQ_GROUP_WRITES_H

extern void mq_table_will_be_truncated(Oid relation);

#endif

/*
 * replaced.h
 *	  Noting a topic that a restore has replaced with an empty one.
 */
#ifndef MQ_REPLACED_H
#define MQ_REPLACED_H

#define MQ_REPLACED_REASON \
	"dropped the topic's messages, and restored none: They are the data of mq_dump.state, which --table, --schema and --schema-only leave out."

extern void mq_remember_dropped_topic(Oid relation);
extern void mq_note_if_replaced(Oid relation);

#endif

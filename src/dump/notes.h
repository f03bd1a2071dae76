/*
 * notes.h
 *	  Saying where a restore falls short.
 */
#ifndef MQ_NOTES_H
#define MQ_NOTES_H

#include "dump/item.h"

extern void mq_note_inexact_dump(Oid relation, const char *name,
								 const MqItem *item);
extern void mq_note_restore(Oid relation, const char *name,
							const char *problem, const char *detail);
extern void mq_note_skipped(const char *name, const char *reason);
extern void mq_check_item_count(const char *name, const MqItem *end,
								int64 count);

#endif

/*
 * undone_cursor.h
 *	  Keeping a cursor from giving rows whose pull has been rolled back.
 */
#ifndef MQ_UNDONE_CURSOR_H
#define MQ_UNDONE_CURSOR_H

#include "nodes/execnodes.h"

extern void mq_cursor_leases(EState *estate);
extern void mq_cursor_has_pulled_all(EState *estate, uint64 rows);
extern void mq_undone_cursor_install(void);

#endif

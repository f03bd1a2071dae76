/*
 * gate.h
 *	  Making sure that every checkpoint contains a mark.
 */
#ifndef MQ_GATE_H
#define MQ_GATE_H

#include "datatype/timestamp.h"

extern void mq_gate_close(void);
extern bool mq_gate_is_closed(void);
extern bool mq_gate_round(bool asked);
extern bool mq_gate_is_in_a_hurry(void);
extern bool mq_gate_has_rested(void);
extern void mq_gate_mark(void);
extern void mq_gate_leave(void);

#endif

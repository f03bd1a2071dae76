/*
 * turn.h
 *	  One process's turn with one group: its transactions, and their failures.
 */
#ifndef MQ_TURN_H
#define MQ_TURN_H

#include "handler/board.h"

/* These take the board's lock themselves. */
extern void mq_take_turn(MqSeat *seat);
extern void mq_turn_cut_short(MqSeat *seat, const char *error);

#endif

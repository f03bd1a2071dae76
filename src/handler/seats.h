/*
 * seats.h
 *	  The launcher's side of starting and stopping processes.
 */
#ifndef MQ_SEATS_H
#define MQ_SEATS_H

#include "handler/board.h"

/* These need the board's lock, exclusive. */
extern int mq_seats_tidy(void);
extern bool mq_seat_start(MqDuty *duty);
extern void mq_seat_retire(MqSeat *seat);

/* These must not have it. */
extern bool mq_database_is_locked(Oid database);
extern void mq_seats_make_way(void);

#endif

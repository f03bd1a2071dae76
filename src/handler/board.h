/*
 * board.h
 *	  What the launcher and the handlers' processes share.
 */
#ifndef MQ_BOARD_H
#define MQ_BOARD_H

#include "utils/uuid.h"

#include "shared/shared.h"
#include "shmem/tree.h"

/* A delivery that its own transaction could not settle. */
typedef struct MqLostCall
{
	pg_uuid_t id;
	int32 attempt;	 /* 0 for none */
	bool is_release; /* it was not the message's fault */
	char reason[MQ_ERROR_SIZE];
} MqLostCall;

/* A group that has a handler. */
typedef struct MqDuty
{
	MqBlock block;
	MqTreeLinks by_group;
	MqTreeLinks in_line;
	uint32 topic;
	uint64 group;
	Oid database;
	Oid relation;
	NameData name;
	uint64 settings_version;
	bool is_paused;
	bool is_gone; /* its last process frees it */

	/* As a process last found them in the catalog. */
	Oid owner;
	int32 workers;

	int32 running;
	TimestampTz wanted_at;	/* when it may have work; DT_NOEND for never */
	TimestampTz not_before; /* after a setback */
	TimestampTz ready_at;	/* its place in line; DT_NOEND for none */
	int32 setbacks;			/* in a row */
	int32 conflicts;		/* likewise */

	bool needs_care; /* a batch has failed, for a message not known */
	int64 careful;	 /* so many more attempts go on record first */
	MqLostCall lost;

	/* Since the server started. */
	int64 handled;
	int64 failed;
	char last_error[MQ_ERROR_SIZE];
	TimestampTz last_error_at;
} MqDuty;

/* A process, from its registration until it has exited. */
typedef struct MqSeat
{
	bool is_taken;
	bool is_leaving; /* it ends after this batch, or has */
	bool must_stop;	 /* now, since it is in the way of a command */
	uint32 generation;
	int pid; /* 0 before it has started, and after its exit */
	Latch *latch;
	Oid database;
	Oid owner;		  /* InvalidOid until its first turn */
	dsa_pointer duty; /* invalid while it is idle */
	TimestampTz taken_at;
	TimestampTz stopped_at;
} MqSeat;

typedef struct MqBoard
{
	LWLock lock; /* covers the rest, with all duties */
	MqTree duties;
	MqTree line;	   /* those that could use a process, by ready_at */
	bool is_contended; /* the first in line has none */
	bool follows_crash;
	MqSeat seats[FLEXIBLE_ARRAY_MEMBER]; /* max_worker_processes */
} MqBoard;

extern MqBoard *mq_board;

extern void mq_board_install(void);
extern void mq_wake_launcher(void);
extern void mq_note_message(char *place, const char *message);

/* These need the lock, exclusive to change anything. */
extern MqDuty *mq_duty_from(uint32 topic, uint64 group);
extern MqDuty *mq_duty_find(uint32 topic, uint64 group);
extern MqDuty *mq_duty_after(const MqDuty *duty);
extern MqDuty *mq_duty_add(uint32 topic, uint64 group);
extern void mq_duty_drop(MqDuty *duty);
extern void mq_duty_line_up(MqDuty *duty);
extern void mq_duty_set_back(MqDuty *duty);
extern void mq_duty_note_error(MqDuty *duty, const char *message);
extern MqDuty *mq_next_in_line(const MqDuty *duty);

extern void mq_seat_assign(MqSeat *seat, MqDuty *duty);
extern void mq_seat_relieve(MqSeat *seat, TimestampTz wanted_at);

#define mq_foreach_seat(seat) \
	for (MqSeat * (seat) = mq_board->seats; \
		 (seat) < mq_board->seats + max_worker_processes; (seat)++)

#endif

/*
 * worker.h
 *	  The background worker and its jobs.
 *
 * A job does one bounded slice of its work and returns true if there is no
 * more for now.  It may fail at any point with an ERROR, and is then started
 * again later.  "asked" says that a backend is waiting for it.
 */
#ifndef MQ_WORKER_H
#define MQ_WORKER_H

#include "access/transam.h"
#include "nodes/pg_list.h"

#include "log/fate.h"
#include "log/topic.h"

/* A job appends about this much at a time. */
#define MQ_BATCH_BYTES (256 * 1024)

/* worker.c */
extern void mq_worker_register(void);
extern PGDLLEXPORT void mq_worker_main(Datum argument);
extern MqJudge mq_worker_judge(void);

/* gate.c */
extern void mq_gate_close(void);
extern bool mq_gate_is_closed(void);
extern bool mq_gate_round(bool asked);
extern bool mq_gate_is_in_a_hurry(TimestampTz now);
extern void mq_gate_mark(void);
extern void mq_gate_leave(void);

/* open.c */
extern bool mq_open_store(bool asked);

/* space.c */
extern bool mq_make_room(bool asked);
extern void mq_make_own_room(void);
extern bool mq_may_release_messages(void);
extern void mq_serve_room_meanwhile(void);
extern void mq_release_ballast(void);
extern bool mq_measure_space(bool asked);

/* write_back.c */
extern bool mq_write_back(bool asked);
extern bool mq_write_back_for_mark(void);

/* append.c */
extern void mq_worker_append(StringInfo records);
extern void mq_worker_append_ops(StringInfo ops);

/* verdict.c */
extern bool mq_decide(bool asked);
extern bool mq_settle_new_topics(bool asked);

/* timers.c */
extern bool mq_fire_timers(bool asked);
extern TimestampTz mq_next_timer(void);
extern void mq_timers_reset(void);
extern void mq_timers_note_stale(int64 count);
extern void mq_add_successor(StringInfo records, const MqRecord *source,
							 bool delayed);

/* prepared.c */
extern bool mq_finish_prepared(bool asked);
extern void mq_prepared_reset(void);

/* retention.c */
extern bool mq_expire_files(bool asked);
extern void mq_expire_entries(MqTopic *topic, int queue, uint64 position);

/* carry.c */
typedef enum MqCarried
{
	MQ_CARRIED_ALL,
	MQ_CARRIED_SOME,
	MQ_CARRY_BLOCKED
} MqCarried;

extern MqCarried mq_carry_forward(uint64 position);

/* rebuild.c */
extern bool mq_rebuild_queues(void);
extern bool mq_rebuild_store(bool asked);
extern bool mq_rebuild_is_running(void);

#endif

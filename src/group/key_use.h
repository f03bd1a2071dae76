/*
 * key_use.h
 *	  How much of its limits each of a group's keys is using.
 *
 * Every function needs the group's lock, exclusive to change anything.
 */
#ifndef MQ_KEY_USE_H
#define MQ_KEY_USE_H

#include "shmem/tree.h"

/* What is owed to a rate: see pending/flow.c. */
typedef struct MqDebt
{
	int64 paid_at;
	int64 grew_at;
} MqDebt;

/* Times, also a debt's, are nanoseconds of mq_instant(). */
typedef struct MqKeyUse
{
	MqBlock block;
	MqTreeLinks by_hash;
	MqTreeLinks by_timer;
	uint64 hash;
	int32 out;		/* its messages that are leased, or in an open pull */
	MqDebt debt;	/* to rate_per_key */
	int64 timer_at; /* when it may go again, or else paid_at; 0 after that */
} MqKeyUse;

typedef struct MqKeyUses
{
	MqTree by_hash;
	MqTree by_timer;
	MqCharge charge;
} MqKeyUses;

extern MqKeyUse *mq_key_use(const MqKeyUses *uses, uint64 hash);
extern MqKeyUse *mq_key_use_enter(MqKeyUses *uses, uint64 hash);
extern void mq_key_use_set_timer(MqKeyUses *uses, MqKeyUse *use, int64 time);
extern MqKeyUse *mq_key_use_next_timer(const MqKeyUses *uses);
extern void mq_key_use_free_if_idle(MqKeyUses *uses, MqKeyUse *use);
extern bool mq_key_uses_free(MqKeyUses *uses, int *budget);

#endif

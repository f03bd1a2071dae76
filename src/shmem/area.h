/*
 * area.h
 *	  The shared memory that callers can grow, and its budget.
 */
#ifndef MQ_AREA_H
#define MQ_AREA_H

#include "utils/dsa.h"

/* What memory is for.  Each has a limit within mqstore.shared_memory. */
typedef enum MqShare
{
	MQ_SHARE_TOPICS,	/* with their queues and groups */
	MQ_SHARE_CONSUMERS, /* of broadcast groups */
	MQ_SHARE_PENDING,
	MQ_SHARE_REMOVALS, /* until their verdicts */
	MQ_SHARE_IDS,	   /* that transactions have reserved */
	MQ_SHARE_FILTERS,  /* of ids */
	MQ_SHARES
} MqShare;

/*
 * Whether an allocation may be refused for the budget.  One for a change that
 * is already in the WAL may not.
 */
typedef enum MqNeed
{
	MQ_MAY_REFUSE,
	MQ_IS_LOGGED
} MqNeed;

/* The first member of whatever is allocated here. */
typedef struct MqBlock
{
	dsa_pointer self;
} MqBlock;

/* What the topics of one role in one database hold. */
typedef struct MqAccount
{
	Oid database;
	Oid owner;
	uint64 bytes; /* 0 if the account is free */
} MqAccount;

/* Account 0 is shared by unknown owners, and those who found none free. */
#define MQ_ACCOUNTS 1024

/*
 * The part of an account that one structure has.  Only area.c changes "bytes".
 */
typedef struct MqCharge
{
	int account;
	uint64 bytes;
} MqCharge;

extern dsa_area *mq_area;

/* The part of the area that lies in the server's main segment. */
extern char *mq_area_base;
extern Size mq_area_bytes;

extern Size mq_area_size(void);
extern void mq_area_start(void *place, bool exists, int tranche);
extern void mq_area_attach(void);

extern void *mq_area_allocate(MqShare share, size_t size, MqNeed need);
extern void *mq_area_try_allocate(MqShare share, size_t size);
extern void mq_area_free(MqShare share, void *block, size_t size);

extern uint64 mq_area_cost(size_t size);
extern bool mq_area_has_room(MqShare share, uint64 bytes);
extern void mq_area_reserve(MqCharge *charge, Oid database, Oid owner,
							uint64 bytes);
extern void mq_area_unreserve(MqCharge *charge);

/* The same, also counted against an owner's account. */
extern void *mq_area_allocate_for(MqCharge *charge, MqShare share, size_t size,
								  MqNeed need);
extern void *mq_area_try_allocate_for(MqCharge *charge, MqShare share,
									  size_t size);
extern void mq_area_free_for(MqCharge *charge, MqShare share, void *block,
							 size_t size);
extern bool mq_area_has_room_for(const MqCharge *charge, MqShare share,
								 uint64 bytes);
extern void mq_charge_assign(MqCharge *charge, Oid database, Oid owner);
extern void mq_charge_move(MqCharge *charge, int account);
extern void mq_area_accounts(MqAccount copy[MQ_ACCOUNTS]);

extern uint64 mq_area_used(MqShare share);
extern uint64 mq_area_budget(void);

/*
 * NULL for InvalidDsaPointer.  A pointer into the first segment is an offset,
 * which spares every step down a tree a call.
 */
static inline void *
mq_area_address(dsa_pointer pointer)
{
	if (unlikely(!DsaPointerIsValid(pointer) || pointer >= mq_area_bytes))
		return dsa_get_address(mq_area, pointer);
	Assert(mq_area_base + pointer == dsa_get_address(mq_area, pointer));
	return mq_area_base + pointer;
}

#endif

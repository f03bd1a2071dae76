/*
 * area.c
 *	  The shared memory that callers can grow, and its budget.
 *
 * A backend draws on the budget before it logs anything, and is refused past
 * it.  The writer, which has to apply what is logged, is never refused.
 *
 * The last part of the budget is kept for owners who hold little, so that one
 * who takes all it can is refused while the others go on.
 *
 * The area lies in the server's main segment and is larger than the budget, so
 * what fitted once fits after every restart, and /dev/shm is left to parallel
 * queries.  It grows into dynamic segments only for a store that was filled
 * under a higher budget, or under none.
 */
#include "postgres.h"

#include <sys/stat.h>

#include "port/pg_bitutils.h"
#include "storage/ipc.h"
#include "storage/spin.h"
#include "utils/memutils.h"

#include "fault.h"
#include "settings.h"
#include "shmem/area.h"
#include "store/layout.h"

/* The allocator keeps a partly used block for each size. */
#define SLACK_BYTES (4 * MQ_MEGABYTE)

/* Topics and consumers are in every MARK, which is one WAL record. */
#define MAX_MARKED_BYTES (512 * MQ_MEGABYTE)

/*
 * The highest ratio of a structure's memory to its bytes in the checkpoint
 * file.  A topic that is just over two pages has it.
 */
#define IMAGE_FACTOR 8

#define PAGE_BYTES 4096
#define LARGEST_SMALL_BYTES 8192

typedef struct Budget
{
	slock_t mutex;
	uint64 used[MQ_SHARES];
	MqAccount accounts[MQ_ACCOUNTS];
} Budget;

dsa_area *mq_area;
char *mq_area_base;
Size mq_area_bytes;

static Budget *budget;

uint64
mq_area_budget(void)
{
	return mq_shared_memory_mb * MQ_MEGABYTE;
}

/*
 * The size of the area, fixed by the first call, in the postmaster.  It leaves
 * room to load the checkpoint file even if the budget has been lowered.
 */
Size
mq_area_size(void)
{
	if (mq_area_bytes == 0)
	{
		uint64 bytes = mq_area_budget();
		struct stat st;

		if (stat(MQ_CHECKPOINT_FILE, &st) == 0)
			bytes = Max(bytes,
						IMAGE_FACTOR * Min((uint64) st.st_size, MaxAllocSize));
		mq_area_bytes = TYPEALIGN(PAGE_BYTES,
								  bytes + bytes / 16 + SLACK_BYTES);
	}
	return CACHELINEALIGN(sizeof(Budget)) + mq_area_bytes;
}

void
mq_area_start(void *place, bool exists, int tranche)
{
	dsa_area *area;

	budget = place;
	mq_area_base = (char *) place + CACHELINEALIGN(sizeof(Budget));
	if (exists)
		return;
	memset(budget, 0, sizeof(Budget));
	SpinLockInit(&budget->mutex);
	area = dsa_create_in_place(mq_area_base, mq_area_bytes, tranche, NULL);
	dsa_set_size_limit(area, mq_area_bytes);
	dsa_pin(area);
	dsa_detach(area);
}

void
mq_area_attach(void)
{
	MemoryContext caller;
	dsa_area *area;

	if (mq_area)
		return;
	caller = MemoryContextSwitchTo(TopMemoryContext);
	area = dsa_attach_in_place(mq_area_base, NULL);
	dsa_pin_mapping(area);
	MemoryContextSwitchTo(caller);
	on_shmem_exit(dsa_on_shmem_exit_release_in_place,
				  PointerGetDatum(mq_area_base));
	mq_area = area;
}

/*
 * What an allocation really takes.  dsa.c rounds a small size up to one of
 * four classes in each doubling, and a large one to whole pages.
 */
uint64
mq_area_cost(size_t size)
{
	if (size > LARGEST_SMALL_BYTES)
		return TYPEALIGN64(PAGE_BYTES, size);
	return TYPEALIGN64(pg_nextpower2_32(Max(size, 64)) / 8, size);
}

/* Which limit so many more bytes would break, or NULL.  Needs the mutex. */
static const char *
broken_limit(const MqCharge *charge, MqShare share, uint64 bytes)
{
	uint64 total = mq_area_budget();
	uint64 topics = budget->used[MQ_SHARE_TOPICS];
	uint64 consumers = budget->used[MQ_SHARE_CONSUMERS];
	uint64 ids = budget->used[MQ_SHARE_IDS];
	uint64 removals = budget->used[MQ_SHARE_REMOVALS];
	uint64 filters = budget->used[MQ_SHARE_FILTERS];
	uint64 all = topics + consumers + ids + removals + filters +
				 budget->used[MQ_SHARE_PENDING];

	if (all + bytes > total)
		return "All of it is in use.";
	if ((share == MQ_SHARE_TOPICS || share == MQ_SHARE_CONSUMERS) &&
		topics + consumers + bytes > MAX_MARKED_BYTES)
		return "Topics, groups and broadcast consumers may take 512 MB of it together.";

	/*
	 * An owner who holds little is exempt from the limits below.  "Little"
	 * shrinks with the free memory, so that some always remains for the next
	 * such owner.
	 */
	if (charge && charge->account != 0 &&
		budget->accounts[charge->account].bytes + bytes <=
			Min(total / 4, 4 * (total - all - bytes)))
		return NULL;
	if (share == MQ_SHARE_CONSUMERS && consumers + bytes > total / 4)
		return "Broadcast consumers may take a quarter of it.";
	if (share == MQ_SHARE_IDS && ids + bytes > total / 8)
		return "Reserved ids may take an eighth of it.";
	if (share == MQ_SHARE_FILTERS && filters + bytes > total / 8)
		return "Id filters may take an eighth of it.";
	if (share == MQ_SHARE_REMOVALS && removals + bytes > total / 2)
		return "Removals that have yet to commit may take half of it.";

	/* A store that is full of dead letters can still remove some. */
	if (share == MQ_SHARE_REMOVALS && removals + bytes <= total / 16)
		return NULL;
	if (share != MQ_SHARE_TOPICS && all + bytes > total - total / 8)
		return "Its last eighth is kept for topics and groups, and for owners who hold little.";
	if (charge &&
		(all + bytes > total - total / 16 ||
		 ((share == MQ_SHARE_TOPICS || share == MQ_SHARE_CONSUMERS) &&
		  topics + consumers + bytes > MAX_MARKED_BYTES / 16 * 15)))
		return "Its last sixteenth is kept for owners who hold little.";
	return NULL;
}

static void
refuse(MqShare share, const char *limit)
{
	static const struct
	{
		const char *what;
		const char *remedy;
	} words[MQ_SHARES] = {
		{"topic or group", "Drop topics or groups"},
		{"broadcast consumer",
		 "Forget consumers that are gone with mq_drop_consumer()"},
		{"pending message",
		 "Acknowledge leases with mq_ack(), remove dead letters with mq_discard()"},
		{"removal", "Remove fewer messages in one transaction"},
	};

	Assert(words[share].what != NULL);
	ereport(
		ERROR,
		(errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
		 errmsg("mqstore.shared_memory (%d MB) has no room for another %s",
				mq_shared_memory_mb, words[share].what),
		 errdetail_internal("%s", limit),
		 errhint(
			 "%s, or raise mqstore.shared_memory and restart the server. The views mq_status and mq_memory show what it holds, and for whom.",
			 words[share].remedy)));
}

/* Needs the mutex.  Here and below, the charge may be NULL. */
static void
add_bytes(MqCharge *charge, MqShare share, int64 bytes)
{
	budget->used[share] += bytes;
	if (!charge)
		return;
	charge->bytes += bytes;
	budget->accounts[charge->account].bytes += bytes;
}

/* Returns the limit that forbids it, or NULL. */
static const char *
try_debit(MqCharge *charge, MqShare share, uint64 bytes, MqNeed need)
{
	const char *limit;

	SpinLockAcquire(&budget->mutex);
	limit = need == MQ_MAY_REFUSE ? broken_limit(charge, share, bytes) : NULL;
	if (!limit)
		add_bytes(charge, share, bytes);
	SpinLockRelease(&budget->mutex);
	return limit;
}

static void
debit(MqCharge *charge, MqShare share, uint64 bytes, MqNeed need)
{
	const char *limit = try_debit(charge, share, bytes, need);

	if (limit)
		refuse(share, limit);
}

static void
credit(MqCharge *charge, MqShare share, uint64 bytes)
{
	SpinLockAcquire(&budget->mutex);
	Assert(budget->used[share] >= bytes &&
		   (!charge || charge->bytes >= bytes));
	add_bytes(charge, share, -(int64) bytes);
	SpinLockRelease(&budget->mutex);
}

bool
mq_area_has_room_for(const MqCharge *charge, MqShare share, uint64 bytes)
{
	bool has_room;

	SpinLockAcquire(&budget->mutex);
	has_room = broken_limit(charge, share, bytes) == NULL;
	SpinLockRelease(&budget->mutex);
	return has_room;
}

bool
mq_area_has_room(MqShare share, uint64 bytes)
{
	return mq_area_has_room_for(NULL, share, bytes);
}

/*
 * Find an owner's account, or choose a free one; 0 if all are in use.  The
 * caller holds the mutex, and must charge the account before releasing it,
 * since one without bytes counts as free.
 */
static int
account_of(Oid database, Oid owner)
{
	int unused = 0;

	for (int i = MQ_ACCOUNTS - 1; i > 0; i--)
	{
		const MqAccount *account = &budget->accounts[i];

		if (account->bytes == 0)
			unused = i;
		else if (account->database == database && account->owner == owner)
			return i;
	}
	if (unused != 0)
		budget->accounts[unused] = (MqAccount){database, owner, 0};
	return unused;
}

static void
move_charge(MqCharge *charge, int account)
{
	budget->accounts[charge->account].bytes -= charge->bytes;
	budget->accounts[account].bytes += charge->bytes;
	charge->account = account;
}

/* Put a charge, which has some bytes, on an owner's account. */
void
mq_charge_assign(MqCharge *charge, Oid database, Oid owner)
{
	SpinLockAcquire(&budget->mutex);
	move_charge(charge, account_of(database, owner));
	SpinLockRelease(&budget->mutex);
}

/* The same for an account that another charge keeps in use. */
void
mq_charge_move(MqCharge *charge, int account)
{
	SpinLockAcquire(&budget->mutex);
	move_charge(charge, account);
	SpinLockRelease(&budget->mutex);
}

void
mq_area_accounts(MqAccount copy[MQ_ACCOUNTS])
{
	SpinLockAcquire(&budget->mutex);
	memcpy(copy, budget->accounts, sizeof(budget->accounts));
	SpinLockRelease(&budget->mutex);
}

/* Take from the budget for a topic that the writer will allocate, or refuse. */
void
mq_area_reserve(MqCharge *charge, Oid database, Oid owner, uint64 bytes)
{
	const char *limit;

	SpinLockAcquire(&budget->mutex);
	*charge = (MqCharge){account_of(database, owner), 0};
	limit = broken_limit(charge, MQ_SHARE_TOPICS, bytes);
	if (!limit)
		add_bytes(charge, MQ_SHARE_TOPICS, bytes);
	SpinLockRelease(&budget->mutex);
	if (limit)
		refuse(MQ_SHARE_TOPICS, limit);
}

void
mq_area_unreserve(MqCharge *charge)
{
	credit(charge, MQ_SHARE_TOPICS, charge->bytes);
}

uint64
mq_area_used(MqShare share)
{
	uint64 bytes;

	SpinLockAcquire(&budget->mutex);
	bytes = budget->used[share];
	SpinLockRelease(&budget->mutex);
	return bytes;
}

static void
explain_overflow(void *argument)
{
	(void) argument;
	errcontext(
		"keeping more than fits in mqstore.shared_memory (%d MB), which should be raised",
		mq_shared_memory_mb);
}

/*
 * Allocate in a dynamic segment, when the main one has no room.  After an
 * ERROR the size limit stays lifted until the next success.  That does no
 * harm: a store that gets here is over its budget, which holds backends back.
 */
static dsa_pointer
allocate_beyond(size_t size)
{
	ErrorContextCallback context = {error_context_stack, explain_overflow,
									NULL};
	dsa_pointer pointer;

	error_context_stack = &context;
	MQ_FAULT("area_overflow");
	dsa_set_size_limit(mq_area, SIZE_MAX);
	pointer = dsa_allocate0(mq_area, size);
	dsa_set_size_limit(mq_area, mq_area_bytes);
	error_context_stack = context.previous;
	return pointer;
}

static dsa_pointer
allocate_within(size_t size)
{
	Assert(size >= sizeof(MqBlock));
	return dsa_allocate_extended(mq_area, size,
								 DSA_ALLOC_NO_OOM | DSA_ALLOC_ZERO);
}

static void *
block_at(dsa_pointer pointer)
{
	MqBlock *block = mq_area_address(pointer);

	block->self = pointer;
	return block;
}

/*
 * Allocate a zeroed block, and count it against the budget and the charge.
 * MQ_MAY_REFUSE raises an ERROR past the budget; MQ_IS_LOGGED goes beyond it.
 */
void *
mq_area_allocate_for(MqCharge *charge, MqShare share, size_t size, MqNeed need)
{
	dsa_pointer pointer;

	if (need == MQ_MAY_REFUSE)
		debit(charge, share, mq_area_cost(size), need);
	pointer = allocate_within(size);
	if (!DsaPointerIsValid(pointer) && need == MQ_MAY_REFUSE)
	{
		credit(charge, share, mq_area_cost(size));
		refuse(share, "What is free of it is in pieces that are too small.");
	}
	if (!DsaPointerIsValid(pointer))
		pointer = allocate_beyond(size);
	if (need == MQ_IS_LOGGED)
		debit(charge, share, mq_area_cost(size), need);
	return block_at(pointer);
}

/* On nobody's account, for what is small or need not be refused. */
void *
mq_area_allocate(MqShare share, size_t size, MqNeed need)
{
	return mq_area_allocate_for(NULL, share, size, need);
}

/* The same for a caller who can do without: NULL in place of a refusal. */
void *
mq_area_try_allocate_for(MqCharge *charge, MqShare share, size_t size)
{
	dsa_pointer pointer;

	if (try_debit(charge, share, mq_area_cost(size), MQ_MAY_REFUSE))
		return NULL;
	pointer = allocate_within(size);
	if (DsaPointerIsValid(pointer))
		return block_at(pointer);
	credit(charge, share, mq_area_cost(size));
	return NULL;
}

void *
mq_area_try_allocate(MqShare share, size_t size)
{
	return mq_area_try_allocate_for(NULL, share, size);
}

/* Cannot fail.  The charge may lie in the block. */
void
mq_area_free_for(MqCharge *charge, MqShare share, void *block, size_t size)
{
	credit(charge, share, mq_area_cost(size));
	dsa_free(mq_area, ((MqBlock *) block)->self);
}

void
mq_area_free(MqShare share, void *block, size_t size)
{
	mq_area_free_for(NULL, share, block, size);
}

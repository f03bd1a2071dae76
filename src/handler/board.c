/*
 * board.c
 *	  What the launcher and the handlers' processes share.
 *
 * None of it is logged.  After a start the launcher makes the duties again
 * from the groups' flags, and a standby has none.  Duties draw on the budget,
 * as their groups do.
 */
#include "postgres.h"

#include "common/controldata_utils.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "storage/ipc.h"
#include "storage/shmem.h"
#include "utils/timestamp.h"

#include "handler/board.h"

#define FIRST_SETBACK_MS 25
#define MAX_DOUBLINGS 7

MqBoard *mq_board;

static shmem_request_hook_type next_request_hook;
static shmem_startup_hook_type next_startup_hook;

static Size
board_size(void)
{
	return offsetof(MqBoard, seats) + max_worker_processes * sizeof(MqSeat);
}

static void
request_memory(void)
{
	if (next_request_hook)
		next_request_hook();
	RequestAddinShmemSpace(board_size());
}

/* Also true on a standby, whose primary a handler may have brought down. */
static bool
follows_crash(void)
{
	bool is_sound;
	ControlFileData *control = get_controlfile(DataDir, &is_sound);
	bool was_clean = is_sound && control->state == DB_SHUTDOWNED;

	pfree(control);
	return !was_clean;
}

static void
start_memory(void)
{
	bool found;

	if (next_startup_hook)
		next_startup_hook();
	LWLockAcquire(AddinShmemInitLock, LW_EXCLUSIVE);
	mq_board = ShmemInitStruct("mqstore handlers", board_size(), &found);
	if (!found)
	{
		memset(mq_board, 0, board_size());
		LWLockInitialize(&mq_board->lock, mq_shared->tranche);
		mq_board->follows_crash = follows_crash();
	}
	LWLockRelease(AddinShmemInitLock);
}

/* After mq_shared_install(). */
void
mq_board_install(void)
{
	next_request_hook = shmem_request_hook;
	shmem_request_hook = request_memory;
	next_startup_hook = shmem_startup_hook;
	shmem_startup_hook = start_memory;
}

void
mq_wake_launcher(void)
{
	Latch *latch = mq_shared->notifications.launcher;

	if (latch)
		SetLatch(latch);
}

static int
compare_groups(const void *a, const void *b)
{
	const MqDuty *left = a;
	const MqDuty *right = b;

	if (left->topic != right->topic)
		return MQ_COMPARE(left->topic, right->topic);
	return MQ_COMPARE(left->group, right->group);
}

static int
compare_times(const void *a, const void *b)
{
	return MQ_COMPARE(((const MqDuty *) a)->ready_at,
					  ((const MqDuty *) b)->ready_at);
}

static const MqTreeOrder by_group = {offsetof(MqDuty, by_group),
									 compare_groups};
static const MqTreeOrder by_time = {offsetof(MqDuty, in_line), compare_times};

/* That one, or else the next; NULL if there is none. */
MqDuty *
mq_duty_from(uint32 topic, uint64 group)
{
	MqDuty probe = {.topic = topic, .group = group};

	Assert(LWLockHeldByMe(&mq_board->lock));
	return mq_tree_first_from(mq_board->duties, &by_group, &probe);
}

MqDuty *
mq_duty_find(uint32 topic, uint64 group)
{
	MqDuty *duty = mq_duty_from(topic, group);

	return duty && duty->topic == topic && duty->group == group ? duty : NULL;
}

MqDuty *
mq_duty_after(const MqDuty *duty)
{
	return mq_tree_next(mq_board->duties, &by_group, duty);
}

/* NULL if the budget has no room for it. */
MqDuty *
mq_duty_add(uint32 topic, uint64 group)
{
	MqDuty *duty = mq_area_try_allocate(MQ_SHARE_TOPICS, sizeof(MqDuty));

	if (!duty)
		return NULL;
	*duty = (MqDuty){.block = duty->block,
					 .topic = topic,
					 .group = group,
					 .workers = 1,
					 .wanted_at = DT_NOEND,
					 .ready_at = DT_NOEND};
	mq_tree_insert(&mq_board->duties, &by_group, duty);
	return duty;
}

static void
free_if_done(MqDuty *duty)
{
	if (duty->is_gone && duty->running == 0)
		mq_area_free(MQ_SHARE_TOPICS, duty, sizeof(MqDuty));
}

void
mq_duty_drop(MqDuty *duty)
{
	duty->is_gone = true;
	mq_duty_line_up(duty);
	mq_tree_remove(&mq_board->duties, &by_group, duty);
	free_if_done(duty);
}

/* After any change to what decides whether and when it can use a process. */
void
mq_duty_line_up(MqDuty *duty)
{
	TimestampTz ready_at = duty->is_gone || duty->is_paused ||
								   duty->running >= duty->workers ?
							   DT_NOEND :
							   Max(duty->wanted_at, duty->not_before);

	Assert(LWLockHeldByMeInMode(&mq_board->lock, LW_EXCLUSIVE));
	if (ready_at == duty->ready_at)
		return;
	if (duty->ready_at != DT_NOEND)
		mq_tree_remove(&mq_board->line, &by_time, duty);
	duty->ready_at = ready_at;
	if (ready_at != DT_NOEND)
		mq_tree_insert(&mq_board->line, &by_time, duty);
}

/* Its turn came to nothing: wait twice as long as the last time, up to 3.2 s. */
void
mq_duty_set_back(MqDuty *duty)
{
	duty->not_before = TimestampTzPlusMilliseconds(GetCurrentTimestamp(),
												   FIRST_SETBACK_MS
													   << duty->setbacks);
	duty->setbacks = Min(duty->setbacks + 1, MAX_DOUBLINGS);
}

/* Into MQ_ERROR_SIZE bytes. */
void
mq_note_message(char *place, const char *message)
{
	strlcpy(place, message,
			pg_mbcliplen(message, strlen(message), MQ_ERROR_SIZE - 1) + 1);
}

void
mq_duty_note_error(MqDuty *duty, const char *message)
{
	mq_note_message(duty->last_error, message);
	duty->last_error_at = GetCurrentTimestamp();
}

/* The first for NULL. */
MqDuty *
mq_next_in_line(const MqDuty *duty)
{
	static const MqDuty before_all = {.ready_at = DT_NOBEGIN};

	return mq_tree_next(mq_board->line, &by_time, duty ? duty : &before_all);
}

void
mq_seat_assign(MqSeat *seat, MqDuty *duty)
{
	Assert(seat->is_taken && !DsaPointerIsValid(seat->duty));
	seat->duty = duty->block.self;
	duty->running++;
	duty->wanted_at = DT_NOEND;
	mq_duty_line_up(duty);
	if (seat->latch)
		SetLatch(seat->latch);
}

/* End its turn, if it has one.  The duty goes to the end of the line. */
void
mq_seat_relieve(MqSeat *seat, TimestampTz wanted_at)
{
	MqDuty *duty = mq_area_address(seat->duty);
	TimestampTz now = GetCurrentTimestamp();

	if (!duty)
		return;
	seat->duty = InvalidDsaPointer;
	duty->running--;
	duty->wanted_at = Max(Min(duty->wanted_at, wanted_at), now);
	mq_duty_line_up(duty);
	free_if_done(duty);
}

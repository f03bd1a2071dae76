/*
 * store_clock.c
 *	  The time that records are stamped with, and the steps back that it took.
 *
 * A stamp is the wall clock's time.  When the clock is set back a little, the
 * stamps stand still until it has caught up.  When it is set back further,
 * they fall with it, and the step is remembered for retention's sake.  Nobody
 * can tell whether the clock was wrong before the step or after it, so we take
 * the lower age in both cases, and nothing expires early:
 *
 * - What was stored before the step may be stamped in the future.  It is at
 *	 least as old as the time that the worker has run since.
 * - What was stored after it may be stamped too early.  That matters once the
 *	 clock has passed its old high mark, perhaps by a jump.  It then counts as
 *	 younger by the step, but as no younger than that moment.
 *
 * Redo finds the steps again in the stamps, so only the image has to hold them.
 *
 * A step forward counts as time that has passed, but not where that would cost
 * unread messages.  For that, the clock is noted after each day that the worker
 * has run.  A crash forgets the time since the last mark, which is safe too.
 */
#include "postgres.h"

#include "utils/timestamp.h"

#include "clock.h"
#include "shared/store_clock.h"

/* The stamps stand still for a step back of up to so much. */
#define SMALL_STEP_US (3 * USECS_PER_SEC)

/*
 * A clock that is further back was reset while the machine was off, for a time
 * that nothing records.  So the size of the step says nothing.
 */
#define RESET_US (1000 * USECS_PER_DAY)

/* With no room, the smallest is forgotten, since it can do the least harm. */
static void
add_step(MqClockStep step)
{
	MqClockSteps *steps = &mq_shared->clock_steps;

	SpinLockAcquire(&mq_shared->mutex);
	if (steps->count == MQ_MAX_CLOCK_STEPS)
	{
		int smallest = 0;

		for (int i = 1; i < steps->count; i++)
			if (steps->items[i].amount < steps->items[smallest].amount)
				smallest = i;

		/* The new step ends those that it has ended; see mq_step_cutoff(). */
		for (int i = 0; i < smallest; i++)
			if (steps->items[i].passed_at != 0 &&
				steps->items[smallest].high >= steps->items[i].high)
				steps->items[i].high = Min(steps->items[i].high, step.high);
		for (steps->count--; smallest < steps->count; smallest++)
			steps->items[smallest] = steps->items[smallest + 1];
	}
	steps->items[steps->count++] = step;
	SpinLockRelease(&mq_shared->mutex);
}

/*
 * Note which steps the clock has caught up with, and copy all if asked.  One
 * jump forward can undo several, whose errors have added up.
 */
static void
pass_steps(TimestampTz now, MqClockSteps *copy)
{
	MqClockSteps *steps = &mq_shared->clock_steps;
	int64 sum = 0;

	SpinLockAcquire(&mq_shared->mutex);
	for (int i = 0; i < steps->count; i++)
	{
		MqClockStep *step = &steps->items[i];

		if (step->passed_at != 0 || now < step->high)
			continue;
		sum = step->amount = Min(sum + step->amount, RESET_US);
		step->passed_at = now;
	}
	if (copy)
		*copy = *steps;
	SpinLockRelease(&mq_shared->mutex);
}

static void
set_time(TimestampTz time, uint64 position)
{
	TimestampTz last = mq_shared->last_stored_at;

	if (time < last)
		add_step((MqClockStep){.position = position,
							   .high = last,
							   .amount = Min(last - time, RESET_US)});
	else if (time > last + SMALL_STEP_US)
		pass_steps(time, NULL);
	mq_shared->last_stored_at = time;
}

/*
 * The stamp for the records from a position on.  The caller has read the clock,
 * and then taken the append lock.
 */
TimestampTz
mq_clock_stamp(TimestampTz now, uint64 position)
{
	TimestampTz last = mq_shared->last_stored_at;

	Assert(LWLockHeldByMeInMode(&mq_shared->append_lock, LW_EXCLUSIVE));

	/* The caller may just have waited long for the lock, so look again. */
	if (unlikely(now < last - SMALL_STEP_US))
		now = GetCurrentTimestamp();
	if (now > last || now < last - SMALL_STEP_US)
		set_time(now, position);
	return mq_shared->last_stored_at;
}

/* For the first record of each APPEND. */
void
mq_clock_redo(const MqRecord *record)
{
	if (record->flags & MQ_RESTORED)
		return;
	set_time(record->stored_at, record->position);
	pass_steps(record->stored_at, NULL);
}

/*
 * Some records before a position were stamped in the future by another clock.
 */
void
mq_clock_note_future(uint64 position)
{
	add_step((MqClockStep){.position = position});
}

static void
count_running_time(int64 elapsed, TimestampTz now)
{
	MqRunningDays days = mq_shared->running_days;

	for (days.today += elapsed; days.today >= USECS_PER_DAY;)
	{
		days.today -= USECS_PER_DAY;
		memmove(days.ended_at, days.ended_at + 1,
				MQ_RUNNING_DAYS * sizeof(TimestampTz));
		days.ended_at[MQ_RUNNING_DAYS] = now - days.today;
	}
	SpinLockAcquire(&mq_shared->mutex);
	mq_shared->running_days = days;
	SpinLockRelease(&mq_shared->mutex);
}

/* A job.  It notices a step on a quiet store too, and counts the time since. */
bool
mq_watch_clock(bool asked)
{
	static MqInstant looked_at;
	MqClockSteps *steps = &mq_shared->clock_steps;
	MqInstant instant = mq_instant();
	TimestampTz now;

	(void) asked;
	LWLockAcquire(&mq_shared->append_lock, LW_EXCLUSIVE);
	now = mq_clock_stamp(GetCurrentTimestamp(), mq_get(&mq_shared->reserved));
	LWLockRelease(&mq_shared->append_lock);
	pass_steps(now, NULL);

	/* A new step has not been there for all of that time. */
	SpinLockAcquire(&mq_shared->mutex);
	for (int i = 0; looked_at != 0 && i < steps->count; i++)
		steps->items[i].age += steps->items[i].age == 0 ? 1 :
														  instant - looked_at;
	SpinLockRelease(&mq_shared->mutex);
	if (looked_at != 0)
		count_running_time(instant - looked_at, now);
	looked_at = instant;
	return true;
}

/*
 * On a primary.  No step that "now" has passed is left without its passed_at.
 */
MqClock
mq_clock_read(void)
{
	MqClock clock = {.now = GetCurrentTimestamp()};

	pass_steps(clock.now, &clock.steps);
	return clock;
}

/* All before this position is older than the cutoff, whatever its stamp. */
uint64
mq_clock_old_position(const MqClock *clock, TimestampTz cutoff)
{
	uint64 position = 0;

	for (int i = 0; i < clock->steps.count; i++)
		if (clock->now - clock->steps.items[i].age < cutoff)
			position = Max(position, clock->steps.items[i].position);
	return position;
}

/*
 * What was stamped after a step is older than the cutoff if it is before this.
 *
 * A clock that overshot has left passed_at in the future.  So a step also stops
 * counting once the clock has been set back from beyond it, long enough ago.
 */
TimestampTz
mq_step_cutoff(const MqClock *clock, int number, TimestampTz cutoff)
{
	const MqClockStep *step = &clock->steps.items[number];

	for (int i = number + 1; i < clock->steps.count; i++)
		if (clock->steps.items[i].high >= step->high &&
			clock->now - clock->steps.items[i].age < cutoff)
			return cutoff;
	if (step->passed_at == 0 || step->passed_at < cutoff || step->amount == 0)
		return cutoff;
	return step->amount < RESET_US ? cutoff - step->amount : DT_NOBEGIN;
}

/*
 * A time since which the worker has surely run for MQ_RUNNING_DAYS, whatever
 * the clock did; DT_NOBEGIN if it has not yet run so long.
 */
TimestampTz
mq_clock_long_ago(void)
{
	MqClock clock = mq_clock_read();
	TimestampTz cutoff = clock.now - MQ_RUNNING_DAYS * USECS_PER_DAY;
	TimestampTz result = cutoff;
	MqRunningDays days;

	SpinLockAcquire(&mq_shared->mutex);
	days = mq_shared->running_days;
	SpinLockRelease(&mq_shared->mutex);
	if (days.ended_at[0] == 0)
		return DT_NOBEGIN;
	for (int i = 0; i <= MQ_RUNNING_DAYS; i++)
		result = Min(result, days.ended_at[i]);
	for (int i = 0; i < clock.steps.count; i++)
		result = Min(result, mq_step_cutoff(&clock, i, cutoff));
	return result;
}

void
mq_clock_capture(StringInfo buffer)
{
	MqClockSteps steps;
	MqRunningDays days;

	SpinLockAcquire(&mq_shared->mutex);
	days = mq_shared->running_days;
	steps = mq_shared->clock_steps;
	SpinLockRelease(&mq_shared->mutex);
	mq_section_add(buffer, MQ_SECTION_CLOCK, steps.items,
				   steps.count * sizeof(MqClockStep));
	mq_section_add(buffer, MQ_SECTION_DAYS, &days, sizeof(days));
}

void
mq_clock_restore(const MqImage *image)
{
	const MqClockStep *stored = mq_section_find(mq_image_sections(image),
												MQ_SECTION_CLOCK);
	const MqRunningDays *days = mq_section_find(mq_image_sections(image),
												MQ_SECTION_DAYS);
	MqClockSteps steps = {.count = mq_section_size(stored) /
								   sizeof(MqClockStep)};

	for (int i = 0; i < steps.count; i++)
		steps.items[i] = stored[i];
	mq_shared->last_stored_at = image->last_stored_at;
	SpinLockAcquire(&mq_shared->mutex);
	mq_shared->clock_steps = steps;
	mq_shared->running_days = days ? *days : (MqRunningDays){0};
	SpinLockRelease(&mq_shared->mutex);
}

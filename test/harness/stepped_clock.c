/*
 * stepped_clock.c
 *	  Preloaded into a server, to set its wall clock and no other process's.
 *
 * The file $MQSTORE_CLOCK holds its offset in microseconds, and then that of the
 * monotonic clock.  Every process maps it, so that all see a step at once, as
 * they would see a real one.
 */
#define _GNU_SOURCE

#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

static int (*real_clock_gettime)(clockid_t, struct timespec *);
static const volatile int64_t *offset_us;

static void
attach(void)
{
	int fd = open(getenv("MQSTORE_CLOCK"), O_RDONLY);

	offset_us = mmap(NULL, 2 * sizeof(int64_t), PROT_READ, MAP_SHARED, fd, 0);
	if (offset_us == MAP_FAILED)
		abort();
	close(fd);
	real_clock_gettime = dlsym(RTLD_NEXT, "clock_gettime");
}

int
clock_gettime(clockid_t clock_id, struct timespec *tp)
{
	int result;

	if (!real_clock_gettime)
		attach();
	result = real_clock_gettime(clock_id, tp);
	if (result == 0 &&
		(clock_id == CLOCK_REALTIME || clock_id == CLOCK_MONOTONIC))
	{
		int64_t us = tp->tv_sec * 1000000 + tp->tv_nsec / 1000 +
					 offset_us[clock_id == CLOCK_MONOTONIC];

		*tp = (struct timespec){us / 1000000, us % 1000000 * 1000};
	}
	return result;
}

int
gettimeofday(struct timeval *restrict tv, void *restrict tz)
{
	struct timespec exact;

	(void) tz;
	clock_gettime(CLOCK_REALTIME, &exact);
	*tv = (struct timeval){exact.tv_sec, exact.tv_nsec / 1000};
	return 0;
}

time_t
time(time_t *timer)
{
	struct timespec exact;

	clock_gettime(CLOCK_REALTIME, &exact);
	if (timer)
		*timer = exact.tv_sec;
	return exact.tv_sec;
}

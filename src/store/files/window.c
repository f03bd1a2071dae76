/*
 * window.c
 *	  The parts of files that this process has mapped.
 *
 * A fault in a mapping (an I/O error, a file cut behind our back) arrives as
 * SIGBUS and is raised as an ERROR, the way the server treats SIGFPE.  So no
 * mapping is touched in a critical section.
 */
#include "postgres.h"

#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "port/pg_bitutils.h"
#include "utils/guc.h"
#include "utils/memutils.h"

#include "fault.h"
#include "store/files/window.h"

/* Well below the kernel's default of 65,530 mappings a process. */
#define MAX_WINDOWS 49152

/* This bounds the page tables too. */
#define MAX_MAPPED_BYTES ((uint64) 64 << 30)

#define MAX_WINDOWS_PER_FILE 128
#define SPARE_BYTES ((uint64) 16 << 20)

typedef struct Usage
{
	uint64 bytes;
	int windows;
} Usage;

typedef struct Windows
{
	/* Both have the most recently used first. */
	dlist_head lent;
	dlist_head others;
	int lent_count;
	uint64 clock;

	Usage mapped;
	Usage budget;
	bool has_budget;
	bool handles_sigbus;
} Windows;

static Windows all = {.lent = DLIST_STATIC_INIT(all.lent),
					  .others = DLIST_STATIC_INIT(all.others)};

uint64 mq_removed_files_met;

static void
raise_bus_error(MqFile *file, uint64 offset)
{
	MqDamage damage;
	struct stat st;

	/* A rebuild puts another file under the same name. */
	file->size = 0;
	if (stat(file->path, &st) == 0 ? st.st_ino != file->inode :
									 errno == ENOENT)
	{
		mq_removed_files_met++;
		ereport(
			ERROR,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 errmsg("file \"%s\" was removed while it was being read",
					file->path),
			 errhint(
				 "Its messages have expired or were dropped. Try again.")));
	}
	mq_damage_set(&damage, file->path, offset,
				  "the page could not be read or written");
	mq_damage_report(ERROR, &damage);
}

static void
raise_if_in(dlist_head *list, const char *address)
{
	dlist_iter iter;

	dlist_foreach(iter, list)
	{
		MqWindow *window = dlist_container(MqWindow, lru, iter.cur);

		if (address >= window->base &&
			address < window->base + (window->end - window->start))
			raise_bus_error(window->file,
							window->start + (address - window->base));
	}
}

/* A fault in one of our windows is an ERROR; any other ends the process. */
static void
handle_sigbus(int signo, siginfo_t *info, void *context)
{
	(void) context;
	raise_if_in(&all.lent, info->si_addr);
	raise_if_in(&all.others, info->si_addr);
	signal(signo, SIG_DFL);
	raise(signo);
}

static void
install_handler(void)
{
	struct sigaction action = {0};

	action.sa_sigaction = handle_sigbus;
	action.sa_flags = SA_SIGINFO | SA_NODEFER;
	sigemptyset(&action.sa_mask);
	if (sigaction(SIGBUS, &action, NULL) != 0)
		elog(ERROR, "could not set a handler for SIGBUS: %m");
	all.handles_sigbus = true;
}

/*
 * Under a limit on address space, take half of what the server's shared memory
 * leaves.  Waiting for ENOMEM would not do: palloc cannot make us evict.
 */
static void
set_budget(void)
{
	struct rlimit limit;

	all.budget = (Usage){MAX_MAPPED_BYTES, MAX_WINDOWS};
	if (getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY)
	{
		uint64 shared = strtou64(GetConfigOption("shared_memory_size", false,
												 false),
								 NULL, 10)
						<< 20;

		all.budget.bytes = Min(MAX_MAPPED_BYTES,
							   (limit.rlim_cur - Min(shared, limit.rlim_cur)) /
								   2);
	}
	if (MQ_FAULT_SKIPS("address_space"))
		all.budget.bytes = 0;
	all.has_budget = true;
}

/* Compute the budget afresh: the shortage that lowered it may be over. */
void
mq_windows_reset_budget(void)
{
	all.has_budget = false;
}

/* The base 2 logarithm of the distance between a file's windows. */
int
mq_window_shift(uint64 capacity, const MqWindowing *windowing)
{
	uint64 step = Max(windowing->step, capacity / MAX_WINDOWS_PER_FILE);

	return pg_ceil_log2_64(Max(step, MQ_PAGE_MULTIPLE));
}

static dlist_head *
list_of(const MqFile *file)
{
	return file->lends ? &all.lent : &all.others;
}

void
mq_window_use(MqWindow *window)
{
	window->used_at = ++all.clock;
	dlist_move_head(list_of(window->file), &window->lru);
}

static void
unmap(MqWindow *window)
{
	MqFile *file = window->file;

	if (munmap(window->base, window->end - window->start) != 0)
		elog(WARNING, "could not unmap file \"%s\": %m", file->path);
	file->windows[window->start >> file->shift] = NULL;
	dlist_delete(&window->lru);
	all.lent_count -= file->lends;
	all.mapped.bytes -= window->end - window->start;
	all.mapped.windows--;
	pfree(window);
}

void
mq_windows_unmap(MqFile *file)
{
	for (uint64 i = 0; i <= file->capacity >> file->shift; i++)
		if (file->windows[i])
			unmap(file->windows[i]);
}

/* Unmap the least recently used of those that nobody can be pointing into. */
static bool
evict(void)
{
	MqWindow *lent = all.lent_count > MQ_LENT_WINDOWS ?
						 dlist_tail_element(MqWindow, lru, &all.lent) :
						 NULL;
	MqWindow *other = dlist_is_empty(&all.others) ?
						  NULL :
						  dlist_tail_element(MqWindow, lru, &all.others);
	MqWindow *victim = !other || (lent && lent->used_at < other->used_at) ?
						   lent :
						   other;

	if (victim)
		unmap(victim);
	return victim != NULL;
}

static void
evict_for(uint64 length)
{
	while ((all.mapped.bytes + length > all.budget.bytes ||
			all.mapped.windows >= all.budget.windows) &&
		   evict())
		;
}

/*
 * Give back half, since address space or mappings have run out.  False if
 * nothing could go.
 */
bool
mq_windows_shrink(void)
{
	int before = all.mapped.windows;

	all.budget = (Usage){all.mapped.bytes / 2, all.mapped.windows / 2};
	all.has_budget = true;
	evict_for(0);
	return all.mapped.windows < before;
}

/* Whether so much could be mapped, and leave some for palloc. */
static bool
has_space_for(uint64 length)
{
	void *base = mmap(NULL, length + SPARE_BYTES, PROT_NONE,
					  MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	return base != MAP_FAILED && munmap(base, length + SPARE_BYTES) == 0;
}

/* The budget is only exceeded by lent windows, and by this one. */
static void *
map_within_budget(uint64 start, uint64 length, int fd, int protection)
{
	evict_for(length);
	while (!has_space_for(length) && mq_windows_shrink())
		;
	return mmap(NULL, length, protection, MAP_SHARED, fd, start);
}

/* Map the window that an offset is in.  False, with errno, if that fails. */
bool
mq_window_map(MqFile *file, uint64 offset, int fd, bool writable)
{
	uint64 number = offset >> file->shift;
	MqWindow window = {.start = number << file->shift, .file = file};
	MqWindow *entry;

	Assert(offset < file->capacity && !file->windows[number]);
	if (!all.handles_sigbus)
		install_handler();
	if (!all.has_budget)
		set_budget();
	window.end = Min(((number + 1) << file->shift) + file->overlap,
					 file->capacity);
	window.base =
		map_within_budget(window.start, window.end - window.start, fd,
						  writable ? PROT_READ | PROT_WRITE : PROT_READ);
	if (window.base == MAP_FAILED)
		return false;
	entry = MemoryContextAllocExtended(TopMemoryContext, sizeof(MqWindow),
									   MCXT_ALLOC_NO_OOM);
	if (!entry)
	{
		(void) munmap(window.base, window.end - window.start);
		errno = ENOMEM;
		return false;
	}

	*entry = window;
	file->windows[number] = entry;
	dlist_push_head(list_of(file), &entry->lru);
	all.lent_count += file->lends;
	all.mapped.bytes += window.end - window.start;
	all.mapped.windows++;
	return true;
}

/*
 * space.c
 *	  Allocating ahead of the senders.
 *
 * A full disk must stop the sender, never the worker with a full ring.  So an
 * append can only take commitlog space that exists, and, once the disk runs
 * low, only queue entries that exist.  Should it fill all at once, deleting a
 * reserve file makes room for the entries of what is in the ring.
 *
 * Senders stop at mqstore.min_free_disk.  What the worker writes again, it takes
 * from the first half of that, and leaves the rest to the server.
 */
#include "postgres.h"

#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "access/rmgr.h"
#include "access/xloginsert.h"
#include "catalog/pg_control.h"

#include "clock.h"
#include "log/ring.h"
#include "log/unconfirmed.h"
#include "log/write/apply.h"
#include "log/write/sweep.h"
#include "settings.h"
#include "shared/disk_share.h"
#include "shared/topic.h"
#include "store/archive_file.h"
#include "store/commitlog.h"
#include "store/files/directory.h"
#include "worker/space.h"
#include "yield.h"

#define MEASURE_FILES_MS 1000
#define AMPLE_BYTES (1024 * MQ_MEGABYTE)
#define AMPLE_INODES 16384
#define RESERVE_FILE_BYTES (16 * MQ_MEGABYTE)

/* Under a quota, the filesystem goes on saying that there is space. */
#define DISTRUST_MS 60000

static bool has_reserve_file;
static MqInstant released_at;

void
mq_release_reserve_file(void)
{
	pg_atomic_write_u32(&mq_shared->space_is_ample, 0);
	mq_remove_tree(MQ_RESERVE_FILE);
	has_reserve_file = false;
	released_at = mq_instant();
}

static uint64
measure_free_bytes(void)
{
	struct statvfs fs;
	uint64 bytes = PG_UINT64_MAX;
	bool is_ample = false;

	if (statvfs(MQ_DIR, &fs) == 0)
	{
		bytes = (uint64) fs.f_bavail * fs.f_frsize;
		is_ample = bytes >= AMPLE_BYTES &&
				   (fs.f_files == 0 || fs.f_favail >= AMPLE_INODES);
	}
	mq_publish(&mq_shared->free_bytes, bytes);
	if (is_ample && !has_reserve_file &&
		mq_ms_since(released_at) >= DISTRUST_MS)
		has_reserve_file = mq_preallocate(MQ_RESERVE_FILE, RESERVE_FILE_BYTES);
	pg_atomic_write_u32(&mq_shared->space_is_ample,
						is_ample && has_reserve_file);
	return bytes;
}

/* The free space that the worker leaves alone. */
static uint64
floor_bytes(void)
{
	return Min(mq_min_free_disk_mb * MQ_MEGABYTE / 2, AMPLE_BYTES);
}

static uint64
bytes_above_floor(void)
{
	uint64 free_bytes = measure_free_bytes();

	return free_bytes - Min(free_bytes, floor_bytes());
}

static uint64
spare_file_bytes(void)
{
	struct stat st;

	return stat(MQ_SPARE_FILE, &st) == 0 ? st.st_size : 0;
}

/* How much the worker could write in order to let other files go. */
uint64
mq_room_to_move(void)
{
	uint64 room = bytes_above_floor();

	return Min(room, PG_UINT64_MAX / 2) + spare_file_bytes();
}

/* Before it writes so much of that.  At the floor, the spare file gives way. */
void
mq_claim_room_to_move(uint64 bytes)
{
	uint64 room = bytes_above_floor();
	uint64 lacking = bytes - Min(bytes, room);
	uint64 spare;

	/* With no floor, a write that finds the disk full draws on it by itself. */
	if (lacking == 0 || floor_bytes() == 0)
		return;
	spare = spare_file_bytes();
	if (spare < lacking)
		ereport(
			ERROR,
			(errcode(ERRCODE_DISK_FULL),
			 errmsg(
				 "not enough free disk space to move messages out of old files"),
			 errdetail(
				 "The worker leaves %llu MB free, because of mqstore.min_free_disk.",
				 (unsigned long long) (floor_bytes() / MQ_MEGABYTE))));
	if (truncate(MQ_SPARE_FILE, spare - lacking) != 0)
		mq_file_error("truncate", MQ_SPARE_FILE, -1);
}

/*
 * The spare file lets cleaning go on when the disk is full.  It gets what a step
 * of that has just freed, or else only what is plentiful.
 */
void
mq_keep_spare_file(uint64 freed_bytes)
{
	uint64 more = freed_bytes > 0 ? freed_bytes : bytes_above_floor() / 4;

	if (mq_get(&mq_shared->applied) >= mq_geometry->log_file_size &&
		(freed_bytes > 0 || more >= mq_spare_bytes()))
		(void) mq_preallocate(MQ_SPARE_FILE, Min(spare_file_bytes() + more,
												 mq_spare_bytes()));
}

/* A mark measures the files too, after it has deleted any. */
bool
mq_measure_space(bool asked)
{
	static MqInstant measured_at;
	static uint64 measured_progress;
	MqInstant now = mq_instant();
	uint64 progress = mq_get(&mq_shared->applied) +
					  mq_get(&mq_shared->indexed);

	(void) measure_free_bytes();
	if (asked || ((progress != measured_progress || mq_disk_is_rationed()) &&
				  mq_ms_since(measured_at) >= MEASURE_FILES_MS))
	{
		mq_measure_derived_files();
		measured_at = now;
		measured_progress = progress;
	}
	return true;
}

/* Take the mapping and the page fault now, and not with the ring waiting. */
static void
touch_entry(const MqFileQueue *files, int64 offset)
{
	volatile char *byte =
		mq_file_queue_writable(files, offset * MQ_ENTRY_BYTES, MQ_ENTRY_BYTES);

	*byte = 0;
}

static void
allocate_entries(MqTopic *topic, int queue)
{
	MqQueueTail *tail = mq_queue_tail(topic, queue);
	MqFileQueue files = mq_queue_files(topic, queue);
	int64 wanted = pg_atomic_exchange_u64(&tail->wanted, 0);
	int64 assigned = mq_get(&tail->assigned);
	int64 room = Max((int64) mq_get(&tail->room), mq_queue_next(topic, queue));
	int64 step = mq_queue_step(assigned);

	/* A queue that nobody sends to gets no file. */
	if (room >= assigned + wanted + step / 2 || (wanted == 0 && assigned == 0))
		return;
	mq_file_queue_allocate(&files, room * MQ_ENTRY_BYTES,
						   (assigned + wanted + step) * MQ_ENTRY_BYTES);
	if (wanted > 0)
		touch_entry(&files, room);
	mq_publish(&tail->room, assigned + wanted + step);
}

static void
allocate_up_to(uint64 position)
{
	MqFileQueue files = mq_commitlog_files();
	uint64 allocated = mq_get(&mq_shared->allocated);

	mq_file_queue_allocate(&files, allocated, position);
	mq_publish(&mq_shared->allocated, Max(allocated, position));
}

static void
allocate_commitlog(uint64 wanted)
{
	uint64 allocated = mq_get(&mq_shared->allocated);
	uint64 ahead = Min(MQ_RING_BYTES, mq_geometry->log_file_size / 2);
	uint64 needed = Max(wanted, mq_get(&mq_shared->reserved)) +
					mq_reserve_bytes();

	if (allocated >= needed + ahead / 2)
		return;
	ahead = Min(ahead, bytes_above_floor() / 4);
	if (allocated < needed + ahead / 2)
		allocate_up_to(needed + ahead);
}

static void
allocate_for_topic(MqTopic *topic, bool yields)
{
	mq_foreach_queue(q, topic)
	{
		allocate_entries(topic, q);
		if (!yields || !mq_yield_is_due())
			continue;

		/* No other job does this, and senders would wait for all the rest. */
		allocate_commitlog(0);
		mq_yield();
	}
}

static void
allocate_wanted_entries(bool yields)
{
	mq_room_wanted = false;
	mq_foreach_topic(topic)
		if (pg_atomic_read_u32(&topic->wants_room) != 0 &&
			pg_atomic_exchange_u32(&topic->wants_room, 0) != 0)
			allocate_for_topic(topic, yields);
}

bool
mq_make_room(bool asked)
{
	uint64 wanted = 0;

	if (asked)
	{
		LWLockAcquire(&mq_shared->append_lock, LW_EXCLUSIVE);
		wanted = mq_shared->wanted;
		mq_shared->wanted = 0;
		LWLockRelease(&mq_shared->append_lock);
		(void) measure_free_bytes();
	}
	if (asked || mq_room_wanted)
		allocate_wanted_entries(true);
	allocate_commitlog(wanted);
	return true;
}

/*
 * Just what the worker's append has stalled for: it may be about to free more.
 * Does not yield, or a timer could retire an entry that this append retires.
 */
void
mq_make_own_room(void)
{
	uint64 wanted = mq_shared->wanted_by_worker;

	mq_shared->wanted_by_worker = 0;
	allocate_up_to(wanted);
	allocate_wanted_entries(false);
}

/* A job.  Backends log drops too, so it takes a record to know how far to flush. */
bool
mq_delete_dropped(bool asked)
{
	char nothing = 0;

	(void) asked;
	if (!mq_drops_wanted)
		return true;
	XLogBeginInsert();
	XLogRegisterData(&nothing, sizeof(nothing));
	mq_sweep_drops(XLogInsert(RM_XLOG_ID, XLOG_NOOP));
	return true;
}

/* Go on in a new commitlog file, for which the old one's unused end makes room. */
void
mq_close_newest_file(void)
{
	MqFileQueue files = mq_commitlog_files();
	uint64 end = mq_commitlog_file_end(mq_get(&mq_shared->applied));
	uint64 offset;

	mq_ring_close_file();
	if (mq_get(&mq_shared->skipped_to) != end)
		return;
	mq_file_truncate(mq_file_queue_at(&files, end - 1, &offset),
					 files.file_size - mq_get(&mq_shared->skipped_bytes) +
						 sizeof(MqRecord));
}

/*
 * A message that falls due is written again, which must not fill the disk, nor
 * run far ahead of a synchronous standby.
 */
bool
mq_may_release_messages(void)
{
	return mq_get(&mq_shared->free_bytes) >=
			   Max(floor_bytes(), 2 * mq_reserve_bytes()) &&
		   !mq_unconfirmed_is_full();
}

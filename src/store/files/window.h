/*
 * window.h
 *	  The parts of files that this process has mapped.
 *
 * A file is mapped in windows, so that the address space needed does not follow
 * the files' sizes or their number.  Each window overlaps the next by enough
 * for whatever begins in it.  The least recently used make way for new ones.
 *
 * So a pointer into a window is good only until another window is used.  If
 * its file "lends", as the commitlog and the index do, it is good until
 * MQ_LENT_WINDOWS others of such files have been.
 */
#ifndef MQ_WINDOW_H
#define MQ_WINDOW_H

#include "store/file.h"

#define MQ_LENT_WINDOWS 4

/* A multiple of every page size in use, and the least step. */
#define MQ_PAGE_MULTIPLE 65536

typedef struct MqWindow
{
	char *base;
	uint64 start; /* in the file */
	uint64 end;
	uint64 used_at;
	dlist_node lru;
	MqFile *file;
} MqWindow;

/* How many ERRORs this process has had for a file that went under it. */
extern uint64 mq_removed_files_met;

extern int mq_window_shift(uint64 capacity, const MqWindowing *windowing);
extern bool mq_window_map(MqFile *file, uint64 offset, int fd, bool writable);
extern void mq_window_use(MqWindow *window);
extern void mq_windows_unmap(MqFile *file);
extern bool mq_windows_shrink(void);
extern void mq_windows_reset_budget(void);

#endif

/*
 * file.h
 *	  What a process knows of one of the store's files.
 */
#ifndef MQ_FILE_H
#define MQ_FILE_H

#include <sys/types.h>

#include "lib/ilist.h"
#include "storage/fd.h"

#include "store/layout.h"

typedef struct MqFileKey
{
	uint32 topic; /* 0 for the three parts below */
	int32 part;	  /* else the queue number */
	uint64 name;
} MqFileKey;

#define MQ_PART_COMMITLOG 0
#define MQ_PART_INDEX 1
#define MQ_PART_ARCHIVE 2

/* How a kind of file is mapped: see window.h. */
typedef struct MqWindowing
{
	uint64 step;	/* windows begin at least so far apart */
	uint32 overlap; /* the most bytes that are needed in one piece */
	bool lends;		/* callers keep pointers into it: see window.h */
} MqWindowing;

typedef struct MqFile
{
	MqFileKey key;
	uint64 size;	 /* bytes known to exist */
	uint64 capacity; /* bytes that it can come to have */
	uint32 overlap;
	uint8 shift; /* from an offset to the number of its window */
	bool lends;
	bool dirty;
	File handle; /* -1 unless it is also used without a mapping */
	ino_t inode; /* that the handle and the windows are of */
	dlist_node lru;
	char path[MQ_PATH_SIZE];
	struct MqWindow *windows[FLEXIBLE_ARRAY_MEMBER]; /* NULL if not mapped */
} MqFile;

#endif

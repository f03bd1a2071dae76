/*
 * file_cache.h
 *	  The files that this process has mapped or open.
 *
 * The cache is bounded.  A pointer to a file, or into its mapping, is good
 * until mq_file_forget*() or until hundreds of other files have been used, so
 * it must not be kept across a call into user code.
 */
#ifndef MQ_FILE_CACHE_H
#define MQ_FILE_CACHE_H

#include <sys/types.h>

#include "lib/ilist.h"
#include "storage/fd.h"

#include "store/layout.h"

typedef struct MqFileKey
{
	uint32 topic; /* 0 for the two parts below */
	int32 part;	  /* else the queue number */
	uint64 name;
} MqFileKey;

#define MQ_PART_COMMITLOG 0
#define MQ_PART_INDEX 1

typedef struct MqFile
{
	MqFileKey key;
	char *base;		 /* NULL until the file is found */
	uint64 size;	 /* bytes known to exist */
	uint64 capacity; /* bytes mapped */
	File handle;	 /* -1 unless it is also used without the mapping */
	bool dirty;
	ino_t inode;
	dlist_node lru;
	char path[MQ_PATH_SIZE];
} MqFile;

extern void mq_file_become_writer(void);
extern bool mq_file_is_writer(void);

extern MqFile *mq_file_cached(MqFileKey key);
extern MqFile *mq_file_recent(uint32 topic, int32 part, uint64 byte);
extern MqFile *mq_file_enter(MqFileKey key, const char *path, uint64 capacity);
extern void mq_file_forget(MqFile *file);
extern void mq_file_forget_all(void);
extern void mq_file_forget_each(bool (*picks)(MqFileKey key));
extern void mq_file_note_all_clean(void);

extern bool mq_file_map(MqFile *file, int fd);
extern void mq_file_unmap(MqFile *file);

#endif

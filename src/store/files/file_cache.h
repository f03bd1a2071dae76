/*
 * file_cache.h
 *	  The files that this process has used lately.
 *
 * The cache is bounded.  A pointer to a file is good until mq_file_forget*(),
 * or until thousands of other files have been used; one into a file, for less
 * (see window.h).  Neither may be kept across a yield or a call to user code.
 */
#ifndef MQ_FILE_CACHE_H
#define MQ_FILE_CACHE_H

#include "store/file.h"

extern void mq_file_become_writer(void);
extern bool mq_file_is_writer(void);

extern MqFile *mq_file_cached(MqFileKey key);
extern MqFile *mq_file_recent(uint32 topic, int32 part, uint64 byte);
extern MqFile *mq_file_enter(MqFileKey key, const char *path, uint64 capacity,
							 const MqWindowing *windowing);
extern void mq_file_forget(MqFile *file);
extern void mq_file_forget_all(void);
extern void mq_file_forget_each(bool (*picks)(MqFileKey key));
extern void mq_file_note_all_clean(void);
extern void mq_file_release(MqFile *file);

#endif

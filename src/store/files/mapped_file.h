/*
 * mapped_file.h
 *	  A file that grows in steps, and is used through mappings.
 */
#ifndef MQ_MAPPED_FILE_H
#define MQ_MAPPED_FILE_H

#include "store/files/file_cache.h"
#include "store/files/window.h"

extern const char *mq_file_map_bytes(MqFile *file, uint64 offset,
									 uint64 length);
extern bool mq_file_is_cached(MqFile *file, uint64 offset);
extern void mq_file_read_ahead(MqFile *file, uint64 offset, uint64 length);
extern void mq_file_load_page(MqFile *file, uint64 offset);
extern size_t mq_file_read(MqFile *file, uint64 offset, char *into,
						   size_t length);

extern void mq_file_allocate(MqFile *file, uint64 size);
extern char *mq_file_writable(MqFile *file, uint64 offset, uint64 length);
extern void mq_file_write(MqFile *file, uint64 offset, char *data,
						  size_t length);
extern void mq_file_write_back(MqFile *file, uint64 offset, uint64 length);
extern void mq_file_sync_range(MqFile *file, uint64 offset, uint64 length);
extern void mq_file_truncate(MqFile *file, uint64 size);
extern void mq_file_delete(MqFile *file);
extern void mq_file_sync_all(void);

/* The window with these bytes, if they are mapped and known to exist. */
static inline MqWindow *
mq_file_window(const MqFile *file, uint64 offset, uint64 length)
{
	MqWindow *window;

	if (offset + length > file->size)
		return NULL;
	window = file->windows[offset >> file->shift];
	return window && offset + length <= window->end ? window : NULL;
}

/*
 * The bytes at an offset, or NULL if the file is missing or too short.  They
 * must fit into one window: be no longer than the file's overlap, or lie
 * within one step.
 */
static inline const char *
mq_file_bytes(MqFile *file, uint64 offset, uint64 length)
{
	MqWindow *window = mq_file_window(file, offset, length);

	if (unlikely(!window))
		return mq_file_map_bytes(file, offset, length);
	mq_window_use(window);
	return window->base + (offset - window->start);
}

#endif

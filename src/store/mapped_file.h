/*
 * mapped_file.h
 *	  A file that grows in steps inside a mapping of fixed size.
 */
#ifndef MQ_MAPPED_FILE_H
#define MQ_MAPPED_FILE_H

#include "store/file_cache.h"

extern bool mq_file_refresh(MqFile *file);
extern void mq_file_read_ahead(MqFile *file, uint64 offset, uint64 length);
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

/* The bytes at an offset, or NULL if the file is missing or too short. */
static inline const char *
mq_file_bytes(MqFile *file, uint64 offset, uint64 length)
{
	if (unlikely(offset + length > file->size) &&
		(!mq_file_refresh(file) || offset + length > file->size))
		return NULL;
	return file->base + offset;
}

#endif

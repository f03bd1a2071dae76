/*
 * directory.h
 *	  Creating, listing, syncing and removing the store's paths.
 */
#ifndef MQ_DIRECTORY_H
#define MQ_DIRECTORY_H

#include "nodes/pg_list.h"

extern void mq_file_error(const char *verb, const char *path, int fd);
extern bool mq_path_exists(const char *path);
extern List *mq_list_directory(const char *path);
extern uint64 *mq_list_numbered(const char *path, size_t digits, int *count);
extern void mq_prepare_directory_of(const char *path);
extern bool mq_preallocate(const char *path, uint64 size);
extern bool mq_write_whole_file(const char *path, const void *data,
								size_t size, int elevel);
extern void mq_remove_tree(const char *path);

extern void mq_sync_now(const char *path);
extern void mq_sync_later(const char *path);
extern void mq_sync_due_paths(void);

#endif

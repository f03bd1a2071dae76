/*
 * file_queue.h
 *	  A long run of bytes, kept in mapped files of equal size that are named
 *	  by their first byte.
 */
#ifndef MQ_FILE_QUEUE_H
#define MQ_FILE_QUEUE_H

#include "store/files/mapped_file.h"

#define MQ_FILE_NAME_DIGITS 20

typedef struct MqFileQueue
{
	uint32 topic; /* 0 for the commitlog */
	int32 queue;
	const char *topic_dir; /* NULL for the commitlog */
	uint32 file_size;
} MqFileQueue;

extern MqFile *mq_file_queue_at(const MqFileQueue *files, uint64 byte,
								uint64 *offset);
extern void mq_file_queue_damage(const MqFileQueue *files, uint64 byte,
								 const char *problem, MqDamage *damage);
extern const char *mq_file_queue_bytes(const MqFileQueue *files, uint64 byte,
									   uint64 length, MqDamage *damage);
extern char *mq_file_queue_writable(const MqFileQueue *files, uint64 byte,
									uint64 length);

/* Something to do to the part of a range that is in one file. */
typedef void (*MqFileAction)(MqFile *file, uint64 offset, uint64 length);

extern void mq_file_queue_each(const MqFileQueue *files, uint64 from,
							   uint64 to, MqFileAction action);
extern void mq_file_queue_allocate(const MqFileQueue *files, uint64 from,
								   uint64 to);
extern void mq_file_queue_delete_before(const MqFileQueue *files, uint64 byte);
extern void mq_file_queue_delete_between(const MqFileQueue *files, uint64 from,
										 uint64 to);
extern void mq_file_queue_cut(const MqFileQueue *files, uint64 end);

#endif

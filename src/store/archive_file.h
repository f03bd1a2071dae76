/*
 * archive_file.h
 *	  The files under archive/: segments and lists, named by one counter.
 */
#ifndef MQ_ARCHIVE_FILE_H
#define MQ_ARCHIVE_FILE_H

#include "nodes/pg_list.h"

#include "store/segment.h"

/* Part of the WAL's format. */
typedef enum MqArchiveKind
{
	MQ_SEGMENT_FILE,
	MQ_LIST_FILE
} MqArchiveKind;

/* A list's file has two copies, since every read of the archive needs it. */
#define MQ_LIST_COPIES 2

extern uint64 mq_spare_bytes(void);
extern void mq_archive_path(char *path, const char *topic_dir,
							MqArchiveKind kind, uint64 number);
extern uint64 mq_archive_number_of(const char *name, MqArchiveKind *kind);
extern void mq_archive_file_write(const char *path, uint64 at,
								  const char *data, size_t length);

extern MqList *mq_list_read(const char *path, int copy, MqDamage *damage);
extern MqList *mq_trailer_read(const char *path, int queues, MqDamage *damage);
extern List *mq_trailers_cached(const char *topic_dir, int queues,
								uint64 list);
extern bool mq_segment_open(const char *topic_dir, const MqList *list,
							const MqSegmentHead *head, MqSegment *segment,
							MqDamage *damage);
extern char *mq_segment_writable(const MqSegment *segment, uint64 at);
extern void mq_segment_forget(uint64 number);

#endif

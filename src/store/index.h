/*
 * index.h
 *	  Index files: hash tables from ids and keys to commitlog positions.
 *
 * Each file covers a stretch of the commitlog, and the next begins where it
 * ends, so that a lost file is noticed.  Only a gap in the commitlog needs none.
 */
#ifndef MQ_INDEX_H
#define MQ_INDEX_H

#include "store/files/mapped_file.h"
#include "store/record.h"

#define MQ_INDEX_ENTRY_BYTES 20
#define MQ_MAX_INDEX_KEYS (MQ_MAX_EXTRA_KEYS + 2)
#define MQ_MAX_INDEX_BATCH 128

/* In the last file, count and the two ends are as of the last mark. */
typedef struct MqIndexHeader
{
	pg_crc32c crc;
	uint32 count;
	TimestampTz begin_time;
	TimestampTz end_time;
	uint64 begin_position;
	uint64 end_position;
} MqIndexHeader;

typedef struct MqIndexFile
{
	uint64 name;
	MqIndexHeader header;
} MqIndexFile;

typedef struct MqIndexKey
{
	uint32 hash;
	uint64 position;
	TimestampTz time;
} MqIndexKey;

typedef struct MqIndexEntry
{
	uint32 hash;
	uint32 previous; /* in the same slot; entries count from 1 */
	uint64 position;
	TimestampTz earliest; /* bounds of the message's stored_at */
	TimestampTz latest;
} MqIndexEntry;

/* The files that follow each other without a break, oldest first. */
typedef struct MqIndexChain
{
	MqIndexFile *files;
	int count;
	MqDamage end; /* why it does not go on */
} MqIndexChain;

extern MqFile *mq_index_mapping(uint64 name);
extern uint64 mq_index_size(uint32 entries);
extern uint64 *mq_index_names(int *count);
extern void mq_index_chain(uint64 log_start, MqIndexChain *chain);
extern int mq_index_hashes(const MqRecord *record, uint32 *hashes);

extern bool mq_index_first(const MqIndexFile *file, uint32 hash,
						   uint32 *number, MqDamage *damage);
extern bool mq_index_entry(const MqIndexFile *file, uint32 number,
						   MqIndexEntry *entry, MqDamage *damage);
extern uint32 mq_index_replay(const MqIndexFile *file, uint64 end,
							  uint32 *slots, MqDamage *damage);
extern uint64 mq_index_slot_offset(uint32 slot);

extern void mq_index_create(MqIndexFile *file, uint64 previous_name,
							uint64 position, TimestampTz time);
extern void mq_index_write_header(MqIndexFile *file);
extern void mq_index_add(MqIndexFile *file, const MqIndexKey *keys, int count);
extern void mq_index_recover(MqIndexFile *file, uint64 end);

#endif

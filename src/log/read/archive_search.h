/*
 * archive_search.h
 *	  The archived messages whose id or key has some hash, newest first.
 */
#ifndef MQ_ARCHIVE_SEARCH_H
#define MQ_ARCHIVE_SEARCH_H

#include "log/read/recall.h"

typedef struct MqArchiveSearch
{
	MqTopic *topic;
	uint32 hash;
	TimestampTz since;
	TimestampTz until;
	uint64 before;			  /* everything from here on has been tried */
	MqVisibility *visibility; /* for what it recalls; or NULL */

	/* The rest begins as zeros. */
	uint64 list;	  /* the one that the rest refers to */
	uint64 segments;  /* those that are left; the last is being searched */
	uint64 keys;	  /* in its bucket that have been tried */
	bool is_recalled; /* the last message */
} MqArchiveSearch;

extern MqFound mq_archive_search(MqArchiveSearch *search,
								 const MqRecord **record, MqDamage *damage);

#endif

/*
 * image.h
 *	  The store's whole small state as bytes: the body of a MARK, and the
 *	  contents of the checkpoint file.
 *
 * An image is a header and a run of sections.  A topic's section ends in
 * sections of its own, and so does a subscriber's.  A new kind of state takes
 * an MqSectionKind, a row of the table in image.c, and a call each way in
 * log/write/state.c.  Without its section it must have its default, since that
 * is how an older format reads.
 */
#ifndef MQ_IMAGE_H
#define MQ_IMAGE_H

#include "store/record.h"
#include "store/setting.h"
#include "store/times.h"

/* Followed by sections.  The first four fields are the same in every format. */
typedef struct MqImage
{
	uint32 magic;
	uint32 format;
	pg_crc32c crc;
	uint32 size;
	MqGeometry geometry;
	uint64 log_start;
	uint64 log_end;
	uint64 decided;
	TimestampTz last_stored_at;
	TimestampTz flushed_at;
	TimestampTz indexed_at;
	uint32 next_topic_id;
	uint32 topics;
} MqImage;

/* The numbers are part of the format. */
typedef enum MqSectionKind
{
	MQ_SECTION_IMAGE, /* not a section: what the outermost ones are in */
	MQ_SECTION_TOPIC,
	MQ_SECTION_SUBSCRIBER,
	MQ_SECTION_UPKEEP,
	MQ_SECTION_SETTINGS, /* an MqSetting for each MqTopicSetting */
	MQ_SECTION_ARCHIVE,
	MQ_SECTION_REINDEX, /* the index files are not to be used */
	MQ_SECTION_PASSED,
	MQ_SECTION_OLD_FORMAT, /* that of the last MARK, if a release before wrote it */
	MQ_SECTION_CLOCK,	   /* an MqClockStep for each */
	MQ_SECTION_TIMES,	   /* a topic's MqGrace, then an MqTimeRun for each */
	MQ_SECTION_IDENTITY,
	MQ_SECTION_OPEN,  /* how far verdicts go, then an MqOpenXact for each */
	MQ_SECTION_OWNER, /* of a topic: a role's OID */
	MQ_SECTION_DAYS,  /* an MqRunningDays */
	MQ_SECTION_GAPS,  /* how far cleaning has got, then an MqGap for each */
	MQ_SECTION_KINDS
} MqSectionKind;

/* Followed by its data, padded with zeros to a multiple of 8. */
typedef struct MqSection
{
	uint32 kind;
	uint32 size; /* of the data, without the padding */
} MqSection;

/* A run of sections. */
typedef struct MqSections
{
	const char *start;
	const char *end;
} MqSections;

/* Followed by its queues, the internal ones first, then by sections. */
typedef struct MqTopicImage
{
	uint32 id;
	uint32 subscribers;
	MqTopicHead head;
	char dir[MQ_TOPIC_DIR_SIZE];
} MqTopicImage;

typedef struct MqQueueImage
{
	int64 min_offset;
	int64 next_offset;
	int64 messages; /* tombstones not counted */
	int64 bytes;
} MqQueueImage;

/*
 * A group, or one consumer of a broadcast group.  Followed by a bookmark for
 * each queue, then by sections.
 */
typedef struct MqSubscriberImage
{
	uint64 group;
	uint64 version;			 /* of the newest operation on it */
	uint64 settings_version; /* of the one that set the next two */
	uint64 flags;
	char group_name[NAMEDATALEN];
	char consumer[NAMEDATALEN]; /* empty for the group itself */
} MqSubscriberImage;

typedef struct MqBookmarkImage
{
	int64 offset;
	uint64 version; /* 0 if never set: read from the oldest message */
	int64 missed;	/* messages that expired unread */
	TimestampTz last_pull_at;
} MqBookmarkImage;

/* Bytes that are due to be erased: see usage.c. */
typedef struct MqGarbage
{
	TimestampTz since; /* 0 if there are none */
	uint64 from;	   /* where those in the commitlog may be */
	uint64 to;
} MqGarbage;

/* Followed by an MqFileUsage for each commitlog file, up to MQ_USAGE_FILES. */
typedef struct MqUpkeepImage
{
	uint64 last_file; /* of the archive: see upkeep.c */
	uint64 settled_file;
	MqGarbage garbage;
} MqUpkeepImage;

#define MQ_USAGE_FILES 4096

typedef struct MqFileUsage
{
	uint32 live; /* bytes that cleaning would have to move */
	uint32 dead; /* of messages that have expired or were removed */
} MqFileUsage;

/* Followed by an MqArchivedImage for each numbered queue, or by none. */
typedef struct MqArchiveImage
{
	uint64 list; /* the number of its file, or 0 */
	uint64 disk_bytes;
	TimestampTz expired_at;
} MqArchiveImage;

typedef struct MqArchivedImage
{
	int64 end;
	int64 bytes;
	int64 compacted;
} MqArchivedImage;

#define MQ_PASSED_WORDS 4
#define MQ_PASSED_OFFSETS ((int64) MQ_PASSED_WORDS * 64)

/*
 * Offsets beyond a bookmark that are done with.  Both ends are multiples of
 * MQ_PASSED_OFFSETS; further apart than that, all bits are set.
 */
typedef struct MqPassedImage
{
	int64 queue;
	int64 from;
	int64 to;
	uint64 bits[MQ_PASSED_WORDS];
} MqPassedImage;

/* Which store, at which mark.  Zeros for one that an earlier release wrote. */
typedef struct MqIdentity
{
	uint64 cluster; /* random, and the same on standbys and after pg_upgrade */
	uint64 generation;
	uint64 nonce; /* tells apart copies of a cluster that have both gone on */

	/* When a backup may have the checkpoint file of the mark before. */
	uint64 opened;	/* the generation at which the worker last started */
	uint64 retried; /* the last whose checkpoint file could not be written */
} MqIdentity;

/* A problem that is not damage.  Recognized by its address. */
extern const char mq_newer_format[];

extern int mq_section_begin(StringInfo buffer, MqSectionKind kind);
extern void mq_section_end(StringInfo buffer, int start);
extern void mq_section_add(StringInfo buffer, MqSectionKind kind,
						   const void *data, int size);

extern const char *mq_image_problem(const MqImage *image);

/* The rest is for images that have no problem. */
extern MqSections mq_image_sections(const MqImage *image);
extern MqSections mq_topic_sections(const MqTopicImage *topic);
extern MqSections mq_subscriber_sections(const MqTopicImage *topic,
										 const MqSubscriberImage *subscriber);
extern const void *mq_section_next(MqSections sections, MqSectionKind kind,
								   const void *after);

/* The data of the first section of a kind, or NULL. */
static inline const void *
mq_section_find(MqSections sections, MqSectionKind kind)
{
	return mq_section_next(sections, kind, NULL);
}

/* The size of the data that one of those two has returned; 0 for NULL. */
static inline uint32
mq_section_size(const void *data)
{
	return data ? ((const MqSection *) data - 1)->size : 0;
}

/* The bytes of a topic, and of each of its subscribers, before any section. */
static inline size_t
mq_topic_image_size(int queues)
{
	return sizeof(MqTopicImage) +
		   (queues + MQ_INTERNAL_QUEUES) * sizeof(MqQueueImage);
}

static inline size_t
mq_subscriber_image_size(int queues)
{
	return sizeof(MqSubscriberImage) + queues * sizeof(MqBookmarkImage);
}

static inline const MqQueueImage *
mq_image_queue(const MqTopicImage *topic, int queue)
{
	return (const MqQueueImage *) (topic + 1) + (queue - MQ_FIRST_QUEUE);
}

static inline const MqBookmarkImage *
mq_image_bookmarks(const MqSubscriberImage *subscriber)
{
	return (const MqBookmarkImage *) (subscriber + 1);
}

#define mq_foreach_section(Type, data, sections, kind) \
	for (const Type *(data) = mq_section_find(sections, kind); \
		 (data) != NULL; (data) = mq_section_next(sections, kind, data))

#define mq_foreach_topic_image(topic, image) \
	mq_foreach_section(MqTopicImage, topic, mq_image_sections(image), \
					   MQ_SECTION_TOPIC)

#define mq_foreach_subscriber_image(subscriber, topic) \
	mq_foreach_section(MqSubscriberImage, subscriber, \
					   mq_topic_sections(topic), MQ_SECTION_SUBSCRIBER)

#endif

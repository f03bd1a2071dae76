/*
 * image.c
 *	  Building, checking and walking an image of the store's small state.
 */
#include "postgres.h"

#include "store/image.h"
#include "store/log_gaps.h"

StaticAssertDecl(sizeof(MqImage) == 88, "MqImage is part of the format");
StaticAssertDecl(sizeof(MqSection) == 8, "so is MqSection");
StaticAssertDecl(sizeof(MqTopicImage) == 144, "so is MqTopicImage");
StaticAssertDecl(sizeof(MqSubscriberImage) == 160, "so is MqSubscriberImage");
StaticAssertDecl(sizeof(MqQueueImage) == 32, "so is MqQueueImage");
StaticAssertDecl(sizeof(MqBookmarkImage) == 32, "so is MqBookmarkImage");
StaticAssertDecl(sizeof(MqUpkeepImage) == 40, "so is MqUpkeepImage");
StaticAssertDecl(sizeof(MqFileUsage) == 8, "so is MqFileUsage");
StaticAssertDecl(sizeof(MqSetting) == 24, "so is MqSetting");
StaticAssertDecl(sizeof(MqArchiveImage) == 24, "so is MqArchiveImage");
StaticAssertDecl(sizeof(MqArchivedImage) == 24, "so is MqArchivedImage");
StaticAssertDecl(sizeof(MqPassedImage) == 56, "so is MqPassedImage");
StaticAssertDecl(sizeof(MqClockStep) == 40, "so is MqClockStep");
StaticAssertDecl(sizeof(MqOpenXact) == 32, "so is MqOpenXact");
StaticAssertDecl(sizeof(MqGap) == 16, "so is MqGap");
StaticAssertDecl(sizeof(MqGrace) == 16, "so is MqGrace");
StaticAssertDecl(sizeof(MqTimeRun) == 32, "so is MqTimeRun");

/* Whether a section's data can be used.  The topic is the one it is in. */
typedef bool (*SectionCheck)(const void *data, uint32 size,
							 const MqTopicImage *topic);

typedef struct SectionRule
{
	MqSectionKind parent;
	SectionCheck is_sound;
} SectionRule;

const char mq_newer_format[] = "it was written by a newer version of mqstore";

/* Begin a section, whose data the caller appends.  Returns where it starts. */
int
mq_section_begin(StringInfo buffer, MqSectionKind kind)
{
	MqSection section = {.kind = kind};
	int start = buffer->len;

	Assert(start % 8 == 0);
	appendBinaryStringInfo(buffer, (const char *) &section, sizeof(section));
	return start;
}

/* A section that has got no data is left out. */
void
mq_section_end(StringInfo buffer, int start)
{
	static const char zeros[8];
	uint32 size = buffer->len - start - sizeof(MqSection);

	((MqSection *) (buffer->data + start))->size = size;
	if (size == 0)
		buffer->len = start;
	else
		appendBinaryStringInfo(buffer, zeros, MQ_ALIGN(size) - size);
}

void
mq_section_add(StringInfo buffer, MqSectionKind kind, const void *data,
			   int size)
{
	int start = mq_section_begin(buffer, kind);

	appendBinaryStringInfo(buffer, data, size);
	mq_section_end(buffer, start);
}

MqSections
mq_image_sections(const MqImage *image)
{
	return (MqSections){(const char *) (image + 1),
						(const char *) image + image->size};
}

static MqSections
sections_from(const void *data, size_t offset)
{
	return (MqSections){(const char *) data + offset,
						(const char *) data + mq_section_size(data)};
}

MqSections
mq_topic_sections(const MqTopicImage *topic)
{
	return sections_from(topic, mq_topic_image_size(topic->head.queues));
}

MqSections
mq_subscriber_sections(const MqTopicImage *topic,
					   const MqSubscriberImage *subscriber)
{
	return sections_from(subscriber,
						 mq_subscriber_image_size(topic->head.queues));
}

static const char *
end_of(const void *data)
{
	return (const char *) data + MQ_ALIGN(mq_section_size(data));
}

/* The data of the next section of a kind, or NULL. */
const void *
mq_section_next(MqSections sections, MqSectionKind kind, const void *after)
{
	const char *at = after ? end_of(after) : sections.start;

	for (; at < sections.end; at = end_of(at + sizeof(MqSection)))
		if (((const MqSection *) at)->kind == kind)
			return at + sizeof(MqSection);
	return NULL;
}

static bool
in_range(int64 value, int64 min, int64 max)
{
	return value >= min && value <= max;
}

static bool
geometry_is_sound(const MqGeometry *geometry)
{
	uint32 megabyte = 1024 * 1024;

	return geometry->log_file_size % megabyte == 0 &&
		   in_range(geometry->log_file_size / megabyte, MQ_MIN_LOG_FILE_MB,
					MQ_MAX_LOG_FILE_MB) &&
		   in_range(geometry->queue_file_entries, MQ_MIN_FILE_ENTRIES,
					MQ_MAX_FILE_ENTRIES) &&
		   in_range(geometry->index_slots, MQ_MIN_INDEX_SLOTS,
					MQ_MAX_FILE_ENTRIES) &&
		   in_range(geometry->index_entries, MQ_MIN_FILE_ENTRIES,
					MQ_MAX_FILE_ENTRIES);
}

static bool
topic_is_sound(const void *data, uint32 size, const MqTopicImage *outer)
{
	const MqTopicImage *topic = data;

	(void) outer;
	if (size < sizeof(MqTopicImage) ||
		!in_range(topic->head.queues, 1, MQ_MAX_QUEUES) ||
		size < mq_topic_image_size(topic->head.queues) ||
		topic->head.name[NAMEDATALEN - 1] != '\0' ||
		topic->dir[MQ_TOPIC_DIR_SIZE - 1] != '\0' || topic->dir[0] == '\0' ||
		strpbrk(topic->dir, "./") != NULL)
		return false;
	for (int q = MQ_FIRST_QUEUE; q < topic->head.queues; q++)
	{
		const MqQueueImage *queue = mq_image_queue(topic, q);

		if (!in_range(queue->min_offset, 0, queue->next_offset) ||
			queue->next_offset > MQ_MAX_COUNTER)
			return false;
	}
	return true;
}

static bool
subscriber_is_sound(const void *data, uint32 size, const MqTopicImage *topic)
{
	const MqSubscriberImage *subscriber = data;

	if (size < mq_subscriber_image_size(topic->head.queues))
		return false;
	for (int q = 0; q < topic->head.queues; q++)
		if (!in_range(mq_image_bookmarks(subscriber)[q].offset, 0,
					  MQ_MAX_COUNTER))
			return false;
	return subscriber->group_name[NAMEDATALEN - 1] == '\0' &&
		   subscriber->consumer[NAMEDATALEN - 1] == '\0';
}

static bool
upkeep_is_sound(const void *data, uint32 size, const MqTopicImage *topic)
{
	const MqUpkeepImage *upkeep = data;

	(void) topic;
	return size >= sizeof(MqUpkeepImage) && size % sizeof(MqFileUsage) == 0 &&
		   upkeep->settled_file <= upkeep->last_file &&
		   upkeep->last_file <= MQ_MAX_COUNTER;
}

static bool
settings_are_sound(const void *data, uint32 size, const MqTopicImage *topic)
{
	const MqSetting *settings = data;

	(void) topic;
	if (size == 0 || size % sizeof(MqSetting) != 0 ||
		size > MQ_TOPIC_SETTINGS * sizeof(MqSetting))
		return false;
	for (size_t i = 0; i < size / sizeof(MqSetting); i++)
		if (!mq_setting_is_sound(settings[i].months, settings[i].value))
			return false;
	return true;
}

static bool
archive_is_sound(const void *data, uint32 size, const MqTopicImage *topic)
{
	const MqArchivedImage *queues;

	if (size !=
		sizeof(MqArchiveImage) + topic->head.queues * sizeof(MqArchivedImage))
		return size == sizeof(MqArchiveImage);
	queues = (const MqArchivedImage *) ((const MqArchiveImage *) data + 1);
	for (int q = 0; q < topic->head.queues; q++)
	{
		int64 next = mq_image_queue(topic, q)->next_offset;

		if (!in_range(queues[q].end, 0, next) ||
			!in_range(queues[q].compacted, 0, next))
			return false;
	}
	return true;
}

static bool
reindex_is_sound(const void *data, uint32 size, const MqTopicImage *topic)
{
	(void) topic;
	return size == sizeof(int64) &&
		   in_range(*(const int64 *) data, 0, MQ_MAX_COUNTER);
}

static bool
old_format_is_sound(const void *data, uint32 size, const MqTopicImage *topic)
{
	(void) topic;
	return size == sizeof(uint32) && in_range(*(const uint32 *) data, 1, 2);
}

static bool
passed_is_sound(const void *data, uint32 size, const MqTopicImage *topic)
{
	const MqPassedImage *all = data;

	for (uint32 i = 0; i < size / sizeof(MqPassedImage); i++)
	{
		const MqPassedImage *passed = &all[i];
		bool follows = i > 0 && passed[-1].queue == passed->queue;

		if (!in_range(passed->queue, i > 0 ? passed[-1].queue : 0,
					  topic->head.queues - 1) ||
			!in_range(passed->from, follows ? passed[-1].to : 0,
					  MQ_MAX_COUNTER) ||
			!in_range(passed->to, passed->from + 1, MQ_MAX_COUNTER) ||
			(passed->from | passed->to) % MQ_PASSED_OFFSETS != 0)
			return false;
	}
	return size % sizeof(MqPassedImage) == 0;
}

static bool
clock_is_sound(const void *data, uint32 size, const MqTopicImage *topic)
{
	const MqClockStep *steps = data;

	(void) topic;
	for (uint32 i = 0; i < size / sizeof(MqClockStep); i++)
		if (!in_range(steps[i].amount, 0, MQ_MAX_TIME) ||
			!in_range(steps[i].age, 0, MQ_MAX_TIME))
			return false;
	return size % sizeof(MqClockStep) == 0 &&
		   size <= MQ_MAX_CLOCK_STEPS * sizeof(MqClockStep);
}

static bool
days_are_sound(const void *data, uint32 size, const MqTopicImage *topic)
{
	const MqRunningDays *days = data;

	(void) topic;
	return size == sizeof(MqRunningDays) &&
		   in_range(days->today, 0, USECS_PER_DAY);
}

static bool
times_are_sound(const void *data, uint32 size, const MqTopicImage *topic)
{
	const MqGrace *grace = data;
	const MqTimeRun *runs = (const MqTimeRun *) (grace + 1);
	uint32 count = size / sizeof(MqTimeRun);

	(void) topic;
	if (count > MQ_MAX_TIME_RUNS ||
		size != sizeof(MqGrace) + count * sizeof(MqTimeRun))
		return false;
	for (uint32 i = 0; i < count; i++)
		if (!mq_time_is_sound(runs[i].low) ||
			!mq_time_is_sound(runs[i].high) ||
			!in_range(runs[i].slack, 0, 2 * MQ_MAX_TIME))
			return false;
	return mq_time_is_sound(grace->since);
}

static bool
identity_is_sound(const void *data, uint32 size, const MqTopicImage *topic)
{
	(void) topic;
	return size == sizeof(MqIdentity) &&
		   ((const MqIdentity *) data)->generation <= MQ_MAX_COUNTER;
}

static bool
open_is_sound(const void *data, uint32 size, const MqTopicImage *topic)
{
	(void) data;
	(void) topic;
	return size % sizeof(MqOpenXact) == sizeof(uint64);
}

static bool
owner_is_sound(const void *data, uint32 size, const MqTopicImage *topic)
{
	(void) data;
	(void) topic;
	return size == sizeof(Oid);
}

static bool
gaps_are_sound(const void *data, uint32 size, const MqTopicImage *topic)
{
	(void) data;
	(void) topic;
	return size % sizeof(MqGap) == sizeof(uint64) &&
		   size / sizeof(MqGap) <= MQ_MAX_GAPS;
}

static const SectionRule rules[MQ_SECTION_KINDS] = {
	[MQ_SECTION_TOPIC] = {MQ_SECTION_IMAGE, topic_is_sound},
	[MQ_SECTION_SUBSCRIBER] = {MQ_SECTION_TOPIC, subscriber_is_sound},
	[MQ_SECTION_UPKEEP] = {MQ_SECTION_IMAGE, upkeep_is_sound},
	[MQ_SECTION_SETTINGS] = {MQ_SECTION_TOPIC, settings_are_sound},
	[MQ_SECTION_ARCHIVE] = {MQ_SECTION_TOPIC, archive_is_sound},
	[MQ_SECTION_REINDEX] = {MQ_SECTION_IMAGE, reindex_is_sound},
	[MQ_SECTION_PASSED] = {MQ_SECTION_SUBSCRIBER, passed_is_sound},
	[MQ_SECTION_CLOCK] = {MQ_SECTION_IMAGE, clock_is_sound},
	[MQ_SECTION_TIMES] = {MQ_SECTION_TOPIC, times_are_sound},
	[MQ_SECTION_OPEN] = {MQ_SECTION_IMAGE, open_is_sound},
	[MQ_SECTION_OWNER] = {MQ_SECTION_TOPIC, owner_is_sound},
	[MQ_SECTION_OLD_FORMAT] = {MQ_SECTION_IMAGE, old_format_is_sound},
	[MQ_SECTION_IDENTITY] = {MQ_SECTION_IMAGE, identity_is_sound},
	[MQ_SECTION_DAYS] = {MQ_SECTION_IMAGE, days_are_sound},
	[MQ_SECTION_GAPS] = {MQ_SECTION_IMAGE, gaps_are_sound},
};

/* Checks a run of sections, but not those inside them. */
static const char *
sections_problem(MqSections sections, MqSectionKind parent,
				 const MqTopicImage *topic)
{
	for (const char *at = sections.start; at < sections.end;)
	{
		const MqSection *section = (const MqSection *) at;
		size_t available = sections.end - at;

		if (available < sizeof(MqSection) ||
			available - sizeof(MqSection) < MQ_ALIGN(section->size))
			return "a section in it has an invalid size";
		if (section->kind >= MQ_SECTION_KINDS)
			return mq_newer_format;
		if (!rules[section->kind].is_sound ||
			rules[section->kind].parent != parent ||
			!rules[section->kind].is_sound(section + 1, section->size, topic))
			return "a section in it is invalid";
		at = end_of(section + 1);
	}
	return NULL;
}

static const char *
topic_problem(const MqTopicImage *topic)
{
	const char *problem = sections_problem(mq_topic_sections(topic),
										   MQ_SECTION_TOPIC, topic);
	uint32 count = 0;

	if (problem)
		return problem;
	mq_foreach_subscriber_image(subscriber, topic)
	{
		problem = sections_problem(mq_subscriber_sections(topic, subscriber),
								   MQ_SECTION_SUBSCRIBER, topic);
		if (problem)
			return problem;
		count++;
	}
	return count == topic->subscribers ? NULL : "a topic in it is invalid";
}

/* Whether its gaps are whole files, in order, among those that were cleaned. */
static bool
gaps_fit(const MqImage *image)
{
	const uint64 *cleaned = mq_section_find(mq_image_sections(image),
											MQ_SECTION_GAPS);
	uint64 file_size = image->geometry.log_file_size;
	uint64 end = image->log_start;

	if (!cleaned)
		return true;
	for (size_t i = 0; i < mq_section_size(cleaned) / sizeof(MqGap); i++)
	{
		const MqGap *gap = (const MqGap *) (cleaned + 1) + i;

		if (gap->from <= end || gap->to <= gap->from ||
			gap->from % file_size != 0 || gap->to % file_size != 0)
			return false;
		end = gap->to;
	}
	return end <= *cleaned && *cleaned <= image->log_end &&
		   *cleaned % file_size == 0;
}

/*
 * What keeps an image from being used, or NULL.  The caller has made sure that
 * the header, and image->size bytes, can be read.
 */
const char *
mq_image_problem(const MqImage *image)
{
	const char *problem = sections_problem(mq_image_sections(image),
										   MQ_SECTION_IMAGE, NULL);
	uint32 count = 0;
	uint32 last_id = 0;

	if (problem)
		return problem;
	if (!geometry_is_sound(&image->geometry) ||
		image->log_start > image->decided || image->decided > image->log_end ||
		image->log_end > MQ_MAX_COUNTER || image->log_end % 8 != 0 ||
		!gaps_fit(image))
		return "its header is invalid";

	mq_foreach_topic_image(topic, image)
	{
		if (topic->id <= last_id || topic->id >= image->next_topic_id)
			return "a topic in it is invalid";
		problem = topic_problem(topic);
		if (problem)
			return problem;
		last_id = topic->id;
		count++;
	}
	return count == image->topics ? NULL : "its topic count is wrong";
}

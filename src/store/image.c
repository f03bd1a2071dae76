/*
 * image.c
 *	  Checking and walking an image of the store's small state.
 */
#include "postgres.h"

#include "store/hash.h"
#include "store/image.h"

StaticAssertDecl(sizeof(MqImage) == 88, "MqImage is part of the format");
StaticAssertDecl(sizeof(MqTopicImage) == 144, "so is MqTopicImage");
StaticAssertDecl(sizeof(MqSubscriberImage) == 160, "so is MqSubscriberImage");

/* Keeps arithmetic on positions and offsets from overflowing. */
#define MAX_COUNTER (INT64CONST(1) << 58)

static pg_crc32c
image_crc(const MqImage *image)
{
	return mq_crc(image, offsetof(MqImage, size), image->size);
}

void
mq_image_seal(MqImage *image, size_t size)
{
	image->magic = MQ_IMAGE_MAGIC;
	image->format = MQ_FORMAT_VERSION;
	image->size = size;
	image->crc = image_crc(image);
}

/* How far a subscriber is from the start of its topic. */
static uint64
subscriber_offset(const MqTopicImage *topic, uint32 number)
{
	uint64 queues = topic->head.queues;

	return sizeof(MqTopicImage) +
		   (queues + MQ_INTERNAL_QUEUES) * sizeof(MqQueueImage) +
		   number *
			   (sizeof(MqSubscriberImage) + queues * sizeof(MqPositionImage));
}

const MqQueueImage *
mq_image_queue(const MqTopicImage *topic, int queue)
{
	return (const MqQueueImage *) (topic + 1) + (queue - MQ_FIRST_QUEUE);
}

const MqSubscriberImage *
mq_image_subscriber(const MqTopicImage *topic, uint32 number)
{
	return (const MqSubscriberImage *) ((const char *) topic +
										subscriber_offset(topic, number));
}

const MqTopicImage *
mq_image_next_topic(const MqImage *image, const MqTopicImage *topic)
{
	const char *next =
		topic ? (const char *) mq_image_subscriber(topic, topic->subscribers) :
				(const char *) (image + 1);

	return next < (const char *) image + image->size ?
			   (const MqTopicImage *) next :
			   NULL;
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
subscriber_is_sound(const MqSubscriberImage *subscriber, int queues)
{
	for (int q = 0; q < queues; q++)
		if (!in_range(mq_image_positions(subscriber)[q].offset, 0,
					  MAX_COUNTER))
			return false;
	return subscriber->group_name[NAMEDATALEN - 1] == '\0' &&
		   subscriber->consumer[NAMEDATALEN - 1] == '\0';
}

static bool
topic_is_sound(const MqTopicImage *topic, uint64 available)
{
	if (available < sizeof(MqTopicImage) ||
		!in_range(topic->head.queues, 1, MQ_MAX_QUEUES) ||
		available < subscriber_offset(topic, topic->subscribers) ||
		topic->head.name[NAMEDATALEN - 1] != '\0' ||
		topic->dir[MQ_TOPIC_DIR_SIZE - 1] != '\0' || topic->dir[0] == '\0' ||
		strpbrk(topic->dir, "./") != NULL)
		return false;
	for (int q = MQ_FIRST_QUEUE; q < topic->head.queues; q++)
	{
		const MqQueueImage *queue = mq_image_queue(topic, q);

		if (!in_range(queue->min_offset, 0, queue->next_offset) ||
			queue->next_offset > MAX_COUNTER)
			return false;
	}
	for (uint32 i = 0; i < topic->subscribers; i++)
		if (!subscriber_is_sound(mq_image_subscriber(topic, i),
								 topic->head.queues))
			return false;
	return true;
}

/* What keeps so many bytes from being used as an image, or NULL. */
const char *
mq_image_problem(const MqImage *image, size_t size)
{
	const char *end = (const char *) image + size;
	uint32 count = 0;
	uint32 last_id = 0;

	if (size < sizeof(MqImage) || image->magic != MQ_IMAGE_MAGIC)
		return "it is not a checkpoint";
	if (image->format != MQ_FORMAT_VERSION)
		return "its format version is unknown";
	if (image->size != size)
		return "its size is wrong";
	if (image_crc(image) != image->crc)
		return "its checksum does not match";
	if (!geometry_is_sound(&image->geometry) ||
		image->log_start > image->decided || image->decided > image->log_end ||
		image->log_end > MAX_COUNTER || image->log_end % 8 != 0)
		return "its header is invalid";

	mq_foreach_topic_image(topic, image)
	{
		if (!topic_is_sound(topic, end - (const char *) topic) ||
			topic->id <= last_id || topic->id >= image->next_topic_id)
			return "a topic in it is invalid";
		last_id = topic->id;
		count++;
	}
	return count == image->topics ? NULL : "its topic count is wrong";
}

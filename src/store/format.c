/*
 * format.c
 *	  An image's checksum and version, and the way to and from older formats.
 *
 * Format 1 has the same header, topics and subscribers, one after the other
 * without sections.  No other code sees that: in memory an image always has
 * sections, and its version only says how it is to be stored.
 */
#include "postgres.h"

#include "store/format.h"

/*
 * From format 2 on it covers the version, so that a changed byte cannot pass
 * for a newer format.
 */
static pg_crc32c
image_crc(const MqImage *image)
{
	pg_crc32c crc;

	INIT_CRC32C(crc);
	if (image->format != MQ_FORMAT_1)
		COMP_CRC32C(crc, &image->format, sizeof(image->format));
	COMP_CRC32C(crc, (const char *) image + offsetof(MqImage, size),
				image->size - offsetof(MqImage, size));
	FIN_CRC32C(crc);
	return crc;
}

/* Complete the header of the image that a buffer holds. */
MqImage *
mq_image_seal(StringInfo buffer, uint32 format)
{
	MqImage *image = (MqImage *) buffer->data;

	image->magic = MQ_IMAGE_MAGIC;
	image->format = format;
	image->size = buffer->len;
	image->crc = image_crc(image);
	return image;
}

/* Move so many bytes from the input to the buffer, if it has them. */
static bool
take(MqSections *input, size_t size, StringInfo buffer)
{
	if ((size_t) (input->end - input->start) < size)
		return false;
	appendBinaryStringInfo(buffer, input->start, size);
	input->start += size;
	return true;
}

static bool
take_topic(MqSections *input, StringInfo buffer)
{
	const MqTopicImage *topic = (const MqTopicImage *) input->start;
	int topic_start = mq_section_begin(buffer, MQ_SECTION_TOPIC);

	if ((size_t) (input->end - input->start) < sizeof(MqTopicImage) ||
		topic->head.queues < 1 || topic->head.queues > MQ_MAX_QUEUES ||
		!take(input, mq_topic_image_size(topic->head.queues), buffer))
		return false;
	for (uint32 i = 0; i < topic->subscribers; i++)
	{
		int start = mq_section_begin(buffer, MQ_SECTION_SUBSCRIBER);

		if (!take(input, mq_subscriber_image_size(topic->head.queues), buffer))
			return false;
		mq_section_end(buffer, start);
	}
	mq_section_end(buffer, topic_start);
	return true;
}

/* NULL if the sizes do not add up. */
static const MqImage *
from_format_1(const MqImage *old)
{
	MqSections input = mq_image_sections(old);
	StringInfoData buffer;

	initStringInfo(&buffer);
	appendBinaryStringInfo(&buffer, (const char *) old, sizeof(MqImage));
	while (input.start < input.end)
		if (!take_topic(&input, &buffer))
			return NULL;
	return mq_image_seal(&buffer, MQ_FORMAT_1);
}

static const char *
envelope_problem(const MqImage *stored, size_t size)
{
	if (size < offsetof(MqImage, geometry) || stored->magic != MQ_IMAGE_MAGIC)
		return "it is not a checkpoint";
	if (stored->size != size)
		return "its size is wrong";
	if (image_crc(stored) != stored->crc)
		return "its checksum does not match";
	if (stored->format > MQ_FORMAT_VERSION)
		return mq_newer_format;
	if (stored->format < MQ_FORMAT_1 || size < sizeof(MqImage))
		return "its header is invalid";
	return NULL;
}

/*
 * So many bytes of a file or a MARK as an image, which may be those very
 * bytes.  NULL, with the problem, if they cannot be used.
 */
const MqImage *
mq_image_decode(const MqImage *stored, size_t size, const char **problem)
{
	const MqImage *image;

	*problem = envelope_problem(stored, size);
	if (*problem)
		return NULL;
	image = stored->format == MQ_FORMAT_1 ? from_format_1(stored) : stored;
	*problem = image ? mq_image_problem(image) : "a topic in it is invalid";
	return *problem ? NULL : image;
}

/*
 * The bytes to store, which may be the image itself.  Format 1 leaves out the
 * other sections, just as the MARKs do from which such a store has its state.
 */
const MqImage *
mq_image_encode(const MqImage *image)
{
	StringInfoData buffer;

	if (image->format != MQ_FORMAT_1)
		return image;
	initStringInfo(&buffer);
	appendBinaryStringInfo(&buffer, (const char *) image, sizeof(MqImage));
	mq_foreach_topic_image(topic, image)
	{
		int queues = topic->head.queues;

		appendBinaryStringInfo(&buffer, (const char *) topic,
							   mq_topic_image_size(queues));
		mq_foreach_subscriber_image(subscriber, topic)
			appendBinaryStringInfo(&buffer, (const char *) subscriber,
								   mq_subscriber_image_size(queues));
	}
	return mq_image_seal(&buffer, MQ_FORMAT_1);
}

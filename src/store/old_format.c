/*
 * old_format.c
 *	  Reading the images that earlier releases wrote.
 *
 * Every image is converted as it is decoded, so no other code sees an old one.
 * Format 2 has the sections of today, though not all of them.  Format 1 has
 * the same header, topics and subscribers, one after the other without
 * sections.
 */
#include "postgres.h"

#include "store/old_format.h"

/* Copy so many bytes from the input to the buffer, if it has them. */
static bool
copy_bytes(MqSections *input, size_t size, StringInfo buffer)
{
	if ((size_t) (input->end - input->start) < size)
		return false;
	appendBinaryStringInfo(buffer, input->start, size);
	input->start += size;
	return true;
}

static bool
convert_topic_1(MqSections *input, StringInfo buffer)
{
	const MqTopicImage *topic = (const MqTopicImage *) input->start;
	int topic_start = mq_section_begin(buffer, MQ_SECTION_TOPIC);

	if ((size_t) (input->end - input->start) < sizeof(MqTopicImage) ||
		topic->head.queues < 1 || topic->head.queues > MQ_MAX_QUEUES ||
		!copy_bytes(input, mq_topic_image_size(topic->head.queues), buffer))
		return false;
	for (uint32 i = 0; i < topic->subscribers; i++)
	{
		int start = mq_section_begin(buffer, MQ_SECTION_SUBSCRIBER);

		if (!copy_bytes(input, mq_subscriber_image_size(topic->head.queues),
						buffer))
			return false;
		mq_section_end(buffer, start);
	}
	mq_section_end(buffer, topic_start);
	return true;
}

/*
 * Append an old image to the buffer in today's layout, for the caller to seal
 * and check.  False if its sizes do not add up.
 */
bool
mq_image_convert(const MqImage *old, StringInfo buffer)
{
	MqSections input = mq_image_sections(old);

	appendBinaryStringInfo(buffer, (const char *) old, sizeof(MqImage));
	mq_section_add(buffer, MQ_SECTION_OLD_FORMAT, &old->format,
				   sizeof(old->format));
	if (old->format == MQ_FORMAT_2)
		return copy_bytes(&input, input.end - input.start, buffer);

	/* 1.0 did not index delayed and prepared messages. */
	mq_section_add(buffer, MQ_SECTION_REINDEX, &old->log_end,
				   sizeof(old->log_end));
	while (input.start < input.end)
		if (!convert_topic_1(&input, buffer))
			return false;
	return true;
}

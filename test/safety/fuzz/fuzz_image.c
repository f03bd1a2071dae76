/*
 * fuzz_image.c
 *	  Whatever the checkpoint decoder accepts can be walked to its end, and is
 *	  stored again as it was.
 */
#include "postgres.h"

#include "fuzz.h"
#include "store/format.h"

static void
read_sections(MqSections sections)
{
	for (MqSectionKind kind = 0; kind < MQ_SECTION_KINDS; kind++)
		mq_foreach_section(char, data, sections, kind)
			touch(data, mq_section_size(data));
}

static void
read_topic(const MqTopicImage *topic)
{
	int queues = topic->head.queues;

	REQUIRE(strlen(topic->head.name) < NAMEDATALEN);
	REQUIRE(strlen(topic->dir) < MQ_TOPIC_DIR_SIZE &&
			!strchr(topic->dir, '/'));
	for (int q = MQ_FIRST_QUEUE; q < queues; q++)
	{
		MqQueueImage queue = *mq_image_queue(topic, q);

		REQUIRE(queue.min_offset >= 0 &&
				queue.min_offset <= queue.next_offset);
	}
	read_sections(mq_topic_sections(topic));
	mq_foreach_subscriber_image(subscriber, topic)
	{
		read_sections(mq_subscriber_sections(topic, subscriber));
		REQUIRE(strlen(subscriber->group_name) < NAMEDATALEN);
		REQUIRE(strlen(subscriber->consumer) < NAMEDATALEN);
		touch(mq_image_bookmarks(subscriber),
			  queues * sizeof(MqBookmarkImage));
	}
}

static void
try_as(uint32 format, MqImage *stored, size_t size)
{
	StringInfoData buffer = {.data = (char *) stored, .len = size};
	const char *problem;
	const MqImage *image;

	mq_image_seal(&buffer)->format = format;
	stored->crc = mq_image_crc(stored);
	image = mq_image_decode(stored, size, &problem);
	REQUIRE(!image == (problem != NULL));
	if (!image)
		return;
	read_sections(mq_image_sections(image));
	mq_foreach_topic_image(topic, image)
		read_topic(topic);
	REQUIRE(image->format == MQ_FORMAT_VERSION &&
			image->crc == mq_image_crc(image));

	/* One changed bit is damage, and never a newer format. */
	buffer.data[(uint64) stored->flushed_at % size] ^= 1;
	REQUIRE(!mq_image_decode(stored, size, &problem) &&
			problem != mq_newer_format);
}

int
LLVMFuzzerTestOneInput(const uint8 *data, size_t size)
{
	for (uint32 format = MQ_FORMAT_1; format <= MQ_FORMAT_VERSION; format++)
	{
		MqImage *stored = exact_copy(data, size);
		const char *problem;

		(void) mq_image_decode(stored, size, &problem);
		if (size >= sizeof(MqImage))
			try_as(format, stored, size);
		free(stored);
	}
	return 0;
}

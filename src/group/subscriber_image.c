/*
 * subscriber_image.c
 *	  Writing a topic's subscribers into its image, and making them from one.
 */
#include "postgres.h"

#include "group/subscriber_image.h"

typedef struct Capture
{
	StringInfo buffer;
	uint32 count;
} Capture;

static void
capture_passed(const MqSubscriber *subscriber, StringInfo buffer)
{
	int start = -1;

	for (int q = 0; q < subscriber->queues; q++)
	{
		if (mq_bitmap_is_empty(&subscriber->bookmarks[q].bitmap))
			continue;
		if (start < 0)
			start = mq_section_begin(buffer, MQ_SECTION_PASSED);
		mq_bitmap_capture(&subscriber->bookmarks[q].bitmap, q, buffer);
	}
	if (start >= 0)
		mq_section_end(buffer, start);
}

static void
capture_one(const MqSubscriber *subscriber, void *argument)
{
	Capture *capture = argument;
	StringInfo buffer = capture->buffer;
	int start;

	if (!subscriber->exists)
		return;
	start = mq_section_begin(buffer, MQ_SECTION_SUBSCRIBER);
	appendBinaryStringInfo(buffer, (const char *) &subscriber->durable,
						   sizeof(MqSubscriberImage));
	for (int q = 0; q < subscriber->queues; q++)
		appendBinaryStringInfo(buffer,
							   (const char *) &subscriber->bookmarks[q]
								   .durable,
							   sizeof(MqBookmarkImage));
	capture_passed(subscriber, buffer);
	mq_section_end(buffer, start);
	capture->count++;
}

/* Add a section to an image for each that exists, and return how many. */
uint32
mq_subscribers_capture(MqSubscribers *all, StringInfo buffer)
{
	Capture capture = {buffer, 0};

	mq_subscribers_visit_all(all, capture_one, &capture);
	return capture.count;
}

/* Replace them all, before the store opens: no backend has any pinned. */
void
mq_subscribers_restore(MqSubscribers *all, const MqTopicImage *image)
{
	int budget = PG_INT32_MAX;

	LWLockAcquire(&all->lock, LW_EXCLUSIVE);
	(void) mq_subscribers_free(all, &budget);
	mq_foreach_subscriber_image(from, image)
	{
		MqSubscriber *subscriber =
			mq_subscriber_add(all, from->group, from->consumer, MQ_IS_LOGGED);
		const MqPassedImage *passed =
			mq_section_find(mq_subscriber_sections(image, from),
							MQ_SECTION_PASSED);

		subscriber->durable = *from;
		subscriber->exists = true;
		if (from->flags & MQ_GROUP_HANDLER)
			all->has_handlers = true;
		for (int q = 0; q < all->queues; q++)
			subscriber->bookmarks[q].durable = mq_image_bookmarks(from)[q];
		for (size_t i = 0; i < mq_section_size(passed) / sizeof(*passed); i++)
			mq_bitmap_restore(&subscriber->bookmarks[passed[i].queue].bitmap,
							  &passed[i]);
	}
	LWLockRelease(&all->lock);
}

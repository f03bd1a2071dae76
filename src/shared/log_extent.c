/*
 * log_extent.c
 *	  Which files the commitlog has.
 *
 * Cleaning has been through all that is before "cleaned", so the numbered
 * queues have no entry there.  As a rule that is also "log_start".  But a file
 * stays while it has records that cannot be moved yet (see
 * worker/retention/kept.c), and those that go after it then leave gaps.
 */
#include "postgres.h"

#include "shared/log_extent.h"

/*
 * For the writer.  A search that finds a file gone must also find that it has
 * to go on in the archive, so "cleaned" comes first.
 */
void
mq_log_extent_set(uint64 start, uint64 cleaned, const MqGaps *gaps)
{
	Assert(start <= cleaned);
	mq_publish(&mq_shared->cleaned, cleaned);
	mq_publish(&mq_shared->log_start, start);
	mq_gaps_set(gaps);
}

void
mq_log_extent_capture(StringInfo buffer)
{
	uint64 cleaned = mq_get(&mq_shared->cleaned);
	MqGaps gaps;
	int start;

	if (cleaned == mq_get(&mq_shared->log_start))
		return;
	mq_gaps_read(&gaps);
	start = mq_section_begin(buffer, MQ_SECTION_GAPS);
	appendBinaryStringInfo(buffer, (const char *) &cleaned, sizeof(cleaned));
	appendBinaryStringInfo(buffer, (const char *) gaps.items,
						   gaps.count * sizeof(MqGap));
	mq_section_end(buffer, start);
}

void
mq_log_extent_restore(const MqImage *image)
{
	const uint64 *stored = mq_section_find(mq_image_sections(image),
										   MQ_SECTION_GAPS);
	MqGaps gaps = {.count = mq_section_size(stored) / sizeof(MqGap)};

	if (stored)
		memcpy(gaps.items, stored + 1, gaps.count * sizeof(MqGap));
	mq_log_extent_set(image->log_start, stored ? *stored : image->log_start,
					  &gaps);
}

/*
 * log_extent.c
 *	  Which files the commitlog has.
 *
 * Cleaning has been through all that is before "cleaned", so the numbered
 * queues have no entry there.  As a rule that is also "log_start".  But a file
 * stays while it has records that cannot be moved yet (see
 * worker/retention/kept.c), and those that go after it then leave gaps.
 *
 * Every transaction that had a record in a file which has gone has an id below
 * "gone_xid_bound".  That tells a dump when those files cannot concern it.
 */
#include "postgres.h"

#include "access/transam.h"

#include "shared/log_extent.h"

static uint64
bytes_gone(uint64 start, const MqGaps *gaps)
{
	uint64 bytes = start;

	for (int i = 0; i < gaps->count; i++)
		bytes += gaps->items[i].to - gaps->items[i].from;
	return bytes;
}

/*
 * For the writer.  A search that finds a file gone must also find that it has
 * to go on in the archive, so "cleaned" comes first.
 */
void
mq_log_extent_set(uint64 start, uint64 cleaned, const MqGaps *gaps)
{
	Assert(start <= cleaned);
	if (bytes_gone(start, gaps) !=
		bytes_gone(mq_get(&mq_shared->log_start), &mq_shared_gaps->gaps))
		mq_publish(&mq_shared->gone_xid_bound,
				   U64FromFullTransactionId(ReadNextFullTransactionId()));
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

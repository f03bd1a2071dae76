/*
 * write_segment.h
 *	  Writing one new segment, from the commitlog or from older segments.
 */
#ifndef MQ_WRITE_SEGMENT_H
#define MQ_WRITE_SEGMENT_H

#include "clock.h"
#include "shared/topic.h"

typedef enum MqSegmentResult
{
	MQ_SEGMENT_JOB_RUNNING,
	MQ_SEGMENT_JOB_DONE,
	MQ_SEGMENT_JOB_CUT, /* the segment was full, and the rest needs another */
	MQ_SEGMENT_JOB_GIVEN_UP /* nothing has changed */
} MqSegmentResult;

extern bool mq_segment_job_is_free(void);
extern bool mq_segment_job_is_for(const void *owner);
extern void mq_write_segment_from_log(const void *owner, MqTopic *topic,
									  uint64 position, bool damage_is_final);
extern void mq_write_segment_replacing(const void *owner, MqTopic *topic,
									   uint64 first, uint64 count);
extern MqSegmentResult mq_segment_job_step(void);
extern void mq_segment_job_cancel(void);
extern bool mq_segment_job_has_left_files(MqInstant before);

#endif

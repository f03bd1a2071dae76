/*
 * verdicts.h
 *	  How far the verdicts have got, and which transactions they have left open.
 */
#ifndef MQ_VERDICTS_H
#define MQ_VERDICTS_H

#include "shared/shared.h"

/* Each is a session's.  With more, verdicts wait for one of them to end. */
#define MQ_MAX_OPEN_XACTS 2048

/* Every record before "covered" has its verdict, but those of the open ones. */
typedef struct MqCoverage
{
	uint64 covered;
	int count;
	MqOpenXact open[MQ_MAX_OPEN_XACTS];
} MqCoverage;

extern void mq_verdicts_start(void);
extern Size mq_verdicts_size(void);

extern void mq_coverage_read(MqCoverage *copy);
extern bool mq_coverage_has(const MqCoverage *coverage, uint64 position,
							uint64 xid);
extern uint64 mq_coverage_decided(const MqCoverage *coverage);
extern uint64 mq_open_end_before(const MqCoverage *coverage, uint64 position);
extern bool mq_is_decided(uint64 position, uint64 xid);
extern bool mq_awaits_verdict(const MqRecord *record);
extern bool mq_record_is_decided(uint64 position);

/* For the writer. */
extern void mq_coverage_add_ops(StringInfo ops, uint64 from,
								const MqCoverage *coverage);
extern uint64 mq_verdict_covers_from(const MqRecord *verdict);
extern uint64 mq_verdict_covers_to(const MqRecord *verdict);
extern void mq_verdicts_apply(const MqRecord *record);
extern void mq_verdicts_capture(StringInfo buffer);
extern void mq_verdicts_restore(const MqImage *image);

#endif

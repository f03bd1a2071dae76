/*
 * removal_set.h
 *	  The removals that no verdict has carried out yet, in shared memory.
 */
#ifndef MQ_REMOVAL_SET_H
#define MQ_REMOVAL_SET_H

#include "port/atomics.h"

#include "group/offset_bits.h"
#include "shmem/tree.h"
#include "store/record.h"

/* In place of a word's first offset. */
#define MQ_TRUNCATION (-1)

/* What one command removes of one word of a queue, or of its beginning. */
typedef struct MqRemoval
{
	MqBlock block;
	MqTreeLinks by_place;
	MqTreeLinks by_position;

	uint32 topic;
	int32 queue;
	int64 first;
	union
	{
		uint64 bits; /* see offset_bits.h */
		int64 end;	 /* of a truncation */
	};
	int64 bytes; /* of the messages that the bits stand for */

	uint64 xid;		 /* of the top transaction, with its epoch */
	uint64 position; /* of its CONTROL record, or 0 */
	bool is_decided;
	bool has_company; /* another removal may have the same word */
	int16 account;	  /* that it is charged to */

	/* Until its backend has ended the transaction; never in recovery. */
	int32 owner;  /* process number + 1 */
	int32 number; /* among the owner's, from 1 */
	TransactionId subxid;
	CommandId command;
} MqRemoval;

/* Called with the set's lock, shared. */
typedef void (*MqRemovalVisitor)(const MqRemoval *removal, void *argument);

/* Topics whose ids are so far apart share a count. */
#define MQ_REMOVAL_COUNTS 1024

extern pg_atomic_uint32 *mq_removal_counts;

/* False if the topic has none, which is all that most reads need to know. */
static inline bool
mq_may_have_removals(uint32 topic)
{
	uint32 count = pg_atomic_read_u32(
		&mq_removal_counts[topic % MQ_REMOVAL_COUNTS]);

	pg_read_barrier();
	return count != 0;
}

static inline bool
mq_removal_has(const MqRemoval *removal, int64 offset)
{
	return removal->first == MQ_TRUNCATION ?
			   offset < removal->end :
			   (removal->bits & mq_offset_bit(offset)) != 0;
}

extern Size mq_removals_size(void);
extern void mq_removals_start(int tranche);
extern void mq_removals_visit(uint32 topic, int queue, int64 from, int64 to,
							  MqRemovalVisitor visitor, void *argument);

/* For the owner. */
extern MqRemoval *mq_removal_enter(const MqRemoval *wanted, int closed);
extern bool mq_removal_extend(MqRemoval *removal, uint64 bits);
extern void mq_removal_take_back(MqRemoval *removal, int64 offset);
extern MqOp mq_removal_op(const MqRemoval *removal);
extern void mq_removal_logged(MqRemoval *removal, uint64 position);
extern void mq_removal_release(MqRemoval *removal, bool committed);
extern bool mq_worker_is_moving(void);

/* For the writer. */
extern void mq_removals_learn(const MqRecord *record);
extern void mq_removals_decided(void);
extern void mq_removals_load(uint64 decided, uint64 applied);
extern bool mq_removal_is_logged(uint32 topic, int queue, int64 offset);
extern bool mq_may_move(uint32 topic, int queue, int64 offset);
extern void mq_moving_is_over(void);

#endif

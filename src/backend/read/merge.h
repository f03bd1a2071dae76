/*
 * merge.h
 *	  Which of several sorted inputs comes next.
 *
 * A tournament tree.  Which queue has the next message is as good as random, so
 * the branches of a binaryheap were mispredicted for nearly every row.
 */
#ifndef MQ_MERGE_H
#define MQ_MERGE_H

/* Compared in this order; the lowest comes first. */
typedef struct MqMergeKey
{
	int64 major;
	int64 minor;
} MqMergeKey;

/* The key of an input that has ended. */
#define MQ_MERGE_END ((MqMergeKey){PG_INT64_MAX, PG_INT64_MAX})

/* The winner among the inputs below it. */
typedef struct MqMergeNode
{
	int64 minor;
	int64 major;
	int64 input;
} MqMergeNode;

typedef struct MqMerge
{
	size_t inputs;
	bool has_majors; /* else only the minors are compared */
	MqMergeNode
		*nodes; /* n has children 2n and 2n + 1; the leaves come last */
} MqMerge;

/* All of them have ended, until they get a key. */
static inline void
mq_merge_init(MqMerge *merge, int inputs, bool has_majors)
{
	inputs = Max(inputs, 1);
	*merge = (MqMerge){inputs, has_majors,
					   palloc(sizeof(MqMergeNode) * 2 * inputs)};
	for (int i = 0; i < 2 * inputs; i++)
		merge->nodes[i] = (MqMergeNode){MQ_MERGE_END.minor, MQ_MERGE_END.major,
										0};
}

static pg_attribute_always_inline void
mq_merge_replay(MqMerge *merge, MqMergeNode best, bool has_majors)
{
	MqMergeNode *nodes = merge->nodes;

	for (size_t node = merge->inputs + best.input;; node /= 2)
	{
		const MqMergeNode *rival = &nodes[node ^ 1];
		int64 loses; /* all ones if so */

		nodes[node].minor = best.minor;
		nodes[node].input = best.input;
		if (has_majors)
			nodes[node].major = best.major;
		if (node == 1)
			break;
		loses = -(int64) (rival->minor < best.minor);
		if (has_majors && rival->major != best.major)
			loses = -(int64) (rival->major < best.major);
		best.minor = has_majors ?
						 best.minor ^ ((best.minor ^ rival->minor) & loses) :
						 Min(best.minor, rival->minor);
		best.major = Min(best.major, rival->major);
		best.input ^= (best.input ^ rival->input) & loses;
	}
}

static inline void
mq_merge_set(MqMerge *merge, int input, MqMergeKey key)
{
	MqMergeNode leaf = {key.minor, key.major, input};

	if (unlikely(merge->has_majors))
		mq_merge_replay(merge, leaf, true);
	else
		mq_merge_replay(merge, leaf, false);
}

/* -1 if all have ended. */
static inline int
mq_merge_first(const MqMerge *merge)
{
	const MqMergeNode *root = &merge->nodes[1];

	return root->minor == MQ_MERGE_END.minor ? -1 : root->input;
}

#endif

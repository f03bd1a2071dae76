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

typedef struct MqMerge
{
	int inputs;
	MqMergeKey *keys;
	int *winners; /* node n has children 2n and 2n + 1; the leaves come last */
} MqMerge;

/* All of them have ended, until they get a key. */
static inline void
mq_merge_init(MqMerge *merge, int inputs)
{
	inputs = Max(inputs, 1);
	*merge = (MqMerge){inputs, palloc(inputs * sizeof(MqMergeKey)),
					   palloc(sizeof(int) * 2 * inputs)};
	for (int i = 0; i < inputs; i++)
	{
		merge->keys[i] = MQ_MERGE_END;
		merge->winners[inputs + i] = i;
	}
	for (size_t node = inputs - 1; node > 0; node--)
		merge->winners[node] = merge->winners[2 * node];
}

static inline void
mq_merge_set(MqMerge *merge, int input, MqMergeKey key)
{
	merge->keys[input] = key;
	for (int node = merge->inputs + input; node > 1; node /= 2)
	{
		int rival = merge->winners[node ^ 1];
		const MqMergeKey *ours = &merge->keys[input];
		const MqMergeKey *theirs = &merge->keys[rival];
		int loses = (theirs->major < ours->major) |
					((theirs->major == ours->major) &
					 (theirs->minor < ours->minor));

		input ^= (input ^ rival) & -loses;
		merge->winners[node / 2] = input;
	}
}

/* -1 if all have ended. */
static inline int
mq_merge_first(const MqMerge *merge)
{
	int first = merge->winners[1];

	return merge->keys[first].minor == MQ_MERGE_END.minor ? -1 : first;
}

#endif

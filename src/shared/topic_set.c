/*
 * topic_set.c
 *	  The topics that a transaction has met, numbered in that order.
 */
#include "postgres.h"

#include "shared/topic_set.h"

/* Most transactions have one or two, and should not pay for a hash table. */
#define FEW_TOPICS 32

typedef struct Numbered
{
	struct MqTopic *topic;
	int number;
} Numbered;

static void
enter(HTAB *numbers, struct MqTopic *topic, int number)
{
	Numbered *entry = hash_search(numbers, &topic, HASH_ENTER, NULL);

	entry->number = number;
}

/* -1 if it is not there. */
static int
find(const MqTopicSet *set, struct MqTopic *topic)
{
	if (set->numbers)
	{
		Numbered *entry = hash_search(set->numbers, &topic, HASH_FIND, NULL);

		return entry ? entry->number : -1;
	}
	for (int i = 0; i < set->count; i++)
		if (set->topics[i] == topic)
			return i;
	return -1;
}

static void
grow(MqTopicSet *set, MemoryContext context)
{
	int capacity = Max(2 * set->capacity, FEW_TOPICS);
	size_t bytes = capacity * sizeof(struct MqTopic *);

	if (capacity > FEW_TOPICS && !set->numbers)
	{
		HASHCTL control = {.keysize = sizeof(struct MqTopic *),
						   .entrysize = sizeof(Numbered),
						   .hcxt = context};
		HTAB *numbers = hash_create("mqstore topic set", capacity, &control,
									HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);

		for (int i = 0; i < set->count; i++)
			enter(numbers, set->topics[i], i);
		set->numbers = numbers;
	}
	set->topics = set->topics ? repalloc(set->topics, bytes) :
								MemoryContextAlloc(context, bytes);
	set->capacity = capacity;
}

/* A topic's number, from 0; the next if it is new.  An ERROR adds nothing. */
int
mq_topic_set_add(MqTopicSet *set, struct MqTopic *topic, MemoryContext context)
{
	int number = find(set, topic);

	if (number >= 0)
		return number;
	if (set->count == set->capacity)
		grow(set, context);
	if (set->numbers)
		enter(set->numbers, topic, set->count);
	set->topics[set->count] = topic;
	return set->count++;
}

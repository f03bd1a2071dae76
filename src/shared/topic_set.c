/*
 * topic_set.c
 *	  The topics that a transaction has met, numbered in that order.
 */
#include "postgres.h"

#include "array.h"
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
begin_numbers(MqTopicSet *set, MemoryContext context)
{
	HASHCTL control = {.keysize = sizeof(struct MqTopic *),
					   .entrysize = sizeof(Numbered),
					   .hcxt = context};
	HTAB *numbers = hash_create("mqstore topic set", 2L * FEW_TOPICS, &control,
								HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);

	for (int i = 0; i < set->count; i++)
		enter(numbers, set->topics[i], i);
	set->numbers = numbers;
}

/* A topic's number, from 0; the next if it is new.  An ERROR adds nothing. */
int
mq_topic_set_add(MqTopicSet *set, struct MqTopic *topic, MemoryContext context)
{
	int number = find(set, topic);

	if (number >= 0)
		return number;
	set->topics = mq_grow_array(context, set->topics, set->count,
								sizeof(struct MqTopic *));
	if (set->count == FEW_TOPICS && !set->numbers)
		begin_numbers(set, context);
	if (set->numbers)
		enter(set->numbers, topic, set->count);
	set->topics[set->count] = topic;
	return set->count++;
}

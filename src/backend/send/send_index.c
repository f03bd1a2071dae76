/*
 * send_index.c
 *	  Finding places in the transaction's buffer of sends.
 *
 * There are indexes by id, by key and by topic, and a set of the sends that
 * have been withdrawn.  An index holds only hashes, so the caller has to check
 * what it finds.  Most transactions never search their sends; so an index is
 * only brought up to date by a search that needs it.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "miscadmin.h"
#include "utils/hsearch.h"

#include "backend/send/places.h"
#include "backend/send/send_index.h"
#include "backend/xact.h"

typedef struct SendIndex
{
	MqPlaces places;
	uint64 end; /* it has the records before this place */
} SendIndex;

/* A run of withdrawn sends in a chain of an index, which a search can jump. */
typedef struct Shortcut
{
	uint64 from; /* the index's kind, above the number of the newest item */
	uint32 to;	 /* the item after the run, or 0 */
	CommandId withdrawn_by; /* the last command to withdraw any */
} Shortcut;

static struct
{
	SendIndex indexes[MQ_SEND_INDEXES];
	MqPlaces withdrawn;
	CommandId *withdrawn_by; /* for each item of those */
	HTAB *shortcuts;		 /* or NULL */
} state;

static uint32
hash_of(uint32 topic, const void *key, size_t length)
{
	return hash_bytes(key, length) ^ topic;
}

/* The place of the first record that an index lacks. */
uint64
mq_send_index_end(MqSendIndex kind)
{
	return state.indexes[kind].end;
}

/* Add that record, which reaches up to "end". */
void
mq_send_index_add(MqSendIndex kind, uint32 topic, const MqMessage *message,
				  uint64 end)
{
	MqPlaces *places = &state.indexes[kind].places;
	uint64 place = message->address.position;

	Assert(place == state.indexes[kind].end);
	if (kind == MQ_SENDS_BY_TOPIC)
		mq_places_add(places, topic, place);
	else if (kind == MQ_SENDS_BY_ID)
		mq_places_add(places, hash_of(topic, &message->head.id, UUID_LEN),
					  place);
	else
	{
		if (message->key)
			mq_places_add(places,
						  hash_of(topic, message->key,
								  message->head.key_length),
						  place);
		mq_foreach_extra_key(key, message)
			mq_places_add(places, hash_of(topic, key, strlen(key)), place);
	}
	state.indexes[kind].end = end;
}

/* The places from a topic's first send to just past the start of its last. */
void
mq_send_index_span(uint32 topic, uint64 *first, uint64 *end)
{
	const MqPlaces *places = &state.indexes[MQ_SENDS_BY_TOPIC].places;

	*first = *end = 0;
	for (uint32 number = mq_places_newest(places, topic); number != 0;
		 number = mq_places_older(places, number))
	{
		*first = places->items[number - 1].place;
		*end = Max(*end, *first + 1);
	}
}

static uint32
hash_of_place(uint64 place)
{
	return murmurhash32(place / 8);
}

void
mq_withdrawn_add(uint64 place, CommandId command)
{
	state.withdrawn_by = mq_xact_grow(state.withdrawn_by,
									  state.withdrawn.count,
									  sizeof(CommandId));
	state.withdrawn_by[state.withdrawn.count] = command;
	mq_places_add(&state.withdrawn, hash_of_place(place), place);
}

/* InvalidCommandId, which follows all others, if it is not withdrawn. */
CommandId
mq_withdrawn_by(uint64 place)
{
	for (uint32 number =
			 mq_places_newest(&state.withdrawn, hash_of_place(place));
		 number != 0; number = mq_places_older(&state.withdrawn, number))
		if (state.withdrawn.items[number - 1].place == place)
			return state.withdrawn_by[number - 1];
	return InvalidCommandId;
}

uint32
mq_withdrawn_count(void)
{
	return state.withdrawn.count;
}

static Shortcut *
shortcut_at(MqSendIndex kind, uint32 number, HASHACTION action)
{
	uint64 from = (uint64) kind << 32 | number;

	if (!state.shortcuts)
	{
		HASHCTL control = {.keysize = sizeof(uint64),
						   .entrysize = sizeof(Shortcut),
						   .hcxt = mq_xact_context};

		state.shortcuts = hash_create("mqstore withdrawn sends", 64, &control,
									  HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	}
	return hash_search(state.shortcuts, &from, action, NULL);
}

/*
 * The first item of a chain, from one on, that was not withdrawn before a
 * command.  Without the shortcuts, replacing a key's message over and over
 * would pass all the earlier ones each time.
 */
static uint32
skip_withdrawn(MqSendIndex kind, uint32 from, CommandId command)
{
	const MqPlaces *places = &state.indexes[kind].places;
	uint32 number = from;
	CommandId last = FirstCommandId;
	int hops = 0;

	for (; number != 0; hops++)
	{
		CommandId by = mq_withdrawn_by(places->items[number - 1].place);
		const Shortcut *known;

		if (by >= command)
			break;
		known = shortcut_at(kind, number, HASH_FIND);
		if (known && known->withdrawn_by < command)
		{
			by = known->withdrawn_by;
			number = known->to;
		}
		else
			number = mq_places_older(places, number);
		last = Max(last, by);
		CHECK_FOR_INTERRUPTS();
	}
	if (hops > 1)
	{
		Shortcut *shortcut = shortcut_at(kind, from, HASH_ENTER);

		shortcut->to = number;
		shortcut->withdrawn_by = last;
	}
	return number;
}

/* Have a walk visit what one index has for a topic, and an id or key in it. */
void
mq_send_chains_join(MqSendChains *chains, MqSendIndex kind, uint32 topic,
					const MqSought *sought)
{
	uint32 hash = topic;

	if (kind == MQ_SENDS_BY_ID)
		hash = hash_of(topic, &sought->id, UUID_LEN);
	else if (kind == MQ_SENDS_BY_KEY)
		hash = hash_of(topic, sought->key, sought->length);
	chains->items[kind] = mq_places_newest(&state.indexes[kind].places, hash);
}

/*
 * The newest place before another, or -1.  Sends that were withdrawn before the
 * command are passed.
 */
int64
mq_send_chains_next(MqSendChains *chains, uint64 before, CommandId command)
{
	int64 newest = -1;

	for (int kind = 0; kind < MQ_SEND_INDEXES; kind++)
	{
		const MqPlaces *places = &state.indexes[kind].places;
		uint32 number = chains->items[kind];

		while (number != 0 && places->items[number - 1].place >= before)
			number = mq_places_older(places, number);
		chains->items[kind] = number = skip_withdrawn(kind, number, command);
		if (number != 0)
			newest = Max(newest, (int64) places->items[number - 1].place);
	}
	return newest;
}

/* Go back to a length of the buffer, and a count of withdrawn sends.  Cannot fail. */
void
mq_send_index_roll_back(uint64 length, uint32 withdrawn)
{
	for (int kind = 0; kind < MQ_SEND_INDEXES; kind++)
	{
		SendIndex *index = &state.indexes[kind];
		MqPlaces *places = &index->places;

		index->end = Min(index->end, length);
		while (places->count > 0 &&
			   places->items[places->count - 1].place >= index->end)
			mq_places_pop(places);
	}
	if (state.withdrawn.count > withdrawn)
	{
		hash_destroy(state.shortcuts);
		state.shortcuts = NULL;
	}
	while (state.withdrawn.count > withdrawn)
		mq_places_pop(&state.withdrawn);
}

/* The memory goes with the transaction's context. */
void
mq_send_index_reset(void)
{
	memset(&state, 0, sizeof(state));
}

/*
 * buffer.c
 *	  The messages that this transaction has sent.
 *
 * They are kept as finished records: the newest in memory, the rest in a
 * temporary file.  That is a plain File, not a BufFile, whose own buffer could
 * be left half written by an error that a savepoint survives.
 *
 * A record never changes.  One that is taken back is only noted as withdrawn,
 * which a savepoint can undo, and is left out when the rest are appended.
 */
#include "postgres.h"

#include "access/xact.h"
#include "commands/tablespace.h"
#include "common/hashfn.h"
#include "miscadmin.h"
#include "storage/fd.h"
#include "utils/memutils.h"
#include "utils/resowner.h"
#include "utils/wait_event.h"

#include "backend/send/buffer.h"
#include "backend/send/places.h"
#include "backend/serializable.h"
#include "backend/xact.h"
#include "log/request.h"
#include "shared/topic_set.h"

#define SPILL_BYTES (3 * 1024 * 1024)
#define READ_BYTES ((size_t) 1024 * 1024)
#define PEEK_BYTES 512
#define IDS_AT_ONCE 64

/* Kept between transactions up to this size, to save the page faults. */
#define KEEP_BYTES (4 * 1024 * 1024)

typedef struct Sent
{
	uint64 messages;
	uint64 bytes;
} Sent;

static StringInfoData memory;
static File file = -1;
static uint64 spilled;
static MqPlaces withdrawn;

/* Of the records before a place.  Only a search by id makes it catch up. */
static MqPlaces by_id;
static uint64 indexed;

/* Counted while appending, and added to the topics' counters at commit. */
static MqTopicSet sent_to;
static Sent *sent; /* by number in that set */
static int last_sent_to;

static void
spill(void)
{
	if (file < 0)
	{
		ResourceOwner caller = CurrentResourceOwner;

		PrepareTempTablespaces();
		CurrentResourceOwner = TopTransactionResourceOwner;
		file = OpenTemporaryFile(false);
		CurrentResourceOwner = caller;
	}
	for (int done = 0; done < memory.len;)
	{
		int written = FileWrite(file, memory.data + done, memory.len - done,
								spilled + done, WAIT_EVENT_BUFFILE_WRITE);

		if (written <= 0)
			ereport(ERROR, (errcode_for_file_access(),
							errmsg("could not write to file \"%s\": %m",
								   FilePathName(file))));
		done += written;
	}
	spilled += memory.len;
	memory.len = 0;
}

void
mq_buffer_add(const MqRecord *header, const MqRoute *route,
			  const MqMessage *message)
{
	if (!memory.data)
	{
		MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

		initStringInfo(&memory);
		MemoryContextSwitchTo(caller);
	}
	if (memory.len >= SPILL_BYTES)
		spill();
	mq_record_add_message(&memory, header, route, message);
}

uint64
mq_buffer_length(void)
{
	return spilled + memory.len;
}

/* Read whole records from the file: about so many bytes, and at least one. */
static void
read_back(StringInfo into, uint64 from, size_t wanted)
{
	if (!into->data)
		initStringInfo(into);
	resetStringInfo(into);
	for (wanted = Min(wanted, spilled - from); into->len == 0;
		 wanted = MQ_ALIGN(((MqRecord *) into->data)->size))
	{
		size_t whole = 0;

		enlargeStringInfo(into, wanted);
		errno = EIO; /* for a short read */
		if (FileRead(file, into->data, wanted, from,
					 WAIT_EVENT_BUFFILE_READ) != (int) wanted)
			ereport(ERROR, (errcode_for_file_access(),
							errmsg("could not read file \"%s\": %m",
								   FilePathName(file))));
		while (whole + sizeof(MqRecord) <= wanted &&
			   whole + ((MqRecord *) (into->data + whole))->size <= wanted)
			whole += MQ_ALIGN(((MqRecord *) (into->data + whole))->size);
		into->len = whole;
	}
}

/* Read the next record, withdrawn or not. */
static void
step(MqBufferScan *scan, size_t read_ahead, MqOwnSend *send)
{
	const MqRecord *record;

	Assert(scan->next < mq_buffer_length());
	CHECK_FOR_INTERRUPTS();
	if (scan->next < spilled &&
		scan->next >= scan->part_place + scan->part.len)
	{
		scan->part_place = scan->next;
		read_back(&scan->part, scan->next, read_ahead);
	}
	record = (const MqRecord *) (scan->next < spilled ?
									 scan->part.data +
										 (scan->next - scan->part_place) :
									 memory.data + (scan->next - spilled));
	send->place = scan->next;
	send->topic = record->topic;
	mq_record_message(record, &send->message);
	scan->next += MQ_ALIGN(record->size);
}

static uint32
hash_of_place(uint64 place)
{
	return murmurhash32(place / 8);
}

static bool
is_withdrawn(uint64 place)
{
	const MqPlaceItem *item = NULL;

	while ((item = mq_places_find(&withdrawn, hash_of_place(place), item)))
		if (item->place == place)
			return true;
	return false;
}

/* Oldest first.  The message is good until the next call, or the next send. */
bool
mq_buffer_next(MqBufferScan *scan, MqOwnSend *send)
{
	while (scan->next < mq_buffer_length())
	{
		step(scan, READ_BYTES, send);
		if (!is_withdrawn(send->place))
			return true;
	}
	return false;
}

static uint32
hash_of_id(uint32 topic, const pg_uuid_t *id)
{
	return hash_bytes(id->data, UUID_LEN) ^ topic;
}

static void
index_ids(void)
{
	MqBufferScan scan = {.next = indexed};
	MqOwnSend send;

	for (; indexed < mq_buffer_length(); indexed = scan.next)
	{
		step(&scan, READ_BYTES, &send);
		mq_places_add(&by_id, hash_of_id(send.topic, &send.message.head.id),
					  send.place);
	}
	if (scan.part.data)
		pfree(scan.part.data);
}

/*
 * The newest send with an id before a place.  The message may be in new memory
 * of the current context, and is good until the next send.
 */
bool
mq_buffer_find(uint32 topic, const pg_uuid_t *id, uint64 before,
			   MqOwnSend *send)
{
	uint32 hash = hash_of_id(topic, id);
	const MqPlaceItem *item = NULL;

	index_ids();
	while ((item = mq_places_find(&by_id, hash, item)))
	{
		if (item->place >= before || is_withdrawn(item->place))
			continue;
		step(&(MqBufferScan){.next = item->place}, PEEK_BYTES, send);
		if (send->topic == topic &&
			memcmp(&send->message.head.id, id, UUID_LEN) == 0)
			return true;
	}
	return false;
}

/* Take back a send that was found, or that a scan has returned. */
void
mq_buffer_withdraw(uint64 place)
{
	Assert(place < mq_buffer_length() && !is_withdrawn(place));
	mq_xact_will_change(NULL);
	mq_places_add(&withdrawn, hash_of_place(place), place);
}

MqBufferMark
mq_buffer_mark(void)
{
	return (MqBufferMark){mq_buffer_length(), withdrawn.count};
}

/* Cannot fail. */
void
mq_buffer_roll_back(MqBufferMark mark)
{
	spilled = Min(spilled, mark.length);
	memory.len = mark.length - spilled;
	indexed = Min(indexed, mark.length);
	while (by_id.count > 0 && by_id.items[by_id.count - 1].place >= indexed)
		mq_places_pop(&by_id);
	while (withdrawn.count > mark.withdrawn)
		mq_places_pop(&withdrawn);
}

/* Close the gaps among the records from a place on; returns their length. */
static size_t
drop_withdrawn(char *data, size_t length, uint64 place)
{
	size_t kept = 0;

	if (withdrawn.count == 0)
		return length;
	for (size_t at = 0, size; at < length; at += size)
	{
		size = MQ_ALIGN(((MqRecord *) (data + at))->size);
		if (is_withdrawn(place + at))
			continue;
		memmove(data + kept, data + at, size);
		kept += size;
	}
	return kept;
}

static int
number_of(uint32 topic_id)
{
	MqTopic *topic = mq_topic_pinned(topic_id);
	int count = sent_to.count;

	if (!topic)
		ereport(
			ERROR,
			(errcode(ERRCODE_UNDEFINED_OBJECT),
			 errmsg(
				 "a topic that this transaction sent to has been dropped")));
	sent = mq_xact_grow(sent, count, sizeof(Sent));
	sent[count] = (Sent){0};
	return mq_topic_set_add(&sent_to, topic, mq_xact_context);
}

static void
count(const MqRecord *record)
{
	if (sent_to.count == 0 ||
		sent_to.topics[last_sent_to]->id != record->topic)
		last_sent_to = number_of(record->topic);
	sent[last_sent_to].messages++;
	sent[last_sent_to].bytes +=
		((const MqMessageHead *) mq_record_payload(record))->body_length;
}

static void
check_conflicts(char *data, size_t length)
{
	mq_foreach_record(record, data, length)
	{
		MqTopic *topic = mq_topic_pinned(record->topic);
		MqMessage message;

		/* Only a delayed message has a route. */
		if (!topic || mq_record_route(record))
			continue;
		mq_record_message(record, &message);
		mq_serializable_wrote(topic, &message);
	}
}

static void
add_to_filter(uint32 topic_id, const pg_uuid_t *ids, int count)
{
	MqTopic *topic = mq_topic_pinned(topic_id);

	if (topic && count > 0)
		mq_id_filter_add(&topic->id_filter, ids, count);
}

/* Comes after the append, and before reservations go: see id_filter.c. */
static void
add_to_filters(char *data, size_t length)
{
	pg_uuid_t ids[IDS_AT_ONCE];
	uint32 topic = 0;
	int count = 0;

	mq_foreach_record(record, data, length)
	{
		const MqMessageHead *head = mq_record_payload(record);

		if (!mq_id_is_filtered(&head->id))
			continue;
		if (count == IDS_AT_ONCE || (count > 0 && record->topic != topic))
		{
			add_to_filter(topic, ids, count);
			count = 0;
		}
		topic = record->topic;
		ids[count++] = head->id;
	}
	add_to_filter(topic, ids, count);
}

static void
append(char *data, size_t length, uint64 xid, bool prepared)
{
	bool delayed = false;
	bool filtered = false;

	mq_foreach_record(record, data, length)
	{
		if (xid != 0)
			record->xid = xid;
		delayed |= record->queue == MQ_DELAYED_QUEUE;
		filtered |= mq_id_is_filtered(
			&((const MqMessageHead *) mq_record_payload(record))->id);
		count(record);

		/* No verdict must wait for it: the worker watches its status itself. */
		if (prepared)
		{
			record->queue = MQ_PREPARED_QUEUE;
			record->flags |= MQ_SETTLED;
		}
	}
	mq_append(data, length, MQ_FOR_SENDING);
	if (delayed)
		mq_wake_worker();
	if (filtered)
		add_to_filters(data, length);
}

/*
 * Append messages that never enter the buffer, as a restore's do not.  Each
 * has its (sub)transaction's id already, and is given its offset in place.
 */
void
mq_append_unbuffered(char *data, size_t length)
{
	append(data, length, 0, false);
	if (IsolationIsSerializable())
		check_conflicts(data, length);
}

void
mq_buffer_append(uint64 xid, bool prepared)
{
	StringInfoData part = {0};

	for (uint64 done = 0; done < spilled; done += part.len)
	{
		read_back(&part, done, READ_BYTES);
		append(part.data, drop_withdrawn(part.data, part.len, done), xid,
			   prepared);
		CHECK_FOR_INTERRUPTS();
	}
	if (part.data)
		pfree(part.data);
	memory.len = drop_withdrawn(memory.data, memory.len, spilled);
	append(memory.data, memory.len, xid, prepared);
}

/* After the append, so that a reader whose lock this misses meets the sends. */
void
mq_buffer_check_conflicts(void)
{
	StringInfoData part = {0};

	if (!IsolationIsSerializable())
		return;
	for (uint64 done = 0; done < spilled; done += part.len)
	{
		read_back(&part, done, READ_BYTES);
		check_conflicts(part.data, drop_withdrawn(part.data, part.len, done));
		CHECK_FOR_INTERRUPTS();
	}
	if (part.data)
		pfree(part.data);
	check_conflicts(memory.data, memory.len);
}

/* Closing can fail, so it is not left until after the commit. */
void
mq_buffer_close(void)
{
	File closing = file;

	file = -1;
	if (closing >= 0)
		FileClose(closing);
}

/* After an abort, the resource owner closes the file. */
void
mq_buffer_end(bool committed)
{
	for (int i = 0; committed && i < sent_to.count; i++)
	{
		pg_atomic_fetch_add_u64(&sent_to.topics[i]->sent_messages,
								sent[i].messages);
		pg_atomic_fetch_add_u64(&sent_to.topics[i]->sent_bytes, sent[i].bytes);
	}
	sent = NULL;
	sent_to = (MqTopicSet){0};
	by_id = withdrawn = (MqPlaces){0};
	file = -1;
	spilled = indexed = 0;
	memory.len = 0;
	if (memory.maxlen > KEEP_BYTES)
	{
		pfree(memory.data);
		memory = (StringInfoData){0};
	}
}

/*
 * buffer.c
 *	  The messages that this transaction has sent.
 *
 * They are kept as finished records: the newest in memory, the rest in a
 * temporary file.  That is a plain File, not a BufFile, whose own buffer could
 * be left half written by an error that a savepoint survives.
 *
 * A record never changes.  One that is taken back is only noted as withdrawn,
 * which a savepoint can undo, and is left out when the rest are appended.  Both
 * changes have their command, as a row's have, so that a statement sees neither
 * its own nor later ones.
 */
#include "postgres.h"

#include "access/xact.h"
#include "commands/tablespace.h"
#include "miscadmin.h"
#include "storage/fd.h"
#include "utils/memutils.h"
#include "utils/resowner.h"
#include "utils/wait_event.h"

#include "backend/send/buffer.h"
#include "backend/send/quota.h"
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

typedef struct SendBuffer
{
	File file;		/* or -1 */
	uint64 spilled; /* bytes in it */
	TimestampTz last_sent_at;

	/* Counted while appending, and added to the topics' counters at commit. */
	MqTopicSet sent_to;
	Sent *sent; /* by number in that set */
	int last_sent_to;
} SendBuffer;

#define EMPTY_BUFFER \
	{ \
		.file = -1, .last_sent_at = DT_NOBEGIN \
	}

static SendBuffer buffer = EMPTY_BUFFER;

/* What follows the file.  Its space outlasts the transaction. */
static StringInfoData memory;

static void
spill(void)
{
	if (buffer.file < 0)
	{
		ResourceOwner caller = CurrentResourceOwner;

		PrepareTempTablespaces();
		CurrentResourceOwner = TopTransactionResourceOwner;
		buffer.file = OpenTemporaryFile(false);
		CurrentResourceOwner = caller;
	}
	for (int done = 0; done < memory.len;)
	{
		int written = FileWrite(buffer.file, memory.data + done,
								memory.len - done, buffer.spilled + done,
								WAIT_EVENT_BUFFILE_WRITE);

		if (written <= 0)
			ereport(ERROR, (errcode_for_file_access(),
							errmsg("could not write to file \"%s\": %m",
								   FilePathName(buffer.file))));
		done += written;
	}
	buffer.spilled += memory.len;
	memory.len = 0;
}

void
mq_buffer_add(const MqRecord *header, const MqRoute *route,
			  const MqMessage *message)
{
	CommandId command = GetCurrentCommandId(true);

	if (!memory.data)
	{
		MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

		initStringInfo(&memory);
		MemoryContextSwitchTo(caller);
	}
	if (memory.len >= SPILL_BYTES)
		spill();

	/* The record has no offset until the commit, so that field is free. */
	mq_record_add_message(&memory, header, route, message)->offset = command;
}

uint64
mq_buffer_length(void)
{
	return buffer.spilled + memory.len;
}

/* A sent_at.  They rise strictly, as nothing else gives own sends an order. */
TimestampTz
mq_buffer_next_time(TimestampTz now)
{
	return buffer.last_sent_at = Max(now, buffer.last_sent_at + 1);
}

/* Read whole records from the file: about so many bytes, and at least one. */
static void
read_back(StringInfo into, uint64 from, size_t wanted)
{
	if (!into->data)
		initStringInfo(into);
	resetStringInfo(into);
	for (wanted = Min(wanted, buffer.spilled - from); into->len == 0;
		 wanted = MQ_ALIGN(((MqRecord *) into->data)->size))
	{
		size_t whole = 0;

		enlargeStringInfo(into, wanted);
		errno = EIO; /* for a short read */
		if (FileRead(buffer.file, into->data, wanted, from,
					 WAIT_EVENT_BUFFILE_READ) != (int) wanted)
			ereport(ERROR, (errcode_for_file_access(),
							errmsg("could not read file \"%s\": %m",
								   FilePathName(buffer.file))));
		while (whole + sizeof(MqRecord) <= wanted &&
			   whole + ((MqRecord *) (into->data + whole))->size <= wanted)
			whole += MQ_ALIGN(((MqRecord *) (into->data + whole))->size);
		into->len = whole;
	}
}

/* Read the record at scan->next, and return its topic. */
static uint32
step(MqBufferScan *scan, size_t read_ahead, MqMessage *message)
{
	uint64 place = scan->next;
	const MqRecord *record;

	Assert(place < mq_buffer_length());
	CHECK_FOR_INTERRUPTS();
	if (place >= buffer.spilled)
		record = (const MqRecord *) (memory.data + (place - buffer.spilled));
	else
	{
		if (place < scan->part_place ||
			place >= scan->part_place + scan->part.len)
		{
			scan->part_place = place;
			read_back(&scan->part, place, read_ahead);
		}
		record = (const MqRecord *) (scan->part.data +
									 (place - scan->part_place));
	}
	mq_record_message(record, message);
	message->is_own_send = true;
	message->address.position = place;
	scan->next += MQ_ALIGN(record->size);
	return record->topic;
}

/* See mq_buffer_add(). */
static CommandId
command_of(const MqMessage *message)
{
	return (CommandId) message->address.offset;
}

/* Give an index the sends that it lacks. */
static void
update_index(MqSendIndex kind)
{
	MqBufferScan scan = {.next = mq_send_index_end(kind)};

	while (scan.next < mq_buffer_length())
	{
		MqMessage message;
		uint32 topic = step(&scan, READ_BYTES, &message);

		mq_send_index_add(kind, topic, &message, scan.next);
	}
	if (scan.part.data)
		pfree(scan.part.data);
}

/*
 * Over the sends before a command, to one topic or with 0 to all.  Its memory is
 * the current context's.
 */
void
mq_buffer_scan_begin(MqBufferScan *scan, uint32 topic, CommandId command)
{
	*scan = (MqBufferScan){.topic = topic,
						   .command = command,
						   .end = mq_buffer_length()};
	initStringInfo(&scan->part);
	if (topic != 0)
	{
		update_index(MQ_SENDS_BY_TOPIC);
		mq_send_index_span(topic, &scan->next, &scan->end);
	}
}

/*
 * Oldest first.  It ends at the first send that is too new, since a savepoint
 * may have put other records in the place of that one and all later ones.
 */
bool
mq_buffer_next(MqBufferScan *scan, uint32 *topic, MqMessage *message)
{
	while (scan->next < Min(scan->end, mq_buffer_length()))
	{
		*topic = step(scan, READ_BYTES, message);
		if (command_of(message) >= scan->command)
			scan->end = 0;
		else if (scan->topic == 0 || *topic == scan->topic)
			return true;
	}
	return false;
}

static void
search_by(MqBufferSearch *search, MqSendIndex kind)
{
	update_index(kind);
	mq_send_chains_join(&search->chains, kind, search->topic, search->sought);
}

/* Among the sends so far.  Its memory is the current context's. */
void
mq_buffer_search_begin(MqBufferSearch *search, uint32 topic,
					   const MqSought *sought)
{
	*search = (MqBufferSearch){.topic = topic,
							   .sought = sought,
							   .before = mq_buffer_length(),
							   .context = CurrentMemoryContext};
	if (search->before == 0)
		return;
	if (!sought)
		search_by(search, MQ_SENDS_BY_TOPIC);
	if (sought && sought->has_id)
		search_by(search, MQ_SENDS_BY_ID);
	if (sought && sought->kind != MQ_BY_ID)
		search_by(search, MQ_SENDS_BY_KEY);
}

/* Newest first. */
bool
mq_buffer_search_next(MqBufferSearch *search, MqMessage *message)
{
	for (;;)
	{
		MemoryContext caller;
		int64 place = mq_send_chains_next(&search->chains, search->before,
										  search->command);
		uint32 topic;

		if (place < 0)
			return false;
		search->reader.next = search->before = place;
		caller = MemoryContextSwitchTo(search->context);
		topic = step(&search->reader, PEEK_BYTES, message);
		MemoryContextSwitchTo(caller);
		if (topic == search->topic &&
			(!search->sought || mq_is_sought(search->sought, message)))
			return true;
	}
}

/* Whether it was sent before a command, and not withdrawn before it. */
bool
mq_buffer_shows(const MqMessage *message, CommandId command)
{
	return command_of(message) < command &&
		   mq_withdrawn_by(message->address.position) >= command;
}

static bool
is_withdrawn(uint64 place)
{
	return mq_withdrawn_by(place) != InvalidCommandId;
}

/* Take back a send.  False if that has been done already. */
bool
mq_buffer_withdraw(uint64 place, CommandId command)
{
	MqBufferScan reader = {.next = place};
	MqMessage message;
	MqTopic *topic;

	if (is_withdrawn(place))
		return false;
	mq_xact_will_change(NULL);
	topic = mq_topic_pinned(step(&reader, PEEK_BYTES, &message));
	if (topic && message.address.queue != MQ_DELAYED_QUEUE)
		mq_quota_withdrawn(topic,
						   sizeof(MqRecord) + mq_message_bytes(&message.head));
	if (reader.part.data)
		pfree(reader.part.data);
	mq_withdrawn_add(place, command);
	return true;
}

MqBufferMark
mq_buffer_mark(void)
{
	return (MqBufferMark){mq_buffer_length(), mq_withdrawn_count(),
						  mq_quota_mark()};
}

/* Cannot fail. */
void
mq_buffer_roll_back(MqBufferMark mark)
{
	mq_quota_roll_back(mark.quota);
	buffer.spilled = Min(buffer.spilled, mark.length);
	memory.len = mark.length - buffer.spilled;
	mq_send_index_roll_back(mark.length, mark.withdrawn);
}

/* Close the gaps among the records from a place on; returns their length. */
static size_t
drop_withdrawn(char *data, size_t length, uint64 place)
{
	size_t kept = 0;

	if (mq_withdrawn_count() == 0)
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
	int count = buffer.sent_to.count;

	if (!topic)
		ereport(
			ERROR,
			(errcode(ERRCODE_UNDEFINED_OBJECT),
			 errmsg(
				 "a topic that this transaction sent to has been dropped")));
	buffer.sent = mq_xact_grow(buffer.sent, count, sizeof(Sent));
	buffer.sent[count] = (Sent){0};
	return mq_topic_set_add(&buffer.sent_to, topic, mq_xact_context);
}

static void
count(const MqRecord *record)
{
	if (buffer.sent_to.count == 0 ||
		buffer.sent_to.topics[buffer.last_sent_to]->id != record->topic)
		buffer.last_sent_to = number_of(record->topic);
	buffer.sent[buffer.last_sent_to].messages++;
	buffer.sent[buffer.last_sent_to].bytes +=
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
		record->offset = 0;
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

	mq_quota_begin_append();
	for (uint64 done = 0; done < buffer.spilled; done += part.len)
	{
		read_back(&part, done, READ_BYTES);
		append(part.data, drop_withdrawn(part.data, part.len, done), xid,
			   prepared);
		CHECK_FOR_INTERRUPTS();
	}
	if (part.data)
		pfree(part.data);
	memory.len = drop_withdrawn(memory.data, memory.len, buffer.spilled);
	append(memory.data, memory.len, xid, prepared);
	mq_quota_end_append();
}

/* After the append, so that a reader whose lock this misses meets the sends. */
void
mq_buffer_check_conflicts(void)
{
	StringInfoData part = {0};

	if (!IsolationIsSerializable())
		return;
	for (uint64 done = 0; done < buffer.spilled; done += part.len)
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
	File closing = buffer.file;

	buffer.file = -1;
	if (closing >= 0)
		FileClose(closing);
}

/* After an abort, the resource owner closes the file. */
void
mq_buffer_end(bool committed)
{
	for (int i = 0; committed && i < buffer.sent_to.count; i++)
	{
		pg_atomic_fetch_add_u64(&buffer.sent_to.topics[i]->sent_messages,
								buffer.sent[i].messages);
		pg_atomic_fetch_add_u64(&buffer.sent_to.topics[i]->sent_bytes,
								buffer.sent[i].bytes);
	}
	mq_quota_end();
	mq_send_index_reset();
	buffer = (SendBuffer) EMPTY_BUFFER;
	memory.len = 0;
	if (memory.maxlen > KEEP_BYTES)
	{
		pfree(memory.data);
		memory = (StringInfoData){0};
	}
}

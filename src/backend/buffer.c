/*
 * buffer.c
 *	  The messages that this transaction has sent.
 *
 * They are kept as finished records: the newest in memory, the rest in a
 * temporary file.  That is a plain File, not a BufFile, whose own buffer could
 * be left half written by an error that a savepoint survives.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "commands/tablespace.h"
#include "storage/fd.h"
#include "utils/memutils.h"
#include "utils/resowner.h"
#include "utils/wait_event.h"

#include "backend/buffer.h"
#include "backend/serializable.h"
#include "backend/xact.h"
#include "log/request.h"
#include "log/topic_set.h"

#define SPILL_BYTES (3 * 1024 * 1024)
#define READ_BYTES ((uint64) 1024 * 1024)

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

void
mq_buffer_truncate(uint64 length)
{
	spilled = Min(spilled, length);
	memory.len = length - spilled;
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
append(char *data, size_t length, uint64 xid, bool prepared)
{
	bool delayed = false;

	mq_foreach_record(record, data, length)
	{
		record->xid = xid;
		delayed |= record->queue == MQ_DELAYED_QUEUE;
		count(record);

		/* No verdict must wait for it: the worker watches its fate itself. */
		if (prepared)
		{
			record->queue = MQ_PREPARED_QUEUE;
			record->flags |= MQ_SETTLED;
		}
	}
	mq_append(data, length, MQ_FOR_SENDING);
	if (delayed)
		mq_wake_worker();
	if (IsolationIsSerializable())
		check_conflicts(data, length);
}

/* Read whole records from the file, at least one; returns their length. */
static size_t
read_back(StringInfo into, uint64 from)
{
	size_t wanted = Min(READ_BYTES, spilled - from);

	for (;;)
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
		if (whole > 0)
			return whole;
		wanted = MQ_ALIGN(((MqRecord *) into->data)->size);
	}
}

void
mq_buffer_append(uint64 xid, bool prepared)
{
	if (spilled > 0)
	{
		StringInfoData part;

		initStringInfo(&part);
		for (uint64 done = 0; done < spilled;)
		{
			size_t length = read_back(&part, done);

			append(part.data, length, xid, prepared);
			done += length;
			CHECK_FOR_INTERRUPTS();
		}
		pfree(part.data);
	}
	append(memory.data, memory.len, xid, prepared);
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
	file = -1;
	spilled = 0;
	memory.len = 0;
	if (memory.maxlen > KEEP_BYTES)
	{
		pfree(memory.data);
		memory = (StringInfoData){0};
	}
}

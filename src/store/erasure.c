/*
 * erasure.c
 *	  Overwriting a record's message where it stands in the commitlog.
 *
 * Readers take no lock, and a crash can leave any mixture of old and new
 * pages.  So every length stays as it is, and the record can be taken apart at
 * any moment.  The flags change first and last: they tell a reader not to use
 * what it has copied, and not to mind the checksum.
 */
#include "postgres.h"

#include "port/atomics.h"

#include "store/erasure.h"

#define IN_PROGRESS (MQ_ERASED | MQ_ERASING)

/* Whether a record of sound shape has a message or a reason. */
bool
mq_record_can_be_erased(const MqRecord *record)
{
	size_t length;

	return record->type == MQ_RECORD_MESSAGE ||
		   record->type == MQ_RECORD_COPY ||
		   mq_record_reason(record, &length) != NULL;
}

static void
erase_message(MqMessageHead *head)
{
	char *key = (char *) (head + 1);
	char *extra_keys = key + head->key_length + head->tag_length;

	memset(&head->id, 0, sizeof(head->id));
	memset(key, 0, extra_keys - key);

	/* Each zero ends a key, and their number has a limit. */
	for (uint32 i = 0; i < head->extra_keys_length; i++)
		if (extra_keys[i] != '\0')
			extra_keys[i] = ' ';
	memset(extra_keys + head->extra_keys_length, 0,
		   (size_t) head->headers_length + head->body_length);
}

/* The checksum that the record will have with other flags. */
static pg_crc32c
crc_with_flags(const MqRecord *record, uint8 flags)
{
	MqRecord header = *record;
	pg_crc32c crc;

	header.flags = flags;
	INIT_CRC32C(crc);
	COMP_CRC32C(crc, (const char *) &header + offsetof(MqRecord, size),
				sizeof(header) - offsetof(MqRecord, size));
	COMP_CRC32C(crc, record + 1, record->size - sizeof(header));
	FIN_CRC32C(crc);
	return crc;
}

/*
 * Overwrite the message or reason in place.  Repeating this, also after a
 * crash in the middle, gives the same bytes.
 */
void
mq_record_erase(MqRecord *record)
{
	uint8 flags = (record->flags | MQ_ERASED) & ~MQ_ERASING;
	size_t length;
	const char *reason = mq_record_reason(record, &length);

	Assert(mq_record_can_be_erased(record));
	record->flags |= IN_PROGRESS;
	pg_write_barrier();
	if (reason)
		memset(unconstify(char *, reason), 0, length);
	else
		erase_message(unconstify(void *, mq_record_payload(record)));
	if (mq_record_has_head_crc(record))
		memset((char *) record + record->size - sizeof(pg_crc32c), 0,
			   sizeof(pg_crc32c));
	record->crc = crc_with_flags(record, flags);
	pg_write_barrier();
	record->flags = flags;
}

/* As mq_record_problem(), for a record that may be being erased. */
const char *
mq_stored_record_problem(const MqRecord *record)
{
	const char *problem = mq_record_problem(record);
	uint8 flags;

	if (likely(!problem))
		return NULL;
	pg_read_barrier();
	flags = *(const volatile uint8 *) &record->flags;
	if (!(flags & MQ_ERASED) || mq_record_shape_problem(record) ||
		!mq_record_can_be_erased(record))
		return problem;
	pg_read_barrier();
	return flags & MQ_ERASING ? NULL : mq_record_problem(record);
}

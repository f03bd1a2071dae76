/*
 * dedup_id.c
 *	  The id that a dedup key stands for, and mq_id.
 *
 * Stored messages and users' own programs depend on it, so it never changes.
 */
#include "postgres.h"

#include "common/cryptohash.h"
#include "common/sha2.h"
#include "mb/pg_wchar.h"
#include "utils/memutils.h"
#include "utils/resowner.h"

#include "api/dedup_id.h"
#include "compat.h"
#include "datum/args.h"

PG_FUNCTION_INFO_V1(mq_id);

/* Made once, since making one costs more than hashing a key. */
static pg_cryptohash_ctx *
hash_context(void)
{
	static pg_cryptohash_ctx *context;
	static ResourceOwner owner;

	if (!owner)
		owner = ResourceOwnerCreate(NULL, "mqstore hash");
	if (!context)
	{
		MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);
		ResourceOwner callers_owner = CurrentResourceOwner;

		CurrentResourceOwner = owner;
		context = pg_cryptohash_create(PG_SHA256);
		CurrentResourceOwner = callers_owner;
		MemoryContextSwitchTo(caller);
	}
	return context;
}

static void
sha256(const char *data, size_t length, uint8 *digest)
{
	pg_cryptohash_ctx *context = hash_context();

	if (pg_cryptohash_init(context) < 0 ||
		pg_cryptohash_update(context, (const uint8 *) data, length) < 0 ||
		pg_cryptohash_final(context, digest, PG_SHA256_DIGEST_LENGTH) < 0)
		elog(ERROR, "could not compute SHA-256: %s",
			 pg_cryptohash_error(context));
}

/* The start of the SHA-256 of its UTF-8, as a uuid of version 8. */
void
mq_dedup_id(NullableDatum dedup_key, pg_uuid_t *id)
{
	text *key = DatumGetTextPP(mq_required(dedup_key, "dedup_key"));
	const char *bytes = VARDATA_ANY(key);
	size_t length = VARSIZE_ANY_EXHDR(key);
	const char *utf8 = pg_server_to_any(bytes, length, PG_UTF8);
	uint8 digest[PG_SHA256_DIGEST_LENGTH];

	sha256(utf8, utf8 == bytes ? length : strlen(utf8), digest);
	memcpy(id->data, digest, UUID_LEN);
	id->data[6] = (id->data[6] & 0x0F) | 0x80;
	id->data[8] = (id->data[8] & 0x3F) | 0x80;
}

Datum
mq_id(PG_FUNCTION_ARGS)
{
	pg_uuid_t *id = palloc(sizeof(pg_uuid_t));

	mq_dedup_id(MQ_ARG(0), id);
	PG_RETURN_UUID_P(id);
}

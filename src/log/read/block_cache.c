/*
 * block_cache.c
 *	  The archive's blocks that this process has unpacked: one for each queue.
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/memutils.h"

#include "log/read/block_cache.h"

/* Enough to merge all the queues of a topic. */
#define CACHED_BLOCKS MQ_MAX_QUEUES
#define MAX_CACHED_BYTES ((size_t) 64 * 1024 * 1024)

/* With their slots, the records before a block's last always fit. */
#define SMALL_BLOCK_BYTES ((size_t) MQ_BLOCK_BYTES * 3 / 2)

/* What may stay cached between transactions. */
#define KEPT_BYTES ((size_t) 4 * 1024 * 1024)

static MqCachedBlock *blocks[CACHED_BLOCKS];
static MemoryContext block_context;
static size_t cached_bytes;

static void
forget_blocks(void)
{
	memset(blocks, 0, sizeof(blocks));
	MemoryContextReset(block_context);
	cached_bytes = 0;
}

/* Let go of the blocks, if they are many.  No message may be in use. */
void
mq_archive_release(void)
{
	if (cached_bytes > KEPT_BYTES)
		forget_blocks();
}

static void
release_at_end(XactEvent event, void *argument)
{
	(void) argument;
	if (event != XACT_EVENT_PRE_COMMIT && event != XACT_EVENT_PRE_PREPARE)
		mq_archive_release();
}

/* A queue's place in the cache, which may hold another queue's block, or none. */
MqCachedBlock **
mq_cached_block(const MqTopic *topic, int queue)
{
	return &blocks[(topic->id * 67 + queue) % CACHED_BLOCKS];
}

static size_t
size_for(const MqBlockEntry *block)
{
	return sizeof(MqCachedBlock) + MQ_ALIGN(block->raw_size) +
		   block->count * (sizeof(MqSlot) + sizeof(uint32));
}

/*
 * A block's last record may be large, but the rest never are.  Keeping just those
 * lets a merge of many queues go on without unpacking the blocks for each.
 */
static void
trim_block(MqCachedBlock **cached)
{
	MqCachedBlock *whole = *cached;
	MqCachedBlock *trimmed = NULL;
	int count = whole->block.count - 1;

	if (whole->list != 0 && count > 0)
	{
		MqBlockEntry block = whole->block;

		block.count = count;
		block.raw_size = mq_cached_starts(whole)[count];
		block.last_offset = block.first_offset +
							mq_cached_slots(whole)[count - 1].distance;
		trimmed = MemoryContextAlloc(block_context, size_for(&block));
		*trimmed = (MqCachedBlock){size_for(&block), whole->list,
								   whole->segment, block};
		memcpy(mq_cached_records(trimmed), mq_cached_records(whole),
			   block.raw_size);
		memcpy(mq_cached_slots(trimmed), mq_cached_slots(whole),
			   count * sizeof(MqSlot));
		memcpy(mq_cached_starts(trimmed), mq_cached_starts(whole),
			   count * sizeof(uint32));
		cached_bytes += trimmed->capacity;
	}
	cached_bytes -= whole->capacity;
	pfree(whole);
	*cached = trimmed;
}

/* Make a place large enough for a block.  Others may be trimmed for it. */
void
mq_block_cache_reserve(MqCachedBlock **cached, const MqBlockEntry *block)
{
	size_t size = size_for(block);

	if (*cached && (*cached)->capacity >= size)
		return;
	if (!block_context)
	{
		block_context = AllocSetContextCreate(TopMemoryContext,
											  "mqstore archive",
											  ALLOCSET_SMALL_SIZES);
		RegisterXactCallback(release_at_end, NULL);
	}
	for (int i = 0; i < CACHED_BLOCKS && cached_bytes > MAX_CACHED_BYTES; i++)
		if (blocks[i] && blocks[i]->capacity > SMALL_BLOCK_BYTES)
			trim_block(&blocks[i]);
	if (*cached)
	{
		cached_bytes -= (*cached)->capacity;
		pfree(*cached);
		*cached = NULL;
	}
	size = TYPEALIGN(4096, size);
	*cached = MemoryContextAlloc(block_context, size);
	(*cached)->capacity = size;
	cached_bytes += size;
}

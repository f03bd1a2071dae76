/*
 * pulled.c
 *	  What this transaction has pulled without a lease, and so may yet nack.
 */
#include "postgres.h"

#include "backend/pulled.h"
#include "backend/xact.h"

static MqPulled *pulled;
static size_t pulled_count;

void
mq_pulled_add(const MqPulled *message)
{
	pulled = mq_xact_grow(pulled, pulled_count, sizeof(MqPulled));
	pulled[pulled_count++] = *message;
}

MqPulled *
mq_pulled_at(size_t index)
{
	return &pulled[index];
}

size_t
mq_pulled_count(void)
{
	return pulled_count;
}

void
mq_pulled_truncate(size_t count)
{
	pulled_count = count;
}

void
mq_pulled_end(void)
{
	pulled = NULL;
	pulled_count = 0;
}

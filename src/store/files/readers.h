/*
 * readers.h
 *	  Keeping a file until those who were reading it have finished.
 *
 * A backend brackets each stretch from its look at a queue's bounds to its last
 * use of the bytes that it found there.  Brackets nest, hold no user code, and
 * are closed by an abort.  The writer needs none, and its own do nothing.
 */
#ifndef MQ_READERS_H
#define MQ_READERS_H

extern int mq_reading_depth;

extern void mq_readers_install(void);
extern Size mq_readers_size(void);
extern void mq_readers_start(void);
extern void mq_readers_flip(void);
extern void mq_await_readers(void);

static inline void
mq_begin_reading(void)
{
	if (mq_reading_depth++ == 0)
		mq_readers_flip();
}

static inline void
mq_end_reading(void)
{
	Assert(mq_reading_depth > 0);
	if (--mq_reading_depth == 0)
		mq_readers_flip();
}

/*
 * Between two messages of a long search, so that the writer need not wait for
 * all.
 */
static inline void
mq_renew_reading(void)
{
	if (mq_reading_depth == 0)
		return;
	mq_readers_flip();
	mq_readers_flip();
}

#endif

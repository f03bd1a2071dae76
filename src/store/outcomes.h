/*
 * outcomes.h
 *	  The file that keeps how transactions ended, in case pg_xact does not.
 */
#ifndef MQ_OUTCOMES_H
#define MQ_OUTCOMES_H

/*
 * An item of the file.  The outcome is its lowest bit, so items sort by xid.
 */
static inline uint64
mq_outcome(uint64 xid, bool committed)
{
	return xid << 1 | committed;
}

extern void mq_outcomes_write(uint64 *outcomes, size_t count);
extern bool mq_outcomes_find(uint64 xid, bool *committed);

#endif

/*
 * rmgr.h
 *	  The store's WAL records.
 */
#ifndef MQ_RMGR_H
#define MQ_RMGR_H

/*
 * Given a MARK that it cannot read, the 1.0 library closes its store and goes
 * on replaying.  Only a resource manager that it lacks makes it stop, so all
 * that format 2 has added or changed has the second id.
 */
#define MQ_RMGR_ID 203
#define MQ_RMGR2_ID 204

/* The two share one set of kinds.  Only APPEND still has the first id. */
#define MQ_WAL_APPEND 0x00 /* commitlog records, all within one file */
#define MQ_WAL_MARK 0x10   /* an MqImage */
#define MQ_WAL_PACKED 0x80 /* an APPEND as an MqPackedAppend */

/* See upkeep.c. */
#define MQ_WAL_FILE 0x20	/* bytes of a segment or of a list */
#define MQ_WAL_PUBLISH 0x30 /* a topic's new list */
#define MQ_WAL_EXPIRE 0x40	/* a queue's new first offset */
#define MQ_WAL_ERASE 0x50	/* positions of records to overwrite */

#endif

/*
 * rmgr.h
 *	  The store's two WAL records.
 */
#ifndef MQ_RMGR_H
#define MQ_RMGR_H

/*
 * Given a MARK that it cannot read, the 1.0 library closes its store and goes
 * on replaying.  Only a resource manager that it lacks makes it stop, so every
 * MARK since format 2 has the second id.
 */
#define MQ_RMGR_ID 203
#define MQ_MARK_RMGR_ID 204

#define MQ_WAL_APPEND 0x00 /* commitlog records, all within one file */
#define MQ_WAL_MARK 0x10   /* an MqImage */

#endif

/*
 * restore_xid.h
 *	  The transaction id under which a restore appends.
 */
#ifndef MQ_RESTORE_XID_H
#define MQ_RESTORE_XID_H

extern void mq_restore_xid_install(void);
extern uint64 mq_restore_xid(void);

#endif

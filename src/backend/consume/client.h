/*
 * client.h
 *	  Noticing that the client has gone, before consuming in its name.
 */
#ifndef MQ_CLIENT_H
#define MQ_CLIENT_H

extern void mq_client_sleep(long timeout_ms, uint32 wait_event);
extern void mq_client_check_if_late(void);

#endif

/*
 * unconfirmed.h
 *	  Offsets that the worker has given out, and no synchronous standby has yet.
 */
#ifndef MQ_UNCONFIRMED_H
#define MQ_UNCONFIRMED_H

extern bool mq_is_unconfirmed(uint64 position);
extern void mq_wait_for_confirmation(void);

/* For the worker. */
extern void mq_unconfirmed_add(uint64 from, uint64 to);
extern bool mq_unconfirmed_is_full(void);
extern bool mq_note_confirmations(bool asked);
extern long mq_confirmation_sleep_ms(void);

#endif

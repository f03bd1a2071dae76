/*
 * space.h
 *	  Allocating ahead of the senders.
 */
#ifndef MQ_SPACE_H
#define MQ_SPACE_H

extern bool mq_make_room(bool asked);
extern void mq_make_own_room(void);
extern bool mq_may_release_messages(void);
extern uint64 mq_room_to_move(void);
extern void mq_claim_room_to_move(uint64 bytes);
extern void mq_keep_spare_file(uint64 freed_bytes);
extern bool mq_delete_dropped(bool asked);
extern void mq_close_newest_file(void);
extern void mq_release_reserve_file(void);
extern bool mq_measure_space(bool asked);

#endif

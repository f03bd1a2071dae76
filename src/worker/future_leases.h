/*
 * future_leases.h
 *	  Ending the leases and retries that a clock which was ahead has given out.
 */
#ifndef MQ_FUTURE_LEASES_H
#define MQ_FUTURE_LEASES_H

extern bool mq_end_future_leases(bool asked);

#endif

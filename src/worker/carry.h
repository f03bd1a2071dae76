/*
 * carry.h
 *	  Copying waiting messages forward, out of files that are about to go.
 */
#ifndef MQ_CARRY_H
#define MQ_CARRY_H

typedef enum MqCarried
{
	MQ_CARRIED_ALL,
	MQ_CARRIED_SOME,
	MQ_CARRY_BLOCKED
} MqCarried;

extern MqCarried mq_carry_forward(uint64 position);

#endif

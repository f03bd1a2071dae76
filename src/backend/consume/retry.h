/*
 * retry.h
 *	  Changing when a retrying message comes again, or giving it up.
 */
#ifndef MQ_RETRY_H
#define MQ_RETRY_H

#include "backend/consume/member.h"

/* The caller has locked the group.  False unless the message is retrying. */
extern bool mq_retry_change(MqMember *member, const pg_uuid_t *id,
							int64 delay_us, bool dead);

#endif

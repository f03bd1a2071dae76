/*
 * open_member.h
 *	  Opening a group for a call on one of its pending messages.
 */
#ifndef MQ_OPEN_MEMBER_H
#define MQ_OPEN_MEMBER_H

#include "schema/topics.h"

extern MqMember *mq_open_member(NullableDatum topic_name,
								NullableDatum group_name, MqAccess access,
								const MqGroup **group);

#endif

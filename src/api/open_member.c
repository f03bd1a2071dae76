/*
 * open_member.c
 *	  Opening a group for a call on one of its pending messages.
 *
 * Such calls come by the hundred, and finding, locking and checking the topic
 * and group would cost more than the rest.  So the last answer stands until the
 * catalog or the user changes, or the transaction's locks and pins may be gone.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "utils/inval.h"

#include "api/open_member.h"
#include "backend/lock.h"
#include "backend/xact.h"
#include "compat.h"
#include "datum/args.h"
#include "log/request.h"

typedef struct Opened
{
	MqMember *member; /* NULL if there is no answer */
	const MqGroup *group;
	MqTopicRef topic;
	MqAccess access;
	Oid user;
	uint64 epoch;
	uint64 catalog_changes;
} Opened;

static bool
is_named(NullableDatum arg, const char *name)
{
	const text *value = arg.isnull ? NULL : DatumGetTextPP(arg.value);
	size_t length = strlen(name);

	return value && VARSIZE_ANY_EXHDR(value) == length &&
		   memcmp(VARDATA_ANY(value), name, length) == 0;
}

static bool
still_stands(const Opened *last, MqAccess access)
{
	if (!last->member || last->epoch != mq_xact_epoch ||
		last->access != access || last->user != GetUserId() || XactReadOnly)
		return false;

	/* Neither a REVOKE nor a change of settings waits for our locks. */
	AcceptInvalidationMessages();
	return last->catalog_changes == mq_catalog_changes;
}

/* *group is good until the next call into this file or topics.c. */
MqMember *
mq_open_member(NullableDatum topic_name, NullableDatum group_name,
			   MqAccess access, const MqGroup **group)
{
	static Opened last;

	if (still_stands(&last, access) &&
		is_named(topic_name, NameStr(last.topic.name)) &&
		is_named(group_name, last.group->name))
	{
		mq_require_open();
		mq_notice_file_changes();
	}
	else
	{
		last = (Opened){.access = access,
						.user = GetUserId(),
						.epoch = mq_xact_epoch,
						.catalog_changes = mq_catalog_changes};
		mq_open_topic(topic_name, access, &last.topic);
		last.group = mq_open_group(&last.topic, group_name, access,
								   MQ_USE_GROUP);
		last.member = mq_group_member(last.topic.store, last.group, "");
	}
	*group = last.group;
	return last.member;
}

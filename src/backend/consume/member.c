/*
 * member.c
 *	  This transaction as a member of groups, the queues that it claims, and the
 *	  pending messages that it holds.
 *
 * A claim lasts until the transaction ends, or rolls back to before it.
 */
#include "postgres.h"

#include "utils/hsearch.h"

#include "backend/consume/member.h"
#include "backend/xact.h"

typedef struct Known
{
	const MqSubscriber *subscriber;
	MqMember *member;
} Known;

typedef struct Claim
{
	MqMember *member;
	int queue;
} Claim;

static struct
{
	MqMember **members;
	int member_count;
	HTAB *by_subscriber; /* once there is more than one */
	Claim *claims;
	int claim_count;
	MqHolder holder;
} state;

/* NULL if this transaction has not used it. */
MqMember *
mq_member_of(const MqSubscriber *subscriber)
{
	const Known *known;

	if (state.member_count == 0)
		return NULL;
	if (state.members[0]->subscriber == subscriber)
		return state.members[0];
	known = state.by_subscriber ? hash_search(state.by_subscriber, &subscriber,
											  HASH_FIND, NULL) :
								  NULL;
	return known ? known->member : NULL;
}

static MqMember *
add_member(MqTopic *topic, MqSubscriber *subscriber)
{
	HASHCTL control = {.keysize = sizeof(MqSubscriber *),
					   .entrysize = sizeof(Known),
					   .hcxt = mq_xact_context};
	MqMember *member = MemoryContextAllocZero(mq_xact_context,
											  offsetof(MqMember, queues) +
												  subscriber->queues *
													  sizeof(MqMemberQueue));

	member->topic = topic;
	member->subscriber = subscriber;
	member->new_goes_first = subscriber->new_goes_first;
	state.members = mq_xact_grow(state.members, state.member_count,
								 sizeof(MqMember *));
	if (state.member_count > 0 && !state.by_subscriber)
		state.by_subscriber = hash_create("mqstore members", 16, &control,
										  HASH_ELEM | HASH_BLOBS |
											  HASH_CONTEXT);
	if (state.member_count > 0)
		((Known *) hash_search(state.by_subscriber, &subscriber, HASH_ENTER,
							   NULL))
			->member = member;
	return state.members[state.member_count++] = member;
}

/* Takes over a new pin: a member keeps exactly one. */
static MqMember *
member_for(MqTopic *topic, MqSubscriber *subscriber)
{
	MqMember *volatile member = mq_member_of(subscriber);

	if (member)
	{
		pg_atomic_fetch_sub_u32(&subscriber->pins, 1);
		return member;
	}
	PG_TRY();
	{
		mq_xact_join();
		member = add_member(topic, subscriber);
	}
	PG_CATCH();
	{
		mq_subscriber_unpin(&topic->subscribers, subscriber);
		PG_RE_THROW();
	}
	PG_END_TRY();
	return member;
}

/* The consumer is empty for the group itself.  The store is open. */
MqMember *
mq_member(MqTopic *topic, uint64 group, const char *consumer)
{
	Assert(mq_shared->was_opened);
	return member_for(topic, mq_subscriber_pin(&topic->subscribers, group,
											   consumer, true));
}

/* The same for a group, but NULL where that would take memory. */
MqMember *
mq_member_if_known(MqTopic *topic, uint64 group)
{
	MqSubscriber *subscriber = mq_subscriber_pin(&topic->subscribers, group,
												 "", false);

	Assert(mq_shared->was_opened);
	return subscriber ? member_for(topic, subscriber) : NULL;
}

/* The same for one that is being visited, and so cannot go.  We have joined. */
MqMember *
mq_member_in_visit(MqTopic *topic, const MqSubscriber *subscriber)
{
	MqMember *member = mq_member_of(subscriber);

	Assert(mq_xact_has_joined());
	if (member)
		return member;
	member = add_member(topic, unconstify(MqSubscriber *, subscriber));
	pg_atomic_fetch_add_u32(&member->subscriber->pins, 1);
	return member;
}

static bool
has_claimed(const MqMember *member, int queue)
{
	return mq_claimant(member->subscriber, queue) == mq_me();
}

/* Claim a queue, or MQ_NEW_CONSUMER, unless somebody else has. */
bool
mq_claim(MqMember *member, int queue)
{
	if (has_claimed(member, queue))
		return true;
	state.claims = mq_xact_grow(state.claims, state.claim_count,
								sizeof(Claim));
	if (!mq_claim_take(member->subscriber, queue, mq_me()))
		return false;
	state.claims[state.claim_count++] = (Claim){member, queue};
	return true;
}

int
mq_claim_count(void)
{
	return state.claim_count;
}

void
mq_claims_truncate(int count)
{
	while (state.claim_count > count)
	{
		const Claim *claim = &state.claims[--state.claim_count];

		mq_claim_release(claim->member->subscriber, claim->queue);
	}
}

/* To take a hold with.  The caller then says which topic has changed. */
MqHolder *
mq_holder(void)
{
	mq_xact_will_change(NULL);
	state.holder.process = mq_me();
	state.holder.context = mq_xact_context;
	return &state.holder;
}

/* To look at the holds, or to end them. */
MqHolder *
mq_holder_so_far(void)
{
	return &state.holder;
}

/* Whatever committed has been published. */
void
mq_members_end(bool committed)
{
	mq_claims_truncate(0);
	for (int i = 0; i < state.member_count; i++)
	{
		MqMember *member = state.members[i];

		/* Only a hint, so it is written without the lock. */
		if (committed && member->has_pulled)
			member->subscriber->new_goes_first = member->new_goes_first;
		if (member->pulls > 0)
			mq_subscriber_has_pulled(&member->topic->subscribers,
									 member->subscriber);
		mq_subscriber_unpin(&member->topic->subscribers, member->subscriber);
	}
	memset(&state, 0, sizeof(state));
}

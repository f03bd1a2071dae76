/*
 * jobs.c
 *	  Telling the jobs of a parallel restore which topics it is of.
 *
 * pg_restore --jobs creates the topics in one session, the leader, closes that,
 * and at once opens a session for each job.  A job says nothing that a restore
 * of the data alone would not say, and that one must load every topic.  So a
 * session counts as a job only if all this holds:
 *
 * 1. A leader of the same database, role and program has ended without data.
 * 2. The session began its script at that moment.
 * 3. So did another, which is still there.
 *
 * Any doubt makes it no job, which can repeat messages and lose none.  For the
 * same reason, a topic is the restore's if any script has named it since the
 * leader began.  This is in shared memory, since a CREATE that fails names its
 * topic too, and since it must not outlast the restore.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "miscadmin.h"
#include "storage/ipc.h"
#include "storage/proc.h"
#include "utils/guc.h"

#include "clock.h"
#include "compat.h"
#include "dump/jobs.h"
#include "log/request.h"
#include "shared/topic.h"

/* How long a process may take to exit, and a job to connect. */
#define EXIT_US (2 * USECS_PER_SEC)
#define CONNECT_US (5 * USECS_PER_SEC)
#define POLL_US 10000

static struct
{
	uint32 client;
	MqInstant began_at; /* 0 if the session takes no part */
	bool leads;
	bool has_data;
	bool has_looked;
	MqInstant leader_began_at; /* 0 unless it is a job */
} session;

static MqProcess *
my_process(void)
{
	return &mq_processes[MQ_MY_PROC_NUMBER];
}

static bool
is_near(const MqRestoreLeader *leader, MqInstant began_at)
{
	return leader->ended_at != 0 && leader->client == session.client &&
		   began_at > leader->ended_at - EXIT_US &&
		   began_at < leader->ended_at + CONNECT_US;
}

static bool
follows(const MqRestoreLeader *leader, MqInstant began_at)
{
	return is_near(leader, began_at) && began_at < leader->jobs_until;
}

static int64
distance(const MqRestoreLeader *leader)
{
	return Max(leader->ended_at - session.began_at,
			   session.began_at - leader->ended_at);
}

/* No job exits before all have finished, so none begins after that. */
static void
at_exit(int code, Datum argument)
{
	MqInstant now = mq_instant();
	MqRestoreLeader *oldest = &mq_shared->restore_leaders[0];
	MqRestoreLeader *nearest = NULL;

	(void) code;
	(void) argument;
	SpinLockAcquire(&mq_shared->mutex);
	for (int i = 0; i < MQ_RESTORE_LEADERS; i++)
	{
		MqRestoreLeader *leader = &mq_shared->restore_leaders[i];

		if (follows(leader, session.began_at) &&
			(!nearest || distance(leader) < distance(nearest)))
			nearest = leader;
		if (leader->ended_at < oldest->ended_at)
			oldest = leader;
	}
	if (session.leads)
		*oldest = (MqRestoreLeader){session.client, session.began_at, now,
									now + CONNECT_US};
	else if (session.has_data && nearest)
		nearest->jobs_until = Min(nearest->jobs_until, now);
	SpinLockRelease(&mq_shared->mutex);
	mq_jobs_cancel();
}

/* The session has run a dump's settings. */
void
mq_jobs_begin(void)
{
	static bool is_registered;

	if (!mq_shared || strcmp(application_name, "psql") == 0)
		return;
	if (!is_registered)
		before_shmem_exit(at_exit, 0);
	is_registered = true;
	session.client =
		hash_combine(hash_combine(murmurhash32(MyDatabaseId),
								  GetAuthenticatedUserId()),
					 hash_bytes((const unsigned char *) application_name,
								(int) strlen(application_name)));
	session.began_at = mq_instant();
	my_process()->script_client = session.client;
	my_process()->script_leads = false;
	mq_publish(&my_process()->script_since, session.began_at);
}

/* Whether its client may have other sessions in the same restore. */
bool
mq_jobs_takes_part(void)
{
	return session.began_at != 0;
}

/* Its script creates topics. */
void
mq_jobs_lead(void)
{
	if (session.began_at != 0)
		my_process()->script_leads = session.leads = true;
}

/* It has come to data.  A leader that loads them itself has no jobs. */
void
mq_jobs_see_data(void)
{
	if (session.leads)
		mq_jobs_cancel();
	session.has_data = true;
}

/* Its script has ended. */
void
mq_jobs_cancel(void)
{
	if (session.began_at != 0)
		mq_publish(&my_process()->script_since, 0);
	memset(&session, 0, sizeof(session));
}

static MqTopic *
find_topic(Oid relation)
{
	return mq_shared && mq_store_is_open() ?
			   mq_topic_pin(MyDatabaseId, relation) :
			   NULL;
}

/* The restore is of this topic. */
void
mq_jobs_name(Oid relation)
{
	MqTopic *topic = find_topic(relation);

	if (topic)
		mq_publish(&topic->named_at, mq_instant());
}

/* If several leaders could be the session's, this stands for them all. */
static bool
find_leader(MqRestoreLeader *found)
{
	MqInstant began_at = session.began_at;

	found->ended_at = 0;
	SpinLockAcquire(&mq_shared->mutex);
	for (int i = 0; i < MQ_RESTORE_LEADERS; i++)
	{
		const MqRestoreLeader *leader = &mq_shared->restore_leaders[i];

		if (is_near(leader, session.began_at))
			began_at = Min(began_at, leader->began_at);
		if (follows(leader, session.began_at) &&
			(found->ended_at == 0 || leader->jobs_until > found->jobs_until))
			*found = *leader;
	}
	SpinLockRelease(&mq_shared->mutex);
	found->began_at = began_at;
	return found->ended_at != 0;
}

/* Whether another session follows that leader or, for NULL, leads. */
static bool
has_peer(const MqRestoreLeader *leader)
{
	for (int i = 0; i < MaxBackends; i++)
	{
		MqProcess *process = &mq_processes[i];
		MqInstant since = (MqInstant) mq_get(&process->script_since);

		if (since != 0 && process != my_process() &&
			process->script_client == session.client &&
			(leader ? !process->script_leads && follows(leader, since) :
					  process->script_leads))
			return true;
	}
	return false;
}

/* The leader's process may be slow to exit, and the other jobs to connect. */
static MqInstant
look_for_leader(void)
{
	for (;;)
	{
		MqInstant now = mq_instant();
		MqRestoreLeader leader;

		if (now >= session.began_at + EXIT_US || !has_peer(NULL))
		{
			if (!find_leader(&leader))
				return 0;
			if (has_peer(&leader))
				return leader.began_at;
			if (now >= leader.jobs_until)
				return 0;
		}
		CHECK_FOR_INTERRUPTS();
		pg_usleep(POLL_US);
	}
}

/* The first call may wait for a few seconds, just after a leader has ended. */
bool
mq_is_restore_job(void)
{
	if (session.began_at == 0 || session.leads)
		return false;
	if (!session.has_looked)
		session.leader_began_at = look_for_leader();
	session.has_looked = true;
	return session.leader_began_at != 0;
}

/* For a job: whether its restore is of this topic. */
bool
mq_jobs_load(Oid relation)
{
	MqTopic *topic = find_topic(relation);

	return !topic ||
		   (MqInstant) mq_get(&topic->named_at) >= session.leader_began_at;
}

/*
 * client.c
 *	  Noticing that the client has gone, before consuming in its name.
 *
 * A backend learns of that when it next uses the socket.  By then a pull in
 * autocommit, which came in one message with a wait, would have committed.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "storage/ipc.h"
#include "storage/latch.h"
#include "utils/timestamp.h"

#include "backend/consume/client.h"

/*
 * From libpq/libpq.h, which would make the build need Kerberos's and OpenSSL's
 * headers.  The set has the socket first, the latch, and the postmaster.
 */
extern PGDLLIMPORT WaitEventSet *FeBeWaitSet;
extern bool pq_check_connection(void);
#define SOCKET_POSITION 0

/* A client that has sent a statement within this time is taken to be there. */
#define LATE_MS 50

/* Ends the session if its client has gone.  May reset the latch. */
static void
check_client(void)
{
	if (FeBeWaitSet && !pq_check_connection())
		ClientConnectionLost = InterruptPending = true;
	CHECK_FOR_INTERRUPTS();
}

/* Sleep on the latch, and reset it.  Does not return if the client goes. */
void
mq_client_sleep(long timeout_ms, uint32 wait_event)
{
	WaitEvent event = {0};

	if (FeBeWaitSet)
	{
		ModifyWaitEvent(FeBeWaitSet, SOCKET_POSITION, WL_SOCKET_CLOSED, NULL);
		(void) WaitEventSetWait(FeBeWaitSet, timeout_ms, &event, 1,
								wait_event);
	}
	else
		event.events =
			WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_POSTMASTER_DEATH,
					  timeout_ms, wait_event);
	if (event.events & WL_POSTMASTER_DEATH)
		proc_exit(1);
	ResetLatch(MyLatch);
	check_client();
}

/* For a statement that may have waited for something else, such as a lock. */
void
mq_client_check_if_late(void)
{
	if (TimestampDifferenceExceeds(GetCurrentStatementStartTimestamp(),
								   GetCurrentTimestamp(), LATE_MS))
		check_client();
}

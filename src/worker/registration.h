/*
 * registration.h
 *	  What the worker, the launcher and a handler's process are registered with.
 */
#ifndef MQ_REGISTRATION_H
#define MQ_REGISTRATION_H

#include "postmaster/bgworker.h"

/* For a primary only.  As it stands, the server does not restart the process. */
static inline BackgroundWorker
mq_registration(const char *name, const char *main_function)
{
	BackgroundWorker process =
		{.bgw_flags = BGWORKER_SHMEM_ACCESS |
					  BGWORKER_BACKEND_DATABASE_CONNECTION,
		 .bgw_start_time = BgWorkerStart_RecoveryFinished,
		 .bgw_restart_time = BGW_NEVER_RESTART,
		 .bgw_library_name = "mqstore"};

	strlcpy(process.bgw_name, name, BGW_MAXLEN);
	strlcpy(process.bgw_type, name, BGW_MAXLEN);
	strlcpy(process.bgw_function_name, main_function, BGW_MAXLEN);
	return process;
}

#endif

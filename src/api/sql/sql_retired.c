/*
 * sql_retired.c
 *	  The functions that only earlier versions of the extension declare.
 *
 * The server looks up a function's symbol whenever it creates one, as an
 * update from 1.0 and pg_upgrade do.  So a symbol that a released script
 * names has to stay.
 */
#include "postgres.h"

#include "fmgr.h"

#include "schema/extension.h"

#define RETIRED(name) \
	PG_FUNCTION_INFO_V1(name); \
	Datum name(PG_FUNCTION_ARGS) \
	{ \
		(void) fcinfo; \
		mq_report_update_needed(); \
		PG_RETURN_NULL(); \
	} \
	extern int no_such_variable

RETIRED(mq_in_hand);
RETIRED(mq_stat_pending);
RETIRED(mq_dump_rows);
RETIRED(mq_stat_restore);

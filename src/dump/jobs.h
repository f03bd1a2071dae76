/*
 * jobs.h
 *	  Telling the jobs of a parallel restore which topics it is of.
 */
#ifndef MQ_JOBS_H
#define MQ_JOBS_H

extern void mq_jobs_begin(void);
extern bool mq_jobs_takes_part(void);
extern void mq_jobs_lead(void);
extern void mq_jobs_see_data(void);
extern void mq_jobs_cancel(void);
extern void mq_jobs_name(Oid relation);
extern bool mq_is_restore_job(void);
extern bool mq_jobs_load(Oid relation);

#endif

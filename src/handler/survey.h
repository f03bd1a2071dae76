/*
 * survey.h
 *	  Keeping the tasks in step with the groups, and noticing their work.
 */
#ifndef MQ_SURVEY_H
#define MQ_SURVEY_H

/* For the launcher.  False if some task found no memory. */
extern bool mq_survey(bool everything);

#endif

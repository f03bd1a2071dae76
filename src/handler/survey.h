/*
 * survey.h
 *	  Keeping the duties in step with the groups, and noticing their work.
 */
#ifndef MQ_SURVEY_H
#define MQ_SURVEY_H

/* For the launcher.  False if some duty found no memory. */
extern bool mq_survey(bool everything);

#endif

/*
 * id_filters.h
 *	  Giving an id filter to each topic that is sent to once at a high rate.
 */
#ifndef MQ_ID_FILTERS_H
#define MQ_ID_FILTERS_H

extern bool mq_tend_id_filters(bool asked);

#endif

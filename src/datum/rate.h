/*
 * rate.h
 *	  Rates as text, such as 100/s.
 */
#ifndef MQ_RATE_H
#define MQ_RATE_H

#include "pending/flow.h"

extern MqRate mq_rate_arg(NullableDatum arg);
extern Datum mq_rate_text(MqRate rate, bool *is_null);

#endif

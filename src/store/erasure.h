/*
 * erasure.h
 *	  Overwriting a record's message where it stands in the commitlog.
 */
#ifndef MQ_ERASURE_H
#define MQ_ERASURE_H

#include "store/record.h"

extern bool mq_record_can_be_erased(const MqRecord *record);
extern void mq_record_erase(MqRecord *record);
extern const char *mq_stored_record_problem(const MqRecord *record);

#endif

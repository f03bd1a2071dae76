/*
 * jsonb_text.h
 *	  Printing a jsonb body.
 */
#ifndef MQ_JSONB_TEXT_H
#define MQ_JSONB_TEXT_H

#include "utils/jsonb.h"

extern const char *mq_jsonb_text(const Jsonb *value, size_t *length);

#endif

/*
 * crc.h
 *	  CRC32C, in the fastest form that the processor has.
 */
#ifndef MQ_CRC_H
#define MQ_CRC_H

#include "port/pg_crc32c.h"

/* Of a structure's bytes from one offset up to another. */
extern pg_crc32c mq_crc(const void *start, size_t from, size_t to);

#endif

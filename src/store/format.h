/*
 * format.h
 *	  An image's checksum and version.
 */
#ifndef MQ_FORMAT_H
#define MQ_FORMAT_H

#include "store/old_format.h"

#define MQ_IMAGE_MAGIC 0x5453514D /* "MQST" on a little-endian machine */
#define MQ_FORMAT_VERSION 3

extern pg_crc32c mq_image_crc(const MqImage *image);
extern MqImage *mq_image_seal(StringInfo buffer);
extern const MqImage *mq_image_decode(const MqImage *stored, size_t size,
									  const char **problem);

#endif

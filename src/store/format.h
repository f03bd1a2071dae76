/*
 * format.h
 *	  An image's checksum and version, and the way to and from older formats.
 */
#ifndef MQ_FORMAT_H
#define MQ_FORMAT_H

#include "store/image.h"

#define MQ_IMAGE_MAGIC 0x5453514D /* "MQST" on a little-endian machine */
#define MQ_FORMAT_1 1
#define MQ_FORMAT_VERSION 2

extern MqImage *mq_image_seal(StringInfo buffer, uint32 format);
extern const MqImage *mq_image_decode(const MqImage *stored, size_t size,
									  const char **problem);
extern const MqImage *mq_image_encode(const MqImage *image);

#endif

/*
 * old_format.h
 *	  Reading the images that earlier releases wrote.
 */
#ifndef MQ_OLD_FORMAT_H
#define MQ_OLD_FORMAT_H

#include "store/image.h"

#define MQ_FORMAT_1 1 /* of mqstore 1.0 */
#define MQ_FORMAT_2 2 /* of mqstore 1.1 */

extern bool mq_image_convert(const MqImage *old, StringInfo buffer);

#endif

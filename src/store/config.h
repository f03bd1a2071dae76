/*
 * config.h
 *	  The JSON files under config/.
 */
#ifndef MQ_CONFIG_H
#define MQ_CONFIG_H

#include "store/image.h"

extern void mq_config_write(const MqImage *image);

#endif

/*
 * launch.h
 *	  Starting the launcher of handlers, once there is a handler.
 */
#ifndef MQ_LAUNCH_H
#define MQ_LAUNCH_H

extern bool mq_keep_launcher(bool asked);

#endif

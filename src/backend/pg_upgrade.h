/*
 * pg_upgrade.h
 *	  Bringing the store into the new cluster while pg_upgrade runs.
 */
#ifndef MQ_PG_UPGRADE_H
#define MQ_PG_UPGRADE_H

extern void mq_pg_upgrade_install(void);

#endif

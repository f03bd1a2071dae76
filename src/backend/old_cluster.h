/*
 * old_cluster.h
 *	  What can be read from the files of the cluster that pg_upgrade leaves.
 */
#ifndef MQ_OLD_CLUSTER_H
#define MQ_OLD_CLUSTER_H

#include "access/transam.h"

#include "store/pack.h"

extern char *mq_old_cluster_find(FullTransactionId next_xid, uint64 *system);
extern bool mq_old_cluster_is_stopped(const char *directory, uint64 system);
extern bool mq_old_cluster_has_same_checkpoint(const char *directory);
extern MqPacking mq_old_cluster_unreadable_packing(const char *directory);

#endif

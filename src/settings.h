/*
 * settings.h
 *	  The mqstore.* configuration parameters.
 */
#ifndef MQ_SETTINGS_H
#define MQ_SETTINGS_H

typedef enum MqFlushType
{
	MQ_SYNC_FLUSH,
	MQ_ASYNC_FLUSH
} MqFlushType;

typedef enum MqAssumption
{
	MQ_ASSUME_NOTHING,
	MQ_ASSUME_ABORTED,
	MQ_ASSUME_COMMITTED
} MqAssumption;

#define MQ_MEGABYTE ((uint64) 1024 * 1024)

extern int mq_flush_disk_type;
extern int mq_flush_interval_ms;
extern int mq_commitlog_file_mb;
extern int mq_consumequeue_file_entries;
extern int mq_index_slots;
extern int mq_index_entries;
extern int mq_retention_s;
extern int mq_max_retention_s;
extern int mq_erase_within_s;
extern int mq_restore_timeout_s;
extern int mq_max_size_mb;
extern int mq_min_free_disk_mb;
extern int mq_max_message_bytes;
extern int mq_max_pull_bytes;
extern int mq_max_pending;
extern int mq_shared_memory_mb;
extern int mq_max_handler_workers;
extern bool mq_skip_damaged;
extern bool mq_accept_store;
extern int mq_unknown_outcome;

extern void mq_define_settings(void);

#endif

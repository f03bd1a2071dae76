/*
 * setting.h
 *	  A topic's settings, as the store has them.
 */
#ifndef MQ_SETTING_H
#define MQ_SETTING_H

/* The numbers are part of the format. */
typedef enum MqTopicSetting
{
	MQ_SET_RETENTION,
	MQ_SET_MAX_RETENTION,
	MQ_SET_MAX_BYTES,
	MQ_SET_COMPACT_AFTER,

	/* The store sets these itself; a topic's owner cannot. */
	MQ_SET_RESTORING,	 /* when a restore last loaded it */
	MQ_SET_KEY_ENCODING, /* see backend/send/key_queue.c */
	MQ_TOPIC_SETTINGS
} MqTopicSetting;

#define MQ_UNSET 0
#define MQ_FOREVER PG_INT64_MAX

/* About 2,000 years each, so that the time that long ago is a valid one. */
#define MQ_MAX_SETTING (INT64CONST(1) << 56)
#define MQ_MAX_SETTING_MONTHS 24000

typedef struct MqSetting
{
	uint64 version; /* of the operation that set it */
	int64 months;
	int64 value; /* MQ_UNSET, MQ_FOREVER, or 1 + microseconds or bytes */
} MqSetting;

static inline MqSetting
mq_setting_of(int64 months, int64 amount)
{
	return (MqSetting){.months = months, .value = amount + 1};
}

static inline int64
mq_setting_amount(const MqSetting *setting)
{
	return setting->value - 1;
}

static inline bool
mq_setting_is_sound(int64 months, int64 value)
{
	return months >= 0 && months <= MQ_MAX_SETTING_MONTHS && value >= 0 &&
		   (value <= MQ_MAX_SETTING + 1 || value == MQ_FOREVER);
}

#endif

/*
 * config.c
 *	  The JSON files under config/.  They are for people and tools; the store
 *	  never reads them, and so neither syncs them nor minds a failure.
 */
#include "postgres.h"

#include "mb/pg_wchar.h"
#include "storage/fd.h"
#include "utils/json.h"

#include "store/checkpoint.h"
#include "store/directory.h"

typedef void (*TopicWriter)(StringInfo json, const MqTopicImage *topic);

/* A name has its database's encoding: what is not UTF-8 is shown as LATIN1. */
static void
add_name(StringInfo json, const char *label, const char *name)
{
	unsigned char utf8[2 * NAMEDATALEN] = {0};

	if (!pg_verify_mbstr(PG_UTF8, name, strlen(name), true))
	{
		unsigned char *p = utf8;

		for (; *name; name++)
			p += pg_utf_mblen(unicode_to_utf8((unsigned char) *name, p));
		name = (const char *) utf8;
	}
	appendStringInfo(json, "\"%s\": ", label);
	escape_json(json, name);
	appendStringInfoString(json, ", ");
}

static void
begin_row(StringInfo json, const MqTopicImage *topic)
{
	appendStringInfoString(json, json->len > 1 ? ",\n  {" : "\n  {");
	add_name(json, "topic", topic->head.name);
	appendStringInfo(json, "\"database\": %u, \"relation\": %u, ",
					 topic->head.database, topic->head.relation);
}

static void
write_topic(StringInfo json, const MqTopicImage *topic)
{
	begin_row(json, topic);
	add_name(json, "directory", topic->dir);
	appendStringInfo(json, "\"queues\": %d}", topic->head.queues);
}

static void
write_groups(StringInfo json, const MqTopicImage *topic)
{
	for (uint32 i = 0; i < topic->subscribers; i++)
	{
		const MqSubscriberImage *group = mq_image_subscriber(topic, i);

		if (group->consumer[0] != '\0')
			continue;
		begin_row(json, topic);
		add_name(json, "group", group->group_name);
		appendStringInfo(json, "\"broadcast\": %s, \"keep_unread\": %s}",
						 group->flags & MQ_GROUP_BROADCAST ? "true" : "false",
						 group->flags & MQ_GROUP_KEEP_UNREAD ? "true" :
															   "false");
	}
}

static const char *
group_name(const MqTopicImage *topic, uint64 group)
{
	for (uint32 i = 0; i < topic->subscribers; i++)
	{
		const MqSubscriberImage *other = mq_image_subscriber(topic, i);

		if (other->group == group && other->consumer[0] == '\0')
			return other->group_name;
	}
	return "";
}

static void
write_offsets(StringInfo json, const MqTopicImage *topic)
{
	for (uint32 i = 0; i < topic->subscribers; i++)
	{
		const MqSubscriberImage *subscriber = mq_image_subscriber(topic, i);

		if (subscriber->flags & MQ_GROUP_BROADCAST)
			continue;
		begin_row(json, topic);
		add_name(json, "group", group_name(topic, subscriber->group));
		if (subscriber->consumer[0] != '\0')
			add_name(json, "consumer", subscriber->consumer);
		appendStringInfoString(json, "\"offsets\": [");
		for (int q = 0; q < topic->head.queues; q++)
			appendStringInfo(json, "%s%lld", q > 0 ? ", " : "",
							 (long long) mq_image_positions(subscriber)[q]
								 .offset);
		appendStringInfoString(json, "]}");
	}
}

static void
write_file(const char *path, const MqImage *image, TopicWriter writer)
{
	const char *temporary = MQ_CONFIG_DIR "/next";
	StringInfoData json;

	initStringInfo(&json);
	appendStringInfoChar(&json, '[');
	mq_foreach_topic_image(topic, image)
		writer(&json, topic);
	appendStringInfoString(&json, "\n]\n");

	if (mq_write_whole_file(temporary, json.data, json.len, LOG) &&
		rename(temporary, path) != 0)
		ereport(LOG, (errcode_for_file_access(),
					  errmsg("could not rename file \"%s\" to \"%s\": %m",
							 temporary, path)));
	pfree(json.data);
}

void
mq_config_write(const MqImage *image)
{
	(void) MakePGDirectory(MQ_CONFIG_DIR);
	write_file(MQ_CONFIG_DIR "/topics.json", image, write_topic);
	write_file(MQ_CONFIG_DIR "/subscriptionGroup.json", image, write_groups);
	write_file(MQ_CONFIG_DIR "/consumerOffset.json", image, write_offsets);
}

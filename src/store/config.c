/*
 * config.c
 *	  The JSON files under config/.  They are for people and tools; the store
 *	  never reads them, and so neither syncs them nor minds a failure.
 */
#include "postgres.h"

#include "mb/pg_wchar.h"
#include "nodes/pg_list.h"
#include "storage/fd.h"
#include "utils/builtins.h"
#include "utils/json.h"

#include "store/config.h"
#include "yield.h"

/* A file's rows go out one by one: together they can be large. */
typedef struct Output
{
	FILE *file;
	bool has_rows;
	StringInfoData row;
} Output;

typedef void (*TopicWriter)(Output *output, const MqTopicImage *topic);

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

static StringInfo
begin_row(Output *output, const MqTopicImage *topic)
{
	StringInfo json = &output->row;

	resetStringInfo(json);
	add_name(json, "topic", topic->head.name);
	appendStringInfo(json, "\"database\": %u, \"relation\": %u, ",
					 topic->head.database, topic->head.relation);
	return json;
}

static void
end_row(Output *output)
{
	(void) fprintf(output->file, "%s\n  {%s}", output->has_rows ? "," : "",
				   output->row.data);
	output->has_rows = true;
}

static void
write_topic(Output *output, const MqTopicImage *topic)
{
	StringInfo json = begin_row(output, topic);

	add_name(json, "directory", topic->dir);
	appendStringInfo(json, "\"queues\": %d", topic->head.queues);
	end_row(output);
}

static void
write_groups(Output *output, const MqTopicImage *topic)
{
	mq_foreach_subscriber_image(group, topic)
	{
		StringInfo json;

		if (group->consumer[0] != '\0')
			continue;
		json = begin_row(output, topic);
		add_name(json, "group", group->group_name);
		appendStringInfo(json, "\"broadcast\": %s, \"keep_unread\": %s",
						 group->flags & MQ_GROUP_BROADCAST ? "true" : "false",
						 group->flags & MQ_GROUP_KEEP_UNREAD ? "true" :
															   "false");
		end_row(output);
	}
}

/* By group, and each group before its consumers. */
static int
compare_subscribers(const ListCell *a, const ListCell *b)
{
	const MqSubscriberImage *left = lfirst(a);
	const MqSubscriberImage *right = lfirst(b);

	if (left->group != right->group)
		return left->group < right->group ? -1 : 1;
	return strcmp(left->consumer, right->consumer);
}

static void
write_bookmarks(Output *output, const MqTopicImage *topic,
				const char *group_name, const MqSubscriberImage *subscriber)
{
	StringInfo json = begin_row(output, topic);

	add_name(json, "group", group_name);
	if (subscriber->consumer[0] != '\0')
		add_name(json, "consumer", subscriber->consumer);
	appendStringInfoString(json, "\"offsets\": [");
	for (int q = 0; q < topic->head.queues; q++)
	{
		char digits[MAXINT8LEN + 1];

		if (q > 0)
			appendStringInfoString(json, ", ");
		appendBinaryStringInfo(
			json, digits,
			pg_lltoa(mq_image_bookmarks(subscriber)[q].offset, digits));
	}
	appendStringInfoChar(json, ']');
	end_row(output);
}

static void
write_offsets(Output *output, const MqTopicImage *topic)
{
	const MqSubscriberImage *group = NULL;
	List *sorted = NIL;
	ListCell *cell;

	mq_foreach_subscriber_image(subscriber, topic)
		sorted = lappend(sorted, unconstify(MqSubscriberImage *, subscriber));
	list_sort(sorted, compare_subscribers);
	foreach(cell, sorted)
	{
		const MqSubscriberImage *subscriber = lfirst(cell);

		mq_yield();
		if (subscriber->consumer[0] == '\0')
			group = subscriber;
		if (!(subscriber->flags & MQ_GROUP_BROADCAST))
			write_bookmarks(output, topic,
							group && group->group == subscriber->group ?
								group->group_name :
								"",
							subscriber);
	}
	list_free(sorted);
}

/* False, with errno, if that fails. */
static bool
write_rows(const char *path, const MqImage *image, TopicWriter writer)
{
	Output output = {.file = AllocateFile(path, PG_BINARY_W)};
	bool failed;

	if (!output.file)
		return false;
	initStringInfo(&output.row);
	(void) fputs("[", output.file);
	mq_foreach_topic_image(topic, image)
	{
		writer(&output, topic);
		mq_yield();
	}
	(void) fputs("\n]\n", output.file);
	pfree(output.row.data);
	failed = ferror(output.file);
	return FreeFile(output.file) == 0 && !failed;
}

static void
write_file(const char *path, const MqImage *image, TopicWriter writer)
{
	const char *temporary = MQ_CONFIG_DIR "/next";

	if (!write_rows(temporary, image, writer) || rename(temporary, path) != 0)
		ereport(LOG, (errcode_for_file_access(),
					  errmsg("could not write file \"%s\": %m", path)));
}

void
mq_config_write(const MqImage *image)
{
	(void) MakePGDirectory(MQ_CONFIG_DIR);
	write_file(MQ_CONFIG_DIR "/topics.json", image, write_topic);
	write_file(MQ_CONFIG_DIR "/subscriptionGroup.json", image, write_groups);
	write_file(MQ_CONFIG_DIR "/consumerOffset.json", image, write_offsets);
}

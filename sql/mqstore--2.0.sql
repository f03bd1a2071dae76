\echo Use "CREATE EXTENSION mqstore" to load this file. \quit

-- The extension's schema is on the search path here, and other roles may be
-- able to create objects in it.  An operator or function of theirs is chosen
-- over pg_catalog's if it fits the arguments better, so every call must fit
-- exactly: a regclass, for one, is cast to oid before it is compared.

-- Topics

CREATE SCHEMA mq;
GRANT USAGE ON SCHEMA mq TO PUBLIC;
COMMENT ON SCHEMA mq IS 'the topics of mqstore, one foreign table each';

CREATE TYPE mq_message AS (
    id uuid,
    topic text,
    queue integer,
    queue_offset bigint,
    key text,
    extra_keys text[],
    tag text,
    headers jsonb,
    body text,
    body_bytes bytea,
    sent_at timestamptz,
    stored_at timestamptz,
    attempt integer,
    log_offset bigint
);
COMMENT ON TYPE mq_message IS 'a message, as it is pulled or read';

CREATE FUNCTION mq_fdw_handler()
RETURNS fdw_handler AS 'MODULE_PATHNAME' LANGUAGE c STRICT;
COMMENT ON FUNCTION mq_fdw_handler IS 'handler of the wrapper mqstore';

CREATE FUNCTION mq_fdw_validator(text[], oid)
RETURNS void AS 'MODULE_PATHNAME' LANGUAGE c STRICT;
COMMENT ON FUNCTION mq_fdw_validator IS 'validator of the wrapper mqstore';

CREATE FOREIGN DATA WRAPPER mqstore
    HANDLER mq_fdw_handler VALIDATOR mq_fdw_validator;
COMMENT ON FOREIGN DATA WRAPPER mqstore IS 'shows topics as tables';

CREATE SERVER mqstore FOREIGN DATA WRAPPER mqstore;
GRANT USAGE ON FOREIGN SERVER mqstore TO PUBLIC;
COMMENT ON SERVER mqstore IS 'the message store of this cluster';

CREATE FUNCTION mq_create_topic(topic text, queues bigint DEFAULT NULL)
RETURNS boolean AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION mq_create_topic IS 'create a topic; false if it exists';

CREATE FUNCTION mq_drop_topic(topic text, if_exists boolean DEFAULT false)
RETURNS boolean AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION mq_drop_topic IS 'drop a topic, its messages and groups';

CREATE FUNCTION mq_alter_topic(topic text, setting text, value anycompatible)
RETURNS void AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION mq_alter_topic IS
    'change one of a topic''s settings; NULL restores the default';

CREATE FUNCTION mq_erase(topic text, key anycompatible) RETURNS bigint
AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION mq_erase IS
    'remove whatever has a key, extra key or id, in any state';

-- Sending

CREATE FUNCTION mq_send(topic text, body text,
                        key anycompatible DEFAULT NULL::text,
                        tag text DEFAULT NULL, headers jsonb DEFAULT NULL,
                        extra_keys text[] DEFAULT NULL,
                        queue bigint DEFAULT NULL, delay interval DEFAULT NULL,
                        deliver_at timestamptz DEFAULT NULL)
RETURNS uuid AS 'MODULE_PATHNAME', 'mq_send_text' LANGUAGE c;
COMMENT ON FUNCTION mq_send(text, text, anycompatible, text, jsonb, text[],
                            bigint, interval, timestamptz) IS
    'send a message with a text body when the transaction commits';

CREATE FUNCTION mq_send(topic text, body json,
                        key anycompatible DEFAULT NULL::text,
                        tag text DEFAULT NULL, headers jsonb DEFAULT NULL,
                        extra_keys text[] DEFAULT NULL,
                        queue bigint DEFAULT NULL, delay interval DEFAULT NULL,
                        deliver_at timestamptz DEFAULT NULL)
RETURNS uuid AS 'MODULE_PATHNAME', 'mq_send_text' LANGUAGE c;
COMMENT ON FUNCTION mq_send(text, json, anycompatible, text, jsonb, text[],
                            bigint, interval, timestamptz) IS
    'send a message with a json body when the transaction commits';

CREATE FUNCTION mq_send(topic text, body jsonb,
                        key anycompatible DEFAULT NULL::text,
                        tag text DEFAULT NULL, headers jsonb DEFAULT NULL,
                        extra_keys text[] DEFAULT NULL,
                        queue bigint DEFAULT NULL, delay interval DEFAULT NULL,
                        deliver_at timestamptz DEFAULT NULL)
RETURNS uuid AS 'MODULE_PATHNAME', 'mq_send_jsonb' LANGUAGE c;
COMMENT ON FUNCTION mq_send(text, jsonb, anycompatible, text, jsonb, text[],
                            bigint, interval, timestamptz) IS
    'send a message with a jsonb body when the transaction commits';

CREATE FUNCTION mq_send(topic text, body bytea,
                        key anycompatible DEFAULT NULL::text,
                        tag text DEFAULT NULL, headers jsonb DEFAULT NULL,
                        extra_keys text[] DEFAULT NULL,
                        queue bigint DEFAULT NULL, delay interval DEFAULT NULL,
                        deliver_at timestamptz DEFAULT NULL)
RETURNS uuid AS 'MODULE_PATHNAME', 'mq_send_bytea' LANGUAGE c;
COMMENT ON FUNCTION mq_send(text, bytea, anycompatible, text, jsonb, text[],
                            bigint, interval, timestamptz) IS
    'send a message with a bytea body when the transaction commits';

-- Sending once, and taking back

CREATE FUNCTION mq_id(dedup_key text)
RETURNS uuid AS 'MODULE_PATHNAME' LANGUAGE c IMMUTABLE PARALLEL SAFE;
COMMENT ON FUNCTION mq_id IS 'the id that mq_send_once gives to a dedup key';

CREATE FUNCTION mq_send_once(topic text, dedup_key text, body text,
                             key anycompatible DEFAULT NULL::text,
                             tag text DEFAULT NULL, headers jsonb DEFAULT NULL,
                             extra_keys text[] DEFAULT NULL,
                             queue bigint DEFAULT NULL,
                             delay interval DEFAULT NULL,
                             deliver_at timestamptz DEFAULT NULL)
RETURNS uuid AS 'MODULE_PATHNAME', 'mq_send_text' LANGUAGE c;
COMMENT ON FUNCTION mq_send_once(text, text, text, anycompatible, text, jsonb,
                                 text[], bigint, interval, timestamptz) IS
    'send a text body unless the topic has that id; NULL if it has';

CREATE FUNCTION mq_send_once(topic text, dedup_key text, body json,
                             key anycompatible DEFAULT NULL::text,
                             tag text DEFAULT NULL, headers jsonb DEFAULT NULL,
                             extra_keys text[] DEFAULT NULL,
                             queue bigint DEFAULT NULL,
                             delay interval DEFAULT NULL,
                             deliver_at timestamptz DEFAULT NULL)
RETURNS uuid AS 'MODULE_PATHNAME', 'mq_send_text' LANGUAGE c;
COMMENT ON FUNCTION mq_send_once(text, text, json, anycompatible, text, jsonb,
                                 text[], bigint, interval, timestamptz) IS
    'send a json body unless the topic has that id; NULL if it has';

CREATE FUNCTION mq_send_once(topic text, dedup_key text, body jsonb,
                             key anycompatible DEFAULT NULL::text,
                             tag text DEFAULT NULL, headers jsonb DEFAULT NULL,
                             extra_keys text[] DEFAULT NULL,
                             queue bigint DEFAULT NULL,
                             delay interval DEFAULT NULL,
                             deliver_at timestamptz DEFAULT NULL)
RETURNS uuid AS 'MODULE_PATHNAME', 'mq_send_jsonb' LANGUAGE c;
COMMENT ON FUNCTION mq_send_once(text, text, jsonb, anycompatible, text, jsonb,
                                 text[], bigint, interval, timestamptz) IS
    'send a jsonb body unless the topic has that id; NULL if it has';

CREATE FUNCTION mq_send_once(topic text, dedup_key text, body bytea,
                             key anycompatible DEFAULT NULL::text,
                             tag text DEFAULT NULL, headers jsonb DEFAULT NULL,
                             extra_keys text[] DEFAULT NULL,
                             queue bigint DEFAULT NULL,
                             delay interval DEFAULT NULL,
                             deliver_at timestamptz DEFAULT NULL)
RETURNS uuid AS 'MODULE_PATHNAME', 'mq_send_bytea' LANGUAGE c;
COMMENT ON FUNCTION mq_send_once(text, text, bytea, anycompatible, text, jsonb,
                                 text[], bigint, interval, timestamptz) IS
    'send a bytea body unless the topic has that id; NULL if it has';

CREATE FUNCTION mq_uncommitted(topic text DEFAULT NULL)
RETURNS TABLE (due_at timestamptz,
               id uuid, topic text, queue integer, queue_offset bigint,
               key text, extra_keys text[], tag text, headers jsonb, body text,
               body_bytes bytea, sent_at timestamptz, stored_at timestamptz,
               attempt integer, log_offset bigint)
AS 'MODULE_PATHNAME' LANGUAGE c PARALLEL RESTRICTED;
COMMENT ON FUNCTION mq_uncommitted IS
    'list what this transaction has sent so far';

CREATE FUNCTION mq_cancel(topic text, id uuid)
RETURNS boolean AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION mq_cancel IS
    'remove a delayed message; false if it is not delayed';

CREATE FUNCTION mq_reschedule(topic text, id uuid, delay interval DEFAULT NULL,
                              deliver_at timestamptz DEFAULT NULL)
RETURNS boolean AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION mq_reschedule IS
    'give a delayed message another time; false if it is not delayed';

-- Reading without consuming

CREATE FUNCTION mq_messages(topic text, queue bigint DEFAULT NULL,
                            from_offset bigint DEFAULT NULL,
                            since timestamptz DEFAULT NULL,
                            until timestamptz DEFAULT NULL,
                            tags text[] DEFAULT NULL,
                            max_messages bigint DEFAULT NULL)
RETURNS SETOF mq_message AS 'MODULE_PATHNAME' LANGUAGE c STABLE
PARALLEL RESTRICTED;
COMMENT ON FUNCTION mq_messages IS 'read a topic, oldest first';

CREATE FUNCTION mq_find_key(topic text, key anycompatible,
                            since timestamptz DEFAULT NULL,
                            until timestamptz DEFAULT NULL,
                            max_messages bigint DEFAULT 32)
RETURNS SETOF mq_message AS 'MODULE_PATHNAME' LANGUAGE c STABLE ROWS 4
PARALLEL RESTRICTED;
COMMENT ON FUNCTION mq_find_key IS
    'find messages by key, extra key or id, newest first';

-- Groups

-- The library reads this table by column number, and writes it as it would a
-- catalog, so it must be a heap.  From "role" on, NULL stands for the default,
-- so that dumps without those columns restore.
CREATE TABLE mq_group_settings (
    topic regclass NOT NULL,
    consumer_group name NOT NULL,
    id bigint NOT NULL,
    tags text[] NOT NULL,
    filter jsonpath NOT NULL,
    start_latest boolean NOT NULL,
    broadcast boolean NOT NULL,
    ordered boolean NOT NULL,
    max_attempts integer NOT NULL,
    retry_delays interval[] NOT NULL,
    keep_unread boolean NOT NULL,
    role name,
    paused boolean,
    ordered_by_key boolean,
    handler text,
    workers integer,
    batch integer,
    handler_timeout interval,
    handler_database oid,
    handler_runs_as name,
    handler_owned_by name,
    -- The three roles above.  Their names are those of when they were set.
    role_id oid,
    handler_runs_as_id oid,
    handler_owned_by_id oid,
    row_version smallint,   -- tells the rows of older dumps
    topic_name text,        -- in a dump only, in place of the topic
    max_leased integer,
    max_per_key integer,
    rate text,
    rate_per_key text,
    share_queues boolean,
    PRIMARY KEY (topic, consumer_group),
    CONSTRAINT mq_group_settings_id_key UNIQUE (topic, id)
) USING heap;
GRANT SELECT ON mq_group_settings TO PUBLIC;    -- for pg_dump
COMMENT ON TABLE mq_group_settings IS
    'the settings of groups; change them with mq_subscribe or mq_alter_group';

CREATE FUNCTION mq_group_settings_changed()
RETURNS trigger AS 'MODULE_PATHNAME' LANGUAGE c;
REVOKE ALL ON FUNCTION mq_group_settings_changed FROM PUBLIC;
COMMENT ON FUNCTION mq_group_settings_changed IS
    'tell the store of groups that a dump restores';

CREATE TRIGGER mq_group_settings_changed
    AFTER INSERT OR UPDATE OR DELETE ON mq_group_settings
    FOR EACH ROW EXECUTE FUNCTION mq_group_settings_changed();
ALTER TABLE mq_group_settings ENABLE ALWAYS TRIGGER mq_group_settings_changed;
COMMENT ON TRIGGER mq_group_settings_changed ON mq_group_settings IS
    'tell the store of groups that a dump restores';

CREATE FUNCTION mq_subscribe(topic text, consumer_group text,
                             tags text[] DEFAULT NULL,
                             filter jsonpath DEFAULT NULL,
                             start text DEFAULT NULL,
                             broadcast boolean DEFAULT NULL,
                             ordered boolean DEFAULT NULL,
                             max_attempts bigint DEFAULT NULL,
                             retry_delays interval[] DEFAULT NULL,
                             keep_unread boolean DEFAULT NULL,
                             role name DEFAULT NULL)
RETURNS boolean AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION mq_subscribe IS
    'create a group (true) or change its settings (false)';

CREATE FUNCTION mq_alter_group(topic text, consumer_group text, setting text,
                               value anycompatible)
RETURNS void AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION mq_alter_group IS
    'change one setting of a group; NULL restores its default';

CREATE FUNCTION mq_unsubscribe(topic text, consumer_group text)
RETURNS boolean AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION mq_unsubscribe IS 'drop a group; false if there was none';

CREATE FUNCTION mq_drop_consumer(topic text, consumer_group text, consumer text)
RETURNS boolean AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION mq_drop_consumer IS
    'forget a consumer of a broadcast group; false if there was none';

CREATE FUNCTION mq_seek(topic text, consumer_group text,
                        start text DEFAULT NULL,
                        since timestamptz DEFAULT NULL,
                        queue bigint DEFAULT NULL,
                        to_offset bigint DEFAULT NULL,
                        consumer text DEFAULT NULL)
RETURNS void AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION mq_seek IS 'move a group, to replay or to skip messages';

-- Consuming

CREATE FUNCTION mq_pull(topic text, consumer_group text,
                        max_messages bigint DEFAULT 32,
                        lease interval DEFAULT NULL,
                        consumer text DEFAULT NULL)
RETURNS SETOF mq_message AS 'MODULE_PATHNAME' LANGUAGE c ROWS 32;
COMMENT ON FUNCTION mq_pull IS
    'take a group''s next messages; it moves on when the transaction commits';

CREATE FUNCTION mq_next(topic text, consumer_group text, lease interval,
                        done uuid[] DEFAULT NULL,
                        attempts bigint[] DEFAULT NULL,
                        max_messages bigint DEFAULT 1,
                        consumer text DEFAULT NULL)
RETURNS SETOF mq_message AS 'MODULE_PATHNAME' LANGUAGE c ROWS 1;
COMMENT ON FUNCTION mq_next IS
    'acknowledge the messages that are done, and lease the next';

CREATE FUNCTION mq_wait(topic text, consumer_group text, timeout interval,
                        consumer text DEFAULT NULL)
RETURNS boolean AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION mq_wait IS
    'wait until a pull may find something; false at the timeout';

CREATE FUNCTION mq_wait_any(topics text[], consumer_group text,
                            timeout interval, consumer text DEFAULT NULL)
RETURNS text AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION mq_wait_any IS
    'wait for the first topic from which a pull may find something';

CREATE FUNCTION mq_ack(topic text, consumer_group text, id uuid,
                       attempt bigint DEFAULT NULL)
RETURNS boolean AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION mq_ack IS 'end a lease: the message has been handled';

CREATE FUNCTION mq_extend(topic text, consumer_group text, id uuid,
                          lease interval, attempt bigint DEFAULT NULL)
RETURNS boolean AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION mq_extend IS 'let a lease run so long from now';

CREATE FUNCTION mq_nack(topic text, consumer_group text, id uuid,
                        delay interval DEFAULT NULL, reason text DEFAULT NULL,
                        dead boolean DEFAULT false,
                        attempt bigint DEFAULT NULL)
RETURNS boolean AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION mq_nack IS
    'have a message delivered again later, or make it a dead letter';

CREATE FUNCTION mq_release(topic text, consumer_group text, id uuid,
                           delay interval DEFAULT NULL,
                           attempt bigint DEFAULT NULL)
RETURNS boolean AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION mq_release IS 'hand a message back, with no failure counted';

CREATE FUNCTION mq_pending(topic text, consumer_group text DEFAULT NULL)
RETURNS TABLE (state text, consumer_group text, due_at timestamptz, reason text,
               id uuid, topic text, queue integer, queue_offset bigint,
               key text, extra_keys text[], tag text, headers jsonb, body text,
               body_bytes bytea, sent_at timestamptz, stored_at timestamptz,
               attempt integer, log_offset bigint)
AS 'MODULE_PATHNAME' LANGUAGE c PARALLEL RESTRICTED;
COMMENT ON FUNCTION mq_pending IS
    'list the messages that are delayed, leased, retrying or dead';

CREATE FUNCTION mq_dead_letters(topic text, consumer_group text)
RETURNS TABLE (reason text,
               id uuid, topic text, queue integer, queue_offset bigint,
               key text, extra_keys text[], tag text, headers jsonb, body text,
               body_bytes bytea, sent_at timestamptz, stored_at timestamptz,
               attempt integer, log_offset bigint)
AS 'MODULE_PATHNAME' LANGUAGE c PARALLEL RESTRICTED;
COMMENT ON FUNCTION mq_dead_letters IS 'list a group''s dead letters';

CREATE FUNCTION mq_redrive(topic text, consumer_group text, id uuid)
RETURNS boolean AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION mq_redrive IS 'deliver a dead letter again, from attempt 1';

CREATE FUNCTION mq_discard(topic text, consumer_group text, id uuid)
RETURNS boolean AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION mq_discard IS 'forget a dead letter';

CREATE FUNCTION mq_peek(topic text, consumer_group text,
                        max_messages bigint DEFAULT 32,
                        consumer text DEFAULT NULL)
RETURNS SETOF mq_message
AS 'MODULE_PATHNAME' LANGUAGE c ROWS 32 PARALLEL RESTRICTED;
COMMENT ON FUNCTION mq_peek IS
    'list a group''s due retries and unread messages, without consuming them';

CREATE FUNCTION mq_retry(topic text, consumer_group text, id uuid,
                         delay interval DEFAULT NULL, dead boolean DEFAULT false)
RETURNS boolean AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION mq_retry IS
    'make a retrying message due now or after a delay, or a dead letter';

CREATE PROCEDURE mq_consume(topic text, consumer_group text, handler text,
                            batch bigint DEFAULT 32,
                            idle_exit interval DEFAULT NULL,
                            consumer text DEFAULT NULL)
AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON PROCEDURE mq_consume IS
    'call a handler for each message of a group, committing each batch';

-- Dump and restore

-- pg_dump goes by the names of schemas, and must come to this one after mq.
CREATE SCHEMA mq_dump;
GRANT USAGE ON SCHEMA mq_dump TO PUBLIC;
COMMENT ON SCHEMA mq_dump IS 'what mqstore needs for pg_dump and a restore';

-- The library reads these two tables by column number.
CREATE TABLE mq_dump.state (
    topic regclass,
    line bigint,
    kind text,
    consumer_group text,
    consumer text,
    queue integer,
    rank bigint,
    number bigint,
    id uuid,
    due_at timestamptz,
    changed_at timestamptz,
    attempt integer,
    failures integer,
    reason text,
    inexact boolean,
    key text,
    extra_keys text[],
    tag text,
    headers jsonb,
    body text,
    body_bytes bytea,
    sent_at timestamptz,
    stored_at timestamptz,
    topic_name text,
    key_encoding text,
    CONSTRAINT stays_empty CHECK (false)
) USING heap;
GRANT SELECT, INSERT ON mq_dump.state TO PUBLIC;    -- the functions check
COMMENT ON TABLE mq_dump.state IS
    'always empty; in a dump, the messages and the places of groups';

CREATE TABLE mq_dump.staged (
    topic oid,
    kind smallint,
    due_at timestamptz,
    line bigint,
    item mq_dump.state,
    PRIMARY KEY (topic, kind, due_at, line)
) USING heap;
COMMENT ON TABLE mq_dump.staged IS
    'the state of topics whose messages or groups have yet to be restored';

CREATE FUNCTION mq_dump.find_topic()
RETURNS trigger AS 'MODULE_PATHNAME', 'mq_dump_find_topic' LANGUAGE c;
REVOKE ALL ON FUNCTION mq_dump.find_topic FROM PUBLIC;
COMMENT ON FUNCTION mq_dump.find_topic IS
    'find the topic of a group that a dump restores, or skip the group';

CREATE TRIGGER mq_dump_find_topic BEFORE INSERT ON mq_group_settings
    FOR EACH ROW EXECUTE FUNCTION mq_dump.find_topic();
ALTER TABLE mq_group_settings ENABLE ALWAYS TRIGGER mq_dump_find_topic;
COMMENT ON TRIGGER mq_dump_find_topic ON mq_group_settings IS
    'find the topic of a group that a dump restores, or skip the group';

-- A dump names each role as it is called then, and has no role's OID.  It has
-- the topic as text, since a restore may lack it.
CREATE FUNCTION mq_dump.group_rows() RETURNS SETOF mq_group_settings STABLE
BEGIN ATOMIC
    SELECT pg_catalog.jsonb_populate_record(g, pg_catalog.jsonb_build_object(
        'topic', NULL, 'topic_name', c.relname,
        'role', pg_catalog.pg_get_userbyid(g.role_id),
        'handler_runs_as', pg_catalog.pg_get_userbyid(g.handler_runs_as_id),
        'handler_owned_by', pg_catalog.pg_get_userbyid(g.handler_owned_by_id),
        'role_id', NULL, 'handler_runs_as_id', NULL, 'handler_owned_by_id', NULL))
    FROM mq_group_settings g
    JOIN pg_catalog.pg_class c ON c.oid = g.topic::oid
    WHERE c.oid IN (SELECT ftrelid FROM pg_catalog.pg_foreign_table);
END;
GRANT EXECUTE ON FUNCTION mq_dump.group_rows TO PUBLIC;
COMMENT ON FUNCTION mq_dump.group_rows IS
    'for pg_dump: the rows of mq_group_settings';
SELECT pg_catalog.pg_extension_config_dump('mq_group_settings',
    'WHERE false UNION ALL SELECT * FROM mq_dump.group_rows()');

CREATE FUNCTION mq_dump.stream()
RETURNS SETOF mq_dump.state AS 'MODULE_PATHNAME', 'mq_dump_stream' LANGUAGE c;
COMMENT ON FUNCTION mq_dump.stream IS
    'for pg_dump: the messages of all topics, and the places of their groups';
SELECT pg_catalog.pg_extension_config_dump('mq_dump.state',
    'WHERE false UNION ALL SELECT (r).* FROM (SELECT mq_dump.stream() AS r) s');

CREATE FUNCTION mq_dump.stage()
RETURNS trigger AS 'MODULE_PATHNAME', 'mq_dump_stage' LANGUAGE c;
REVOKE ALL ON FUNCTION mq_dump.stage FROM PUBLIC;
COMMENT ON FUNCTION mq_dump.stage IS 'take in the state that a dump restores';

CREATE TRIGGER mq_dump_stage BEFORE INSERT ON mq_dump.state
    FOR EACH ROW EXECUTE FUNCTION mq_dump.stage();
ALTER TABLE mq_dump.state ENABLE ALWAYS TRIGGER mq_dump_stage;
COMMENT ON TRIGGER mq_dump_stage ON mq_dump.state IS
    'take in the state that a dump restores';

CREATE FUNCTION mq_finish_restore(topic text, discard boolean DEFAULT false)
RETURNS void AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION mq_finish_restore IS
    'stop waiting for the rest of a topic''s dump';

CREATE FUNCTION mq_stat_restores(relation oid)
RETURNS TABLE (topic text, waiting_for text, loaded_at timestamptz, reason text)
AS 'MODULE_PATHNAME' LANGUAGE c STRICT STABLE ROWS 1;
COMMENT ON FUNCTION mq_stat_restores IS 'for the view mq_restores';

CREATE VIEW mq_restores AS
SELECT DISTINCT s.*
FROM (SELECT ftrelid FROM pg_catalog.pg_foreign_table
      UNION ALL SELECT 0::oid) f,    -- for the topics that were skipped
     mq_stat_restores(f.ftrelid) s;
GRANT SELECT ON mq_restores TO PUBLIC;
COMMENT ON VIEW mq_restores IS
    'each topic whose restore has not finished, or was not exact';

-- Looking

CREATE FUNCTION mq_trace(topic text, key anycompatible)
RETURNS TABLE (id uuid, queue integer, queue_offset bigint, consumer_group text,
               consumer text, state text, attempt integer,
               changed_at timestamptz, due_at timestamptz, reason text)
AS 'MODULE_PATHNAME' LANGUAGE c ROWS 4 PARALLEL RESTRICTED;
COMMENT ON FUNCTION mq_trace IS
    'show what has become of a key, extra key or id in each group';

CREATE FUNCTION mq_stat_topic(topic oid)
RETURNS TABLE (queues integer, messages bigint, bytes bigint, delayed bigint,
               oldest_at timestamptz, newest_at timestamptz,
               messages_sent bigint, bytes_sent bigint,
               messages_pulled bigint, bytes_pulled bigint)
AS 'MODULE_PATHNAME' LANGUAGE c STRICT STABLE ROWS 1;
COMMENT ON FUNCTION mq_stat_topic IS 'for the view mq_topics';

CREATE FUNCTION mq_stat_disk(topic oid) RETURNS bigint
AS 'MODULE_PATHNAME' LANGUAGE c STRICT STABLE;
COMMENT ON FUNCTION mq_stat_disk IS 'for the view mq_topics';

CREATE FUNCTION mq_stat_queues(topic oid)
RETURNS TABLE (queue integer, min_offset bigint, next_offset bigint)
AS 'MODULE_PATHNAME' LANGUAGE c STRICT STABLE ROWS 8;
COMMENT ON FUNCTION mq_stat_queues IS 'for the view mq_queues';

CREATE FUNCTION mq_stat_offsets(topic oid, group_id bigint, broadcast boolean)
RETURNS TABLE (consumer text, queue integer, next_offset bigint, lag bigint,
               last_pull_at timestamptz, claimed_by text,
               claimed_by_pid integer, claimed_at timestamptz,
               oldest_unread_at timestamptz, expired_unread bigint)
AS 'MODULE_PATHNAME' LANGUAGE c STRICT STABLE ROWS 8;
COMMENT ON FUNCTION mq_stat_offsets IS 'for the view mq_offsets';

CREATE FUNCTION mq_stat_group(topic oid, group_id bigint, broadcast boolean,
                              ordered boolean, ordered_by_key boolean)
RETURNS TABLE (lag bigint, oldest_unread_at timestamptz, expired_unread bigint,
               leased bigint, retrying bigint, dead bigint,
               oldest_due_at timestamptz)
AS 'MODULE_PATHNAME' LANGUAGE c STRICT STABLE ROWS 1;
COMMENT ON FUNCTION mq_stat_group IS 'for the view mq_groups';

CREATE FUNCTION mq_stat_waiting_for(topic oid, consumer_group name)
RETURNS text AS 'MODULE_PATHNAME' LANGUAGE c STRICT STABLE;
COMMENT ON FUNCTION mq_stat_waiting_for IS 'for the view mq_groups';

CREATE VIEW mq_topics AS
SELECT c.relname::text COLLATE "default" AS topic,
       pg_catalog.pg_get_userbyid(c.relowner) AS owner, s.*, o.*,
       mq_stat_disk(c.oid) AS disk_bytes,
       coalesce((SELECT option_value::boolean
                 FROM pg_catalog.pg_options_to_table(f.ftoptions)
                 WHERE option_name = 'dump'), true) AS dump
FROM pg_catalog.pg_foreign_table f
JOIN pg_catalog.pg_class c ON c.oid = f.ftrelid,
     mq_stat_topic(c.oid) s,
     LATERAL (SELECT max(value) FILTER (WHERE name = 'retention') AS retention,
                     max(value) FILTER (WHERE name = 'max_retention')
                         AS max_retention,
                     max(value) FILTER (WHERE name = 'max_bytes') AS max_bytes,
                     max(value) FILTER (WHERE name = 'compact_after')
                         AS compact_after
              FROM (SELECT option_name COLLATE "default" AS name,
                           option_value COLLATE "default" AS value
                    FROM pg_catalog.pg_options_to_table(f.ftoptions)) option) o;
COMMENT ON VIEW mq_topics IS 'each topic, with its size and counters';

CREATE VIEW mq_queues AS
SELECT c.relname::text COLLATE "default" AS topic, s.*
FROM pg_catalog.pg_foreign_table f
JOIN pg_catalog.pg_class c ON c.oid = f.ftrelid,
     mq_stat_queues(c.oid) s;
COMMENT ON VIEW mq_queues IS 'each queue''s range of offsets';

CREATE VIEW mq_offsets AS
SELECT c.relname::text COLLATE "default" AS topic,
       g.consumer_group::text COLLATE "default" AS consumer_group, s.*
FROM mq_group_settings g
JOIN pg_catalog.pg_class c ON c.oid = g.topic::oid,
     mq_stat_offsets(c.oid, g.id, g.broadcast) s;
COMMENT ON VIEW mq_offsets IS
    'where each group stands in each queue, and who has claimed it';

-- A broadcast group is as far behind as its slowest consumer.
CREATE VIEW mq_groups AS
SELECT c.relname::text COLLATE "default" AS topic,
       g.consumer_group::text COLLATE "default" AS consumer_group,
       s.lag,
       pg_catalog.clock_timestamp() - s.oldest_unread_at AS oldest_unread_age,
       s.leased, s.retrying, s.dead, s.expired_unread,
       g.tags, g.filter,
       CASE WHEN g.start_latest THEN 'latest' ELSE 'earliest' END AS start,
       g.broadcast, g.ordered, g.max_attempts, g.retry_delays, g.keep_unread,
       pg_catalog.pg_get_userbyid(g.role_id) AS role,
       pg_catalog.clock_timestamp() - s.oldest_due_at AS oldest_due_age,
       g.paused IS TRUE OR (g.handler IS NOT NULL AND NOT EXISTS (
           SELECT FROM pg_catalog.pg_database d
           WHERE d.oid = g.handler_database
             AND d.datname = pg_catalog.current_database())) AS paused,
       g.ordered_by_key, g.handler,
       coalesce(g.workers, 1) AS workers, coalesce(g.batch, 100) AS batch,
       coalesce(g.handler_timeout, interval '1 min') AS handler_timeout,
       g.max_leased, g.max_per_key, g.rate, g.rate_per_key,
       g.share_queues IS TRUE AS share_queues,
       CASE WHEN s.lag > 0 OR s.retrying > 0
            THEN mq_stat_waiting_for(c.oid, g.consumer_group) END AS waiting_for
FROM mq_group_settings g
JOIN pg_catalog.pg_class c ON c.oid = g.topic::oid,
     mq_stat_group(c.oid, g.id, g.broadcast, g.ordered,
                   coalesce(g.ordered_by_key,
                            g.handler IS NOT NULL AND NOT g.ordered)) s;
COMMENT ON VIEW mq_groups IS 'each group, with its backlog and settings';

GRANT SELECT ON mq_topics, mq_queues, mq_offsets, mq_groups TO PUBLIC;

CREATE FUNCTION mq_stat_handler(topic oid, consumer_group name)
RETURNS TABLE (state text, pids integer[], handled bigint, failed bigint,
               last_error text, last_error_at timestamptz)
AS 'MODULE_PATHNAME' LANGUAGE c STRICT STABLE ROWS 1;
COMMENT ON FUNCTION mq_stat_handler IS 'for the view mq_handlers';

CREATE VIEW mq_handlers AS
SELECT c.relname::text COLLATE "default" AS topic,
       g.consumer_group::text COLLATE "default" AS consumer_group,
       g.handler, s.*
FROM mq_group_settings g
JOIN pg_catalog.pg_class c ON c.oid = g.topic::oid,
     mq_stat_handler(c.oid, g.consumer_group) s
WHERE g.handler IS NOT NULL;
COMMENT ON VIEW mq_handlers IS 'each group that has a handler, and how it does';
GRANT SELECT ON mq_handlers TO PUBLIC;

CREATE FUNCTION mq_stat_store()
RETURNS TABLE (state text, worker_pid integer, log_start bigint, log_end bigint,
               flushed bigint, disk_bytes bigint, blocked_by_pid integer,
               held_by_database oid, held_by_topic text, held_by_group text,
               held_bytes bigint, last_error text, last_error_at timestamptz,
               free_bytes bigint, messages_sent bigint, bytes_sent bigint,
               messages_pulled bigint, bytes_pulled bigint, ring_waits bigint)
AS 'MODULE_PATHNAME' LANGUAGE c ROWS 1;
COMMENT ON FUNCTION mq_stat_store IS 'for the view mq_status';

CREATE FUNCTION mq_stat_memory()
RETURNS TABLE (memory_limit bigint, memory_topics bigint,
               memory_consumers bigint, memory_pending bigint,
               memory_ids bigint, memory_filters bigint, memory_removals bigint)
AS 'MODULE_PATHNAME' LANGUAGE c ROWS 1;
COMMENT ON FUNCTION mq_stat_memory IS 'for the view mq_status';

CREATE VIEW mq_status AS
SELECT s.state, s.worker_pid, s.log_start, s.log_end, s.flushed, s.disk_bytes,
       s.blocked_by_pid, d.datname AS held_by_database, s.held_by_topic,
       s.held_by_group, s.held_bytes, s.last_error, s.last_error_at,
       s.free_bytes, s.messages_sent, s.bytes_sent, s.messages_pulled,
       s.bytes_pulled, s.ring_waits, m.*
FROM mq_stat_store() s
CROSS JOIN mq_stat_memory() m
LEFT JOIN pg_catalog.pg_database d ON d.oid = s.held_by_database;
COMMENT ON VIEW mq_status IS 'the state of the cluster''s message store';

CREATE FUNCTION mq_stat_files()
RETURNS TABLE (kind text, path text, bytes bigint)
AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION mq_stat_files IS 'for the view mq_files';

CREATE VIEW mq_files AS SELECT * FROM mq_stat_files();
COMMENT ON VIEW mq_files IS 'the store''s files, under the data directory';

CREATE FUNCTION mq_stat_progress()
RETURNS TABLE (job text, pid integer, bytes_done bigint, bytes_total bigint)
AS 'MODULE_PATHNAME' LANGUAGE c ROWS 1;
COMMENT ON FUNCTION mq_stat_progress IS 'for the view mq_progress';

CREATE VIEW mq_progress AS SELECT * FROM mq_stat_progress();
COMMENT ON VIEW mq_progress IS 'how far a verify or a rebuild has got';

REVOKE ALL ON FUNCTION mq_stat_store, mq_stat_files, mq_stat_progress
    FROM PUBLIC;
GRANT EXECUTE ON FUNCTION mq_stat_store, mq_stat_files, mq_stat_progress
    TO pg_monitor;
GRANT SELECT ON mq_status, mq_files, mq_progress TO pg_monitor;

-- The views and pg_dump need these, whatever the default privileges.
-- All but mq_stat_memory check the caller's rights on the topic.
GRANT EXECUTE ON FUNCTION mq_stat_disk, mq_stat_group,
    mq_stat_waiting_for, mq_stat_memory, mq_stat_restores, mq_dump.stream
    TO PUBLIC;

CREATE FUNCTION mq_stat_owners()
RETURNS TABLE (database bigint, owner bigint, bytes bigint, disk_bytes bigint)
AS 'MODULE_PATHNAME' LANGUAGE c ROWS 10;
COMMENT ON FUNCTION mq_stat_owners IS 'for the view mq_memory';

CREATE VIEW mq_memory AS
SELECT d.datname AS database, r.rolname AS owner, s.bytes, s.disk_bytes
FROM mq_stat_owners() s
LEFT JOIN pg_catalog.pg_database d ON d.oid = s.database::oid
LEFT JOIN pg_catalog.pg_roles r ON r.oid = s.owner::oid;
COMMENT ON VIEW mq_memory IS 'the shared memory and disk that each owner''s topics hold';

REVOKE ALL ON FUNCTION mq_stat_owners FROM PUBLIC;
GRANT EXECUTE ON FUNCTION mq_stat_owners TO pg_monitor;
GRANT SELECT ON mq_memory TO pg_monitor;

-- Operating

CREATE FUNCTION mq_verify()
RETURNS TABLE (path text, file_offset bigint, problem text)
AS 'MODULE_PATHNAME' LANGUAGE c ROWS 1;
COMMENT ON FUNCTION mq_verify IS 'check the store''s files: a row for each fault';

CREATE FUNCTION mq_rebuild() RETURNS void AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION mq_rebuild IS
    'restore consumequeue and index files from the commitlog';

CREATE FUNCTION mq_flush() RETURNS void AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION mq_flush IS 'force the store''s files to disk';

CREATE FUNCTION mq_expire() RETURNS void AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION mq_expire IS
    'apply retention and compaction now, and erase the bytes of what has gone';

REVOKE ALL ON FUNCTION mq_verify, mq_rebuild, mq_flush, mq_expire FROM PUBLIC;

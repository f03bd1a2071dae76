\echo Use "ALTER EXTENSION mqstore UPDATE TO '2.0'" to load this file. \quit

-- The result must equal mqstore--2.0.sql, whose rule for calls holds here too.
-- Users' views and grants depend on what the manual shows, so none of that is
-- dropped: a view is replaced, with new columns at its end.

-- Topics

-- A duration needs a unit now.  These mean what they did, so the store need not
-- hear of it, and no topic is locked.
UPDATE pg_catalog.pg_foreign_table
SET ftoptions = ARRAY(
    SELECT CASE WHEN option ~ '^(retention|max_retention|compact_after)=[^A-Za-z:]*$'::text
                 AND option ~ '[1-9]'::text AND option !~ '[0-9]-'::text
                THEN pg_catalog.regexp_replace(option, '=[^0-9.]*([0-9.]+).*'::text,
                                               E'=\\1 seconds'::text)
                ELSE option END
    FROM pg_catalog.unnest(ftoptions) WITH ORDINALITY o (option, place)
    ORDER BY place)
WHERE ftoptions IS NOT NULL
  AND ftserver = (SELECT oid FROM pg_catalog.pg_foreign_server
                  WHERE srvname = 'mqstore'::name);

-- Until now such a topic lost its messages only with their commitlog file.  A
-- store that is closed cannot say, and must not keep the update from running.
DO $$
DECLARE
    name text;
BEGIN
    FOR name IN
        SELECT topic FROM mq_topics
        WHERE pg_catalog.num_nonnulls(retention, max_retention, max_bytes, compact_after) = 0
          AND oldest_at < pg_catalog.now() - pg_catalog.current_setting('mqstore.retention')::interval
        ORDER BY topic
    LOOP
        RAISE WARNING 'topic "%" has messages that are older than mqstore.retention', name
        USING DETAIL = 'Those that its groups have read expire one mqstore.retention after the upgrade.',
              HINT = 'To keep them, set its retention with mq_alter_topic().';
    END LOOP;
EXCEPTION WHEN object_not_in_prerequisite_state OR data_corrupted THEN
    RAISE WARNING 'could not look for messages that are older than mqstore.retention: %', SQLERRM;
END
$$;

-- Reading without consuming

ALTER FUNCTION mq_uncommitted PARALLEL RESTRICTED;
ALTER FUNCTION mq_messages PARALLEL RESTRICTED;
ALTER FUNCTION mq_find_key PARALLEL RESTRICTED;
ALTER FUNCTION mq_pending PARALLEL RESTRICTED;
ALTER FUNCTION mq_dead_letters PARALLEL RESTRICTED;
ALTER FUNCTION mq_trace PARALLEL RESTRICTED;

-- Groups

ALTER TABLE mq_group_settings
    ADD COLUMN role_id oid,
    ADD COLUMN handler_runs_as_id oid,
    ADD COLUMN handler_owned_by_id oid,
    ADD COLUMN row_version smallint,
    ADD COLUMN topic_name text,
    ADD COLUMN max_leased integer,
    ADD COLUMN max_per_key integer,
    ADD COLUMN rate text,
    ADD COLUMN rate_per_key text,
    ADD COLUMN share_queues boolean;

-- Roles go by OID, 0 for one that is gone, and a false ordered_by_key was the
-- default.  The store knows neither setting, so the trigger has nothing to do.
ALTER TABLE mq_group_settings DISABLE TRIGGER mq_group_settings_changed;
UPDATE mq_group_settings
SET role_id = CASE WHEN role IS NOT NULL THEN coalesce(
        (SELECT oid FROM pg_catalog.pg_roles WHERE rolname = role), 0) END,
    handler_runs_as_id =
        (SELECT oid FROM pg_catalog.pg_roles WHERE rolname = handler_runs_as),
    handler_owned_by_id =
        (SELECT oid FROM pg_catalog.pg_roles WHERE rolname = handler_owned_by),
    ordered_by_key = CASE WHEN ordered_by_key THEN true END,
    row_version = 2;
ALTER TABLE mq_group_settings ENABLE ALWAYS TRIGGER mq_group_settings_changed;

-- Consuming

CREATE FUNCTION mq_next(topic text, consumer_group text, lease interval,
                        done uuid[] DEFAULT NULL,
                        attempts bigint[] DEFAULT NULL,
                        max_messages bigint DEFAULT 1,
                        consumer text DEFAULT NULL)
RETURNS SETOF mq_message AS 'MODULE_PATHNAME' LANGUAGE c ROWS 1;
COMMENT ON FUNCTION mq_next IS
    'acknowledge the messages that are done, and lease the next';

CREATE OR REPLACE
       PROCEDURE mq_consume(topic text, consumer_group text, handler text,
                            batch bigint DEFAULT 32,
                            idle_exit interval DEFAULT NULL,
                            consumer text DEFAULT NULL)
AS 'MODULE_PATHNAME' LANGUAGE c;
DROP FUNCTION mq_handler_call, mq_in_hand;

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

-- Dump and restore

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

ALTER TABLE mq_dump.state
    ADD COLUMN stored_at timestamptz,
    ADD COLUMN topic_name text,
    ADD COLUMN key_encoding text;
COMMENT ON TABLE mq_dump.state IS
    'always empty; in a dump, the messages and the places of groups';

CREATE FUNCTION mq_dump.stream()
RETURNS SETOF mq_dump.state AS 'MODULE_PATHNAME', 'mq_dump_stream' LANGUAGE c;
COMMENT ON FUNCTION mq_dump.stream IS
    'for pg_dump: the messages of all topics, and the places of their groups';
SELECT pg_catalog.pg_extension_config_dump('mq_dump.state',
    'WHERE false UNION ALL SELECT (r).* FROM (SELECT mq_dump.stream() AS r) s');
DROP FUNCTION mq_dump.state_rows;

CREATE FUNCTION mq_stat_restores(relation oid)
RETURNS TABLE (topic text, waiting_for text, loaded_at timestamptz, reason text)
AS 'MODULE_PATHNAME' LANGUAGE c STRICT STABLE ROWS 1;
COMMENT ON FUNCTION mq_stat_restores IS 'for the view mq_restores';

CREATE OR REPLACE VIEW mq_restores AS
SELECT DISTINCT s.*
FROM (SELECT ftrelid FROM pg_catalog.pg_foreign_table
      UNION ALL SELECT 0::oid) f,    -- for the topics that were skipped
     mq_stat_restores(f.ftrelid) s;
COMMENT ON VIEW mq_restores IS
    'each topic whose restore has not finished, or was not exact';
DROP FUNCTION mq_stat_restore;
GRANT EXECUTE ON FUNCTION mq_stat_restores, mq_dump.stream TO PUBLIC;

-- Looking

CREATE FUNCTION mq_stat_group(topic oid, group_id bigint, broadcast boolean,
                              ordered boolean, ordered_by_key boolean)
RETURNS TABLE (lag bigint, oldest_unread_at timestamptz, expired_unread bigint,
               leased bigint, retrying bigint, dead bigint,
               oldest_due_at timestamptz)
AS 'MODULE_PATHNAME' LANGUAGE c STRICT STABLE ROWS 1;
COMMENT ON FUNCTION mq_stat_group IS 'for the view mq_groups';
COMMENT ON FUNCTION mq_stat_offsets IS 'for the view mq_offsets';

CREATE FUNCTION mq_stat_waiting_for(topic oid, consumer_group name)
RETURNS text AS 'MODULE_PATHNAME' LANGUAGE c STRICT STABLE;
COMMENT ON FUNCTION mq_stat_waiting_for IS 'for the view mq_groups';
GRANT EXECUTE ON FUNCTION mq_stat_group, mq_stat_waiting_for TO PUBLIC;

CREATE OR REPLACE VIEW mq_topics AS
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

CREATE OR REPLACE VIEW mq_groups AS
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

DROP FUNCTION mq_stat_pending, mq_stat_deliveries;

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

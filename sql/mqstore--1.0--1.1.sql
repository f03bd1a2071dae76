\echo Use "ALTER EXTENSION mqstore UPDATE TO '1.1'" to load this file. \quit

-- A new installation runs the 1.0 script and then this one.  Users' views and
-- grants depend on the objects of 1.0, so none of those is dropped: a view is
-- replaced, with new columns at its end, and a new function has a new name.
--
-- The extension's schema is on the search path here, and other roles may be
-- able to create objects in it.  An operator or function of theirs is chosen
-- over pg_catalog's if it fits the arguments better, so every call must fit
-- exactly: a regclass, for one, is cast to oid before it is compared.

-- Topics

CREATE FUNCTION mq_alter_topic(topic text, setting text, value anycompatible)
RETURNS void AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION mq_alter_topic IS
    'change one of a topic''s settings; NULL restores the default';

CREATE FUNCTION mq_erase(topic text, key anycompatible) RETURNS bigint
AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION mq_erase IS
    'remove whatever has a key, extra key or id, in any state';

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
AS 'MODULE_PATHNAME' LANGUAGE c;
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

-- Groups

-- The library writes its tables as it would a catalog, so they must be heaps.
ALTER TABLE mq_group_settings SET ACCESS METHOD heap;

-- NULL stands for the default, so that a dump from 1.0 restores.
ALTER TABLE mq_group_settings
    ADD COLUMN paused boolean,
    ADD COLUMN ordered_by_key boolean,
    ADD COLUMN handler text,
    ADD COLUMN workers integer,
    ADD COLUMN batch integer,
    ADD COLUMN handler_timeout interval,
    ADD COLUMN handler_database oid,
    ADD COLUMN handler_runs_as name,
    ADD COLUMN handler_owned_by name,
    ADD CONSTRAINT mq_group_settings_id_key UNIQUE (topic, id);
COMMENT ON TABLE mq_group_settings IS
    'the settings of groups; change them with mq_subscribe or mq_alter_group';

-- 1.0 let its trigger be disabled or dropped.
CREATE OR REPLACE TRIGGER mq_group_settings_changed
    AFTER INSERT OR UPDATE OR DELETE ON mq_group_settings
    FOR EACH ROW EXECUTE FUNCTION mq_group_settings_changed();
ALTER TABLE mq_group_settings ENABLE ALWAYS TRIGGER mq_group_settings_changed;

CREATE FUNCTION mq_alter_group(topic text, consumer_group text, setting text,
                               value anycompatible)
RETURNS void AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION mq_alter_group IS
    'change one setting of a group; NULL restores its default';

-- Consuming

CREATE FUNCTION mq_wait_any(topics text[], consumer_group text,
                            timeout interval, consumer text DEFAULT NULL)
RETURNS text AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION mq_wait_any IS
    'wait for the first topic from which a pull may find something';

CREATE FUNCTION mq_release(topic text, consumer_group text, id uuid,
                           delay interval DEFAULT NULL,
                           attempt bigint DEFAULT NULL)
RETURNS boolean AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION mq_release IS 'hand a message back, with no failure counted';

CREATE FUNCTION mq_in_hand(topic text, consumer_group text, id uuid,
                           queue bigint, queue_offset bigint)
RETURNS boolean AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION mq_in_hand IS
    'for mq_consume: whether a pulled message would still count as consumed';

-- A procedure that commits cannot set search_path, and the handler should
-- have the caller's, so every name here is qualified.
CREATE OR REPLACE PROCEDURE
                 mq_consume(topic text, consumer_group text, handler text,
                            batch bigint DEFAULT 32,
                            idle_exit interval DEFAULT NULL,
                            consumer text DEFAULT NULL)
LANGUAGE plpgsql
AS $$
DECLARE
    routine pg_catalog.regprocedure;
    call_handler pg_catalog.text;
    message @extschema@.mq_message;
    nap interval;
    idle_since pg_catalog.timestamptz := pg_catalog.clock_timestamp();
BEGIN
    IF handler IS NULL THEN
        RAISE null_value_not_allowed USING MESSAGE = 'handler must not be null';
    END IF;
    IF idle_exit OPERATOR(pg_catalog.<) interval '0' THEN
        RAISE invalid_parameter_value
            USING MESSAGE = 'idle_exit must not be negative';
    END IF;
    routine := pg_catalog.to_regprocedure(pg_catalog.format('%s(%s)',
        pg_catalog.regexp_replace(handler, '[(][^()"]*mq_message[)]$', ''),
        pg_catalog.pg_typeof(message)));
    IF routine IS NULL THEN
        RAISE undefined_function
            USING MESSAGE = pg_catalog.format(
                      'handler %s(mq_message) does not exist', handler),
                  HINT = 'Name a function that takes one mq_message.';
    END IF;
    call_handler := @extschema@.mq_handler_call(routine);

    LOOP
        COMMIT;
        FOR message IN
            SELECT * FROM @extschema@.mq_pull(topic, consumer_group, batch,
                                              NULL::interval, consumer)
        LOOP
            -- A nack, ours or the handler's, may have handed it back.
            CONTINUE WHEN NOT @extschema@.mq_in_hand(topic, consumer_group,
                message.id, message.queue::bigint, message.queue_offset);
            BEGIN
                EXECUTE call_handler USING message;

                -- Try the deferred constraints, and leave them deferred.
                BEGIN
                    SET CONSTRAINTS ALL IMMEDIATE;
                    RAISE SQLSTATE 'MQ000';
                EXCEPTION WHEN SQLSTATE 'MQ000' THEN
                    NULL;
                END;
            EXCEPTION WHEN OTHERS OR assert_failure THEN
                IF (SELECT s.broadcast FROM @extschema@.mq_group_settings s
                    WHERE s.topic::pg_catalog.oid OPERATOR(pg_catalog.=)
                              pg_catalog.to_regclass(pg_catalog.format(
                                  'mq.%I', mq_consume.topic))::pg_catalog.oid
                      AND s.consumer_group OPERATOR(pg_catalog.=)
                              mq_consume.consumer_group) THEN
                    RAISE;
                END IF;
                PERFORM @extschema@.mq_nack(topic, consumer_group, message.id,
                                            reason => SQLERRM);
            END;
        END LOOP;

        IF FOUND THEN
            idle_since := pg_catalog.clock_timestamp();
            CONTINUE;
        END IF;

        -- In short naps, since a waiting statement holds a snapshot.
        COMMIT;
        nap := idle_exit OPERATOR(pg_catalog.-)
            (pg_catalog.clock_timestamp() OPERATOR(pg_catalog.-) idle_since);
        EXIT WHEN nap OPERATOR(pg_catalog.<=) interval '0';
        PERFORM @extschema@.mq_wait(topic, consumer_group,
                                    least(nap, interval '5 s'), consumer);
    END LOOP;
END
$$;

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
    CONSTRAINT stays_empty CHECK (false)
) USING heap;
GRANT SELECT, INSERT ON mq_dump.state TO PUBLIC;    -- the functions check
COMMENT ON TABLE mq_dump.state IS
    'always empty; in a dump, the places of groups and the waiting messages';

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

CREATE FUNCTION mq_dump.state_rows()
RETURNS SETOF mq_dump.state AS 'MODULE_PATHNAME', 'mq_dump_rows' LANGUAGE c;
COMMENT ON FUNCTION mq_dump.state_rows IS
    'for pg_dump: the state of the topics that this transaction has read';
SELECT pg_catalog.pg_extension_config_dump('mq_dump.state',
    'WHERE false UNION ALL SELECT * FROM mq_dump.state_rows()');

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

CREATE FUNCTION mq_stat_restore(topic oid)
RETURNS TABLE (waiting_for text, loaded_at timestamptz)
AS 'MODULE_PATHNAME' LANGUAGE c STRICT STABLE ROWS 1;
COMMENT ON FUNCTION mq_stat_restore IS 'for the view mq_restores';

CREATE VIEW mq_restores AS
SELECT c.relname::text COLLATE "default" AS topic, s.*
FROM pg_catalog.pg_foreign_table f
JOIN pg_catalog.pg_class c ON c.oid = f.ftrelid,
     mq_stat_restore(c.oid) s;
GRANT SELECT ON mq_restores TO PUBLIC;
COMMENT ON VIEW mq_restores IS 'each topic whose restore has not finished';

-- Looking

CREATE FUNCTION mq_trace(topic text, key anycompatible)
RETURNS TABLE (id uuid, queue integer, queue_offset bigint, consumer_group text,
               consumer text, state text, attempt integer,
               changed_at timestamptz, due_at timestamptz, reason text)
AS 'MODULE_PATHNAME' LANGUAGE c ROWS 4;
COMMENT ON FUNCTION mq_trace IS
    'show what has become of a key, extra key or id in each group';

CREATE FUNCTION mq_stat_disk(topic oid) RETURNS bigint
AS 'MODULE_PATHNAME' LANGUAGE c STRICT STABLE;
COMMENT ON FUNCTION mq_stat_disk IS 'for the view mq_topics';

CREATE OR REPLACE VIEW mq_topics AS
SELECT c.relname::text COLLATE "default" AS topic,
       pg_catalog.pg_get_userbyid(c.relowner) AS owner, s.*, o.*,
       mq_stat_disk(c.oid) AS disk_bytes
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

CREATE FUNCTION mq_stat_deliveries(topic oid, group_id bigint, ordered boolean,
                                   ordered_by_key boolean)
RETURNS TABLE (leased bigint, retrying bigint, dead bigint,
               oldest_due_at timestamptz)
AS 'MODULE_PATHNAME' LANGUAGE c STRICT STABLE ROWS 1;
COMMENT ON FUNCTION mq_stat_deliveries IS 'for the view mq_groups';
COMMENT ON FUNCTION mq_stat_pending IS 'for the view mq_groups of version 1.0';

CREATE FUNCTION mq_stat_memory()
RETURNS TABLE (memory_limit bigint, memory_topics bigint,
               memory_consumers bigint, memory_pending bigint,
               memory_ids bigint, memory_filters bigint, memory_removals bigint)
AS 'MODULE_PATHNAME' LANGUAGE c ROWS 1;
COMMENT ON FUNCTION mq_stat_memory IS 'for the view mq_status';

CREATE OR REPLACE VIEW mq_status AS
SELECT s.state, s.worker_pid, s.log_start, s.log_end, s.flushed, s.disk_bytes,
       s.blocked_by_pid, d.datname AS held_by_database, s.held_by_topic,
       s.held_by_group, s.held_bytes, s.last_error, s.last_error_at,
       s.free_bytes, s.messages_sent, s.bytes_sent, s.messages_pulled,
       s.bytes_pulled, s.ring_waits, m.*
FROM mq_stat_store() s
CROSS JOIN mq_stat_memory() m
LEFT JOIN pg_catalog.pg_database d ON d.oid = s.held_by_database;

CREATE OR REPLACE VIEW mq_offsets AS
SELECT c.relname::text COLLATE "default" AS topic,
       g.consumer_group::text COLLATE "default" AS consumer_group, s.*
FROM mq_group_settings g
JOIN pg_catalog.pg_class c ON c.oid = g.topic::oid,
     mq_stat_offsets(c.oid, g.id, g.broadcast) s;

-- A broadcast group is as far behind as its slowest consumer.
CREATE OR REPLACE VIEW mq_groups AS
SELECT c.relname::text COLLATE "default" AS topic,
       g.consumer_group::text COLLATE "default" AS consumer_group,
       coalesce(o.lag, 0) AS lag,
       pg_catalog.clock_timestamp() - o.oldest_unread_at AS oldest_unread_age,
       p.leased, p.retrying, p.dead,
       coalesce(o.expired_unread, 0) AS expired_unread,
       g.tags, g.filter,
       CASE WHEN g.start_latest THEN 'latest' ELSE 'earliest' END AS start,
       g.broadcast, g.ordered, g.max_attempts, g.retry_delays, g.keep_unread,
       g.role,
       pg_catalog.clock_timestamp() - p.oldest_due_at AS oldest_due_age,
       g.paused IS TRUE OR (g.handler IS NOT NULL AND NOT EXISTS (
           SELECT FROM pg_catalog.pg_database d
           WHERE d.oid = g.handler_database
             AND d.datname = pg_catalog.current_database())) AS paused,
       g.ordered_by_key IS TRUE AS ordered_by_key, g.handler,
       coalesce(g.workers, 1) AS workers, coalesce(g.batch, 100) AS batch,
       coalesce(g.handler_timeout, interval '1 min') AS handler_timeout
FROM mq_group_settings g
JOIN pg_catalog.pg_class c ON c.oid = g.topic::oid,
     mq_stat_deliveries(c.oid, g.id, g.ordered, g.ordered_by_key IS TRUE) p,
     LATERAL (SELECT max(lag) AS lag, min(oldest_unread_at) AS oldest_unread_at,
                     sum(expired_unread)::bigint AS expired_unread
              FROM (SELECT sum(lag)::bigint AS lag,
                           min(oldest_unread_at) AS oldest_unread_at,
                           sum(expired_unread) AS expired_unread
                    FROM mq_stat_offsets(c.oid, g.id, g.broadcast)
                    GROUP BY consumer) each_consumer) o;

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

-- Default privileges may keep new functions from PUBLIC, and whoever could use
-- the views, mq_consume or pg_dump before the update now needs these.  All but
-- mq_stat_memory check the caller's rights on the topic.
GRANT EXECUTE ON FUNCTION mq_in_hand, mq_stat_disk, mq_stat_deliveries,
    mq_stat_memory, mq_dump.state_rows TO PUBLIC;

-- Operating

COMMENT ON FUNCTION mq_expire IS
    'apply retention and compaction now, and erase the bytes of what has gone';

\echo Use "ALTER EXTENSION mqstore_citus UPDATE" to load this file. \quit

-- A new installation runs the 1.1 script, whose rule for calls holds here too,
-- and then this one.

SET LOCAL search_path = pg_catalog, pg_temp;

DO $$
BEGIN
    IF (SELECT extversion FROM pg_extension WHERE extname = 'mqstore') IN ('1.0', '1.1') THEN
        RAISE object_not_in_prerequisite_state
            USING MESSAGE = 'mqstore_citus needs mqstore 2.0 or later',
                  HINT = 'Run ALTER EXTENSION mqstore UPDATE.';
    END IF;
END
$$;

-- Committing together

-- The library inserts no rows here, which makes Citus commit in two phases.
-- mq_cluster_sync() distributes it, since the workers must have it first.
CREATE SCHEMA mq_citus;
CREATE TABLE mq_citus.two_phases (id integer CONSTRAINT stays_empty CHECK (false)) USING heap;
COMMENT ON SCHEMA mq_citus IS 'what mqstore needs to commit together with other nodes';
COMMENT ON TABLE mq_citus.two_phases IS 'always empty; makes Citus commit in two phases';

-- Looking, and erasing

CREATE OR REPLACE VIEW @extschema@.mq_cluster_topics AS
SELECT n.node, t.*
FROM @extschema@.mq_cluster_ask('mq_topics'::text, false) n,
     json_populate_recordset(NULL::@extschema@.mq_topics, n.answer) t;

CREATE OR REPLACE VIEW @extschema@.mq_cluster_groups AS
SELECT n.node, g.*
FROM @extschema@.mq_cluster_ask('mq_groups'::text, false) n,
     json_populate_recordset(NULL::@extschema@.mq_groups, n.answer) g;

CREATE FUNCTION @extschema@.mq_node_erase(topic text, key anycompatible, patience_ms bigint)
RETURNS bigint LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    IF patience_ms IS NULL THEN
        RETURN @extschema@.mq_erase(topic, key);
    END IF;
    BEGIN
        PERFORM set_config('lock_timeout', patience_ms::text, true);
        RETURN @extschema@.mq_erase(topic, key);
    EXCEPTION WHEN lock_not_available THEN
        RAISE lock_not_available
            USING MESSAGE = 'mq_cluster_erase() may be waiting for the transaction that called it',
                  HINT = 'Call it again in a transaction of its own.';
    END;
END
$$;
COMMENT ON FUNCTION @extschema@.mq_node_erase(text, anycompatible, bigint) IS
    'for mq_cluster_erase: mq_erase that waits only so long for a lock';

CREATE OR REPLACE FUNCTION @extschema@.mq_cluster_erase(topic text, key anycompatible)
RETURNS TABLE (node text, erased bigint) LANGUAGE plpgsql ROWS 8
SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    patience_ms bigint;
BEGIN
    IF current_setting('transaction_read_only')::boolean THEN
        RAISE read_only_sql_transaction
            USING MESSAGE = 'cannot execute mq_cluster_erase() in a read-only transaction';
    END IF;

    -- This node's part has a session of its own.  It could wait for this one,
    -- which waits for its answer, and no deadlock detector would see that.
    IF EXISTS (SELECT FROM pg_locks
               WHERE pid = pg_backend_pid() AND mode IN ('RowShareLock', 'AccessExclusiveLock')
                 AND relation = to_regclass('mq.' || quote_ident(topic))::oid) THEN
        RAISE active_sql_transaction
            USING MESSAGE = format('cannot call mq_cluster_erase() in a transaction that has consumed from or altered topic "%s"', topic),
                  DETAIL = 'The erasure would wait for this transaction.',
                  HINT = 'Commit first.';
    END IF;

    -- Any other change, on any node, may be waited for too: directly, or by way
    -- of a third transaction.  So the nodes then give up in time.
    IF pg_current_xact_id_if_assigned() IS NOT NULL
       OR (SELECT transaction_number <> 0 FROM get_current_transaction_id()) THEN
        SELECT least(10 * setting::bigint, 2147483647) INTO patience_ms
        FROM pg_settings WHERE name = 'deadlock_timeout';
    END IF;
    RETURN QUERY
    SELECT n.node, (n.answer -> 0 ->> 'mq_node_erase')::bigint
    FROM @extschema@.mq_cluster_ask(format('mq_node_erase(%L::text, %L::%s, %L::bigint)', topic, key,
                                           format_type(pg_typeof(key)::oid, -1), patience_ms), false) n;
END
$$;

-- Making the workers match the coordinator

-- The settings make a check's definition the same text on every node.
CREATE OR REPLACE FUNCTION @extschema@.mq_node_definitions()
RETURNS SETOF @extschema@.mq_definition LANGUAGE sql
SET search_path = pg_catalog, pg_temp SET IntervalStyle = postgres
SET DateStyle = ISO SET TimeZone = UTC SET bytea_output = hex SET extra_float_digits = 1
SET standard_conforming_strings = on SET quote_all_identifiers = off
AS $$
    SELECT 3, NULL, NULL, 'grants', @extschema@.mq_node_grants(NULL::text)::text
    UNION ALL
    SELECT s.step, t.topic, NULL, s.setting, s.value
    FROM @extschema@.mq_topics t, LATERAL (VALUES
        (1, 'queues', t.queues::text),
        (2, 'owner', t.owner::text COLLATE "default"),
        (3, 'grants', @extschema@.mq_node_grants(t.topic)::text),
        (3, 'checks', (SELECT jsonb_object_agg(conname, pg_get_constraintdef(oid))::text COLLATE "default"
                       FROM pg_constraint
                       WHERE conrelid = to_regclass('mq.' || quote_ident(t.topic))::oid AND contype = 'c')),
        (3, 'dump', t.dump::text),
        (3, 'retention', t.retention),
        (3, 'max_retention', t.max_retention),
        (3, 'max_bytes', t.max_bytes),
        (3, 'compact_after', t.compact_after)) s (step, setting, value)
    UNION ALL
    SELECT s.step, g.topic, g.consumer_group, s.setting, s.value
    FROM @extschema@.mq_groups g, LATERAL (VALUES
        (2, 'broadcast', g.broadcast::text),
        (3, 'tags', g.tags::text),
        (3, 'filter', g.filter::text),
        (3, 'start', g.start),
        (3, 'ordered', g.ordered::text),
        (3, 'max_attempts', g.max_attempts::text),
        (3, 'retry_delays', g.retry_delays::text),
        (3, 'keep_unread', g.keep_unread::text),
        (3, 'role', g.role::text COLLATE "default"),
        (4, 'paused', g.paused::text),
        (3, 'ordered_by_key', g.ordered_by_key::text),
        (3, 'max_leased', g.max_leased::text),
        (3, 'max_per_key', g.max_per_key::text),
        (3, 'rate', g.rate),
        (3, 'rate_per_key', g.rate_per_key),
        (3, 'share_queues', g.share_queues::text),
        (3, 'handler', g.handler),
        (3, 'workers', g.workers::text),
        (3, 'batch', g.batch::text),
        (3, 'handler_timeout', g.handler_timeout::text)) s (step, setting, value)
    UNION ALL
    SELECT 4, c.relname::text COLLATE "default", g.consumer_group::text COLLATE "default", 'handler_owners',
           ARRAY[pg_get_userbyid(g.handler_runs_as_id),
                 pg_get_userbyid(g.handler_owned_by_id)]::text COLLATE "default"
    FROM @extschema@.mq_group_settings g JOIN pg_class c ON c.oid = g.topic::oid
    WHERE g.handler IS NOT NULL
$$;

-- The checks are an object of definitions by name, or NULL for none.
CREATE FUNCTION @extschema@.mq_node_set_checks(topic text, checks jsonb)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
SET DateStyle = ISO SET TimeZone = UTC SET bytea_output = hex SET extra_float_digits = 1
SET standard_conforming_strings = on SET quote_all_identifiers = off
AS $$
DECLARE
    c record;
BEGIN
    FOR c IN SELECT name, here.definition AS present, there.definition AS wanted
             FROM (SELECT conname::text COLLATE "default", pg_get_constraintdef(oid) FROM pg_constraint
                   WHERE conrelid = format('mq.%I', topic)::regclass::oid AND contype = 'c')
                      here (name, definition)
             FULL JOIN jsonb_each_text(checks) there (name, definition) USING (name)
             WHERE here.definition IS DISTINCT FROM there.definition
    LOOP
        IF c.present IS NOT NULL THEN
            EXECUTE format('ALTER FOREIGN TABLE mq.%I DROP CONSTRAINT %I', topic, c.name);
        END IF;
        IF c.wanted IS NOT NULL THEN
            EXECUTE format('ALTER FOREIGN TABLE mq.%I ADD CONSTRAINT %I %s', topic, c.name, c.wanted);
        END IF;
    END LOOP;
END
$$;
REVOKE ALL ON FUNCTION @extschema@.mq_node_set_checks(text, jsonb) FROM PUBLIC;
COMMENT ON FUNCTION @extschema@.mq_node_set_checks(text, jsonb) IS
    'for mq_cluster_sync: replace a topic''s check constraints';

CREATE OR REPLACE FUNCTION @extschema@.mq_node_define(d @extschema@.mq_definition, start text)
RETURNS text LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    CASE
    WHEN d.setting = 'queues' THEN
        PERFORM @extschema@.mq_create_topic(d.topic, d.value::bigint);
        RETURN 'created';
    WHEN d.setting = 'broadcast' THEN
        PERFORM @extschema@.mq_subscribe(d.topic, d.consumer_group, NULL::text[], NULL::jsonpath, start,
                                         d.value::boolean, NULL::boolean, NULL::bigint, NULL::interval[],
                                         NULL::boolean, NULL::name);
        RETURN 'created';
    WHEN d.setting = 'grants' THEN
        PERFORM @extschema@.mq_node_set_grants(d.topic, d.value::jsonb);
        RETURN 'set grants';
    WHEN d.setting = 'checks' THEN
        PERFORM @extschema@.mq_node_set_checks(d.topic, d.value::jsonb);
        RETURN 'set checks';
    WHEN d.setting = 'handler_owners' THEN
        -- Keep the coordinator's owners, so that a sync does not approve a
        -- function whose owner has changed.
        UPDATE @extschema@.mq_group_settings g
        SET handler_runs_as = (d.value::name[])[1], handler_owned_by = (d.value::name[])[2]
        WHERE g.topic::oid = format('mq.%I', d.topic)::regclass::oid AND g.consumer_group = d.consumer_group;
    WHEN d.setting = 'owner' THEN
        EXECUTE format('ALTER FOREIGN TABLE mq.%I OWNER TO %I', d.topic, d.value);
    ELSE
        PERFORM @extschema@.mq_node_alter(d);
    END CASE;
    RETURN format('set %s to %s', d.setting, coalesce(d.value, 'its default'));
END
$$;

CREATE OR REPLACE FUNCTION @extschema@.mq_cluster_sync(prune boolean DEFAULT false)
RETURNS TABLE (node text, topic text, consumer_group text, change text) LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    definitions json;
    call constant text := 'mq_node_sync(%L::json, %L::boolean, %L::boolean)';
    kept bigint := 0;
    replication text := current_setting('citus.shard_replication_factor');
BEGIN
    IF prune IS NULL THEN
        RAISE null_value_not_allowed USING MESSAGE = 'prune must not be null';
    END IF;
    -- Anybody else sees only some of the topics.
    IF NOT (SELECT rolsuper FROM pg_roles WHERE rolname = current_user) THEN
        RAISE insufficient_privilege USING MESSAGE = 'must be superuser to call mq_cluster_sync()';
    END IF;
    IF (SELECT groupid FROM pg_dist_local_group) <> 0 THEN
        RAISE object_not_in_prerequisite_state
            USING MESSAGE = 'mq_cluster_sync() must be called on the coordinator';
    END IF;
    IF current_setting('transaction_read_only')::boolean THEN
        RAISE read_only_sql_transaction
            USING MESSAGE = 'cannot execute mq_cluster_sync() in a read-only transaction';
    END IF;
    IF pg_current_xact_id_if_assigned() IS NOT NULL THEN
        RAISE active_sql_transaction
            USING MESSAGE = 'cannot call mq_cluster_sync() in a transaction that has written',
                  DETAIL = 'The workers would keep changes that this transaction may roll back.',
                  HINT = 'Commit first.';
    END IF;
    IF current_setting('transaction_isolation') IN ('repeatable read', 'serializable') THEN
        RAISE active_sql_transaction
            USING MESSAGE = 'cannot call mq_cluster_sync() above READ COMMITTED',
                  DETAIL = 'An older snapshot would undo newer changes on the workers.',
                  HINT = 'Use BEGIN ISOLATION LEVEL READ COMMITTED.';
    END IF;

    -- One at a time, or older definitions could arrive last.
    PERFORM pg_advisory_xact_lock(tableoid::integer, oid::integer)
    FROM pg_extension WHERE extname = 'mqstore_citus';
    SELECT coalesce(json_agg(d), '[]') INTO definitions FROM @extschema@.mq_node_definitions() d;

    -- What would fail on one worker thus changes none.
    PERFORM FROM @extschema@.mq_cluster_ask(format(call, definitions, prune, true), true);
    FOR node, topic, consumer_group, change IN
        SELECT n.node, c.*
        FROM @extschema@.mq_cluster_ask(format(call, definitions, prune, false), true) n,
             json_to_recordset(n.answer) AS c (topic text, consumer_group text, change text)
    LOOP
        kept := kept + starts_with(change, 'kept')::integer;
        RETURN NEXT;
    END LOOP;
    IF NOT EXISTS (SELECT FROM pg_dist_partition
                   WHERE logicalrelid::oid = 'mq_citus.two_phases'::regclass::oid) THEN
        PERFORM set_config('citus.shard_replication_factor', '1', true);
        PERFORM create_distributed_table('mq_citus.two_phases'::regclass, 'id'::text, shard_count => 1);
        PERFORM set_config('citus.shard_replication_factor', replication, true);
    END IF;
    IF kept > 0 THEN
        RAISE WARNING 'workers keep % topics or groups that the coordinator lacks', kept
            USING HINT = 'The result lists them. prune => true drops those that have no messages.';
    END IF;
END
$$;

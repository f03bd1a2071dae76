\echo Use "CREATE EXTENSION mqstore_citus" to load this file. \quit

-- Citus creates this extension on every node, also on those added later.
--
-- Every function runs with its caller's rights, and Citus connects to the
-- nodes as that role.  Other roles may be able to create objects in this
-- schema, so every call of a function in it fits the arguments exactly.

SET LOCAL search_path = pg_catalog, pg_temp;

DO $$
DECLARE
    home text := (SELECT extnamespace::regnamespace FROM pg_extension
                  WHERE extname = 'mqstore');
BEGIN
    IF home <> (SELECT extnamespace::regnamespace::text FROM pg_extension
                WHERE extname = 'mqstore_citus') THEN
        RAISE invalid_parameter_value
            USING MESSAGE = 'mqstore_citus must be in the schema of mqstore',
                  HINT = format('Add SCHEMA %s.', home);
    END IF;
    IF (SELECT extversion FROM pg_extension WHERE extname = 'mqstore') = '1.0' THEN
        RAISE object_not_in_prerequisite_state
            USING MESSAGE = 'mqstore_citus needs mqstore 1.1 or later',
                  HINT = 'Run ALTER EXTENSION mqstore UPDATE.';
    END IF;
END
$$;

-- Asking every node

-- Citus passes on one value, and of an error only the message.
CREATE FUNCTION @extschema@.mq_node_answer(query text)
RETURNS json LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET IntervalStyle = iso_8601
AS $$
DECLARE
    answer json;
    detail text;
    hint text;
BEGIN
    EXECUTE format('SELECT json_agg(answer) FROM (%s) answer', query) INTO answer;
    RETURN json_build_object('rows', coalesce(answer, '[]'));
EXCEPTION WHEN OTHERS THEN
    GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL, hint = PG_EXCEPTION_HINT;
    RETURN json_build_object('sqlstate', SQLSTATE, 'message', SQLERRM,
                             'hint', concat_ws(' ', nullif(detail, ''), nullif(hint, '')));
END
$$;
COMMENT ON FUNCTION @extschema@.mq_node_answer(text) IS
    'for mq_cluster_ask: a query''s rows on this node, or its error';

-- Citus would leave these nodes out without a word.
CREATE FUNCTION @extschema@.mq_cluster_check_nodes()
RETURNS void LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    disabled text := (SELECT min(format('%s:%s', nodename, nodeport)) FROM pg_dist_node
                      WHERE NOT isactive AND noderole = 'primary');
BEGIN
    IF disabled IS NOT NULL THEN
        RAISE object_not_in_prerequisite_state
            USING MESSAGE = format('node %s is not active', disabled),
                  HINT = 'It may hold messages. Activate it, or remove it.';
    END IF;
    IF NOT EXISTS (SELECT FROM pg_dist_local_group WHERE groupid = 0
                   UNION ALL
                   SELECT FROM pg_dist_node WHERE groupid = 0) THEN
        RAISE object_not_in_prerequisite_state
            USING MESSAGE = 'this worker does not know the coordinator',
                  HINT = 'Connect to the coordinator, or call citus_set_coordinator_host() there.';
    END IF;
END
$$;
COMMENT ON FUNCTION @extschema@.mq_cluster_check_nodes() IS
    'for mq_cluster_ask: fail if a node would be left out';

-- The source is a view of this schema, or a call of one of its functions.
CREATE FUNCTION @extschema@.mq_cluster_ask(source text, workers_only boolean)
RETURNS TABLE (node text, answer json) LANGUAGE plpgsql ROWS 8
SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    home text := (SELECT extnamespace::regnamespace FROM pg_extension
                  WHERE extname = 'mqstore');
    command text := format('SELECT %s.mq_node_answer(%L::pg_catalog.text)', home,
                           format('SELECT * FROM %s.%s', home, source));
    reply record;
BEGIN
    PERFORM @extschema@.mq_cluster_check_nodes();
    FOR reply IN
        SELECT format('%s:%s', nodename, nodeport) AS node, success, result
        FROM run_command_on_workers(command) WHERE workers_only
        UNION ALL
        SELECT format('%s:%s', coalesce(nodename, current_setting('citus.local_hostname')),
                      coalesce(nodeport::text, current_setting('port'))), success, result
        FROM run_command_on_all_nodes(command) LEFT JOIN pg_dist_node USING (nodeid)
        WHERE NOT workers_only
        ORDER BY 1
    LOOP
        IF NOT reply.success THEN
            RAISE connection_failure
                USING MESSAGE = format('node %s did not answer: %s', reply.node, reply.result);
        END IF;
        answer := reply.result::json -> 'rows';
        IF answer IS NULL THEN
            answer := reply.result::json;
            RAISE USING ERRCODE = answer ->> 'sqlstate',
                        MESSAGE = format('on node %s: %s', reply.node, answer ->> 'message'),
                        HINT = coalesce(nullif(answer ->> 'hint', ''), 'Other nodes may have succeeded.');
        END IF;
        node := reply.node;
        RETURN NEXT;
    END LOOP;
END
$$;
COMMENT ON FUNCTION @extschema@.mq_cluster_ask(text, boolean) IS
    'for the cluster-wide calls: the rows of each node, in a transaction of its own';

-- Looking, and erasing

CREATE VIEW @extschema@.mq_cluster_topics AS
SELECT n.node, t.*
FROM @extschema@.mq_cluster_ask('mq_topics'::text, false) n,
     json_populate_recordset(NULL::@extschema@.mq_topics, n.answer) t;
COMMENT ON VIEW @extschema@.mq_cluster_topics IS 'mq_topics of every node';

CREATE VIEW @extschema@.mq_cluster_groups AS
SELECT n.node, g.*
FROM @extschema@.mq_cluster_ask('mq_groups'::text, false) n,
     json_populate_recordset(NULL::@extschema@.mq_groups, n.answer) g;
COMMENT ON VIEW @extschema@.mq_cluster_groups IS 'mq_groups of every node';

GRANT SELECT ON @extschema@.mq_cluster_topics, @extschema@.mq_cluster_groups TO PUBLIC;

CREATE TYPE @extschema@.mq_cluster_message AS (
    node text,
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
COMMENT ON TYPE @extschema@.mq_cluster_message IS 'a message, and the node that has it';

CREATE FUNCTION @extschema@.mq_cluster_find_key(topic text, key anycompatible,
                                                since timestamptz DEFAULT NULL,
                                                until timestamptz DEFAULT NULL,
                                                max_messages bigint DEFAULT 32)
RETURNS SETOF @extschema@.mq_cluster_message LANGUAGE sql ROWS 4
SET search_path = pg_catalog, pg_temp SET DateStyle = ISO
AS $$
    SELECT n.node, m.*
    FROM @extschema@.mq_cluster_ask(
             format('mq_find_key(%L::text, %L::%s, %L::timestamptz, %L::timestamptz, %L::bigint)',
                    $1, $2, format_type(pg_typeof($2)::oid, -1), $3, $4, $5), false) n,
         json_populate_recordset(NULL::@extschema@.mq_message, n.answer) m
    ORDER BY m.stored_at DESC, n.node, m.log_offset DESC
    LIMIT $5
$$;
COMMENT ON FUNCTION @extschema@.mq_cluster_find_key(text, anycompatible, timestamptz, timestamptz, bigint) IS
    'find messages on every node by key, extra key or id, newest first';

CREATE FUNCTION @extschema@.mq_cluster_erase(topic text, key anycompatible)
RETURNS TABLE (node text, erased bigint) LANGUAGE plpgsql ROWS 8
SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    IF current_setting('transaction_read_only')::boolean THEN
        RAISE read_only_sql_transaction
            USING MESSAGE = 'cannot execute mq_cluster_erase() in a read-only transaction';
    END IF;
    RETURN QUERY
    SELECT n.node, (n.answer -> 0 ->> 'mq_erase')::bigint
    FROM @extschema@.mq_cluster_ask(format('mq_erase(%L::text, %L::%s)', topic, key,
                                           format_type(pg_typeof(key)::oid, -1)), false) n;
END
$$;
COMMENT ON FUNCTION @extschema@.mq_cluster_erase(text, anycompatible) IS
    'mq_erase on every node, each at once and on its own; safe to repeat';

-- Making the workers match the coordinator

-- Step 1 makes a topic.  Step 2 gives it its owner, which rewrites its grants,
-- and makes its groups.  Step 3 is the settings, and step 4 what setting a
-- handler may have changed.
CREATE TYPE @extschema@.mq_definition AS (
    step integer,
    topic text,
    consumer_group text,
    setting text,
    value text
);
COMMENT ON TYPE @extschema@.mq_definition IS
    'for mq_cluster_sync: one fact about a topic or group';

-- Without their grantors: on a worker, the owner grants everything.  Here and
-- below, no topic means the schema mq, whose grants Citus does not carry either.
CREATE FUNCTION @extschema@.mq_node_grants(topic text)
RETURNS jsonb LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp
AS $$
    SELECT coalesce(jsonb_agg(g ORDER BY g.grantee, g.privilege, g.column_name), '[]')
    FROM (SELECT r.rolname AS grantee, p.privilege_type COLLATE "C" AS privilege,
                 acl.column_name, bool_or(p.is_grantable) AS is_grantable
          FROM (SELECT NULL::name, coalesce(nspacl, acldefault('n', nspowner))
                FROM pg_namespace WHERE nspname = 'mq' AND topic IS NULL
                UNION ALL
                SELECT NULL, coalesce(relacl, acldefault('r', relowner))
                FROM pg_class WHERE oid = to_regclass('mq.' || quote_ident(topic))::oid
                UNION ALL
                SELECT attname, attacl
                FROM pg_attribute WHERE attrelid = to_regclass('mq.' || quote_ident(topic))::oid)
                   acl (column_name, items),
               aclexplode(acl.items) p LEFT JOIN pg_roles r ON r.oid = p.grantee
          GROUP BY 1, 2, 3) g
$$;
COMMENT ON FUNCTION @extschema@.mq_node_grants(text) IS
    'for mq_cluster_sync: who may do what with a topic on this node';

CREATE FUNCTION @extschema@.mq_node_definitions()
RETURNS SETOF @extschema@.mq_definition LANGUAGE sql
SET search_path = pg_catalog, pg_temp SET IntervalStyle = postgres
AS $$
    SELECT 3, NULL, NULL, 'grants', @extschema@.mq_node_grants(NULL::text)::text
    UNION ALL
    SELECT s.step, t.topic, NULL, s.setting, s.value
    FROM @extschema@.mq_topics t, LATERAL (VALUES
        (1, 'queues', t.queues::text),
        (2, 'owner', t.owner::text COLLATE "default"),
        (3, 'grants', @extschema@.mq_node_grants(t.topic)::text),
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
        (3, 'handler', g.handler),
        (3, 'workers', g.workers::text),
        (3, 'batch', g.batch::text),
        (3, 'handler_timeout', g.handler_timeout::text)) s (step, setting, value)
    UNION ALL
    SELECT 4, c.relname::text COLLATE "default", g.consumer_group::text COLLATE "default", 'handler_owners',
           ARRAY[g.handler_runs_as, g.handler_owned_by]::text COLLATE "default"
    FROM @extschema@.mq_group_settings g JOIN pg_class c ON c.oid = g.topic::oid
    WHERE g.handler IS NOT NULL
$$;
COMMENT ON FUNCTION @extschema@.mq_node_definitions() IS
    'for mq_cluster_sync: this node''s topics and groups';

-- Locks the topic, so that the answer holds until it has been dropped.
CREATE FUNCTION @extschema@.mq_node_drop_if_empty(topic text, consumer_group text)
RETURNS boolean LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    IF consumer_group IS NOT NULL THEN
        IF EXISTS (SELECT FROM @extschema@.mq_groups g
                   WHERE g.topic = $1 AND g.consumer_group = $2
                     AND g.lag + g.leased + g.retrying + g.dead > 0) THEN
            RETURN false;
        END IF;
        RETURN @extschema@.mq_unsubscribe(topic, consumer_group);
    END IF;

    -- LOCK refuses a foreign table.
    EXECUTE format('ALTER FOREIGN TABLE mq.%I OWNER TO %I', topic,
                   (SELECT t.owner FROM @extschema@.mq_topics t WHERE t.topic = $1));
    FOR look IN 1 .. 2 LOOP
        IF EXISTS (SELECT FROM @extschema@.mq_topics t WHERE t.topic = $1 AND t.messages > 0) OR
           EXISTS (SELECT FROM @extschema@.mq_pending(topic, NULL::text)) THEN
            RETURN false;
        END IF;
        -- A prepared send may just have committed.  This waits until it shows.
        PERFORM @extschema@.mq_expire() WHERE look = 1;
    END LOOP;
    RETURN @extschema@.mq_drop_topic(topic, false);
END
$$;
COMMENT ON FUNCTION @extschema@.mq_node_drop_if_empty(text, text) IS
    'for mq_cluster_sync: drop a topic or group, unless a message would go with it';

CREATE FUNCTION @extschema@.mq_node_set_grants(topic text, grants jsonb)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    target text := coalesce('mq.' || quote_ident(topic), 'SCHEMA mq');
    g record;
BEGIN
    FOR g IN SELECT DISTINCT grantee
             FROM jsonb_to_recordset(@extschema@.mq_node_grants(topic)) AS (grantee text)
    LOOP
        EXECUTE format('REVOKE ALL ON %s FROM %I CASCADE', target, coalesce(g.grantee, 'public'));
    END LOOP;
    FOR g IN SELECT * FROM jsonb_to_recordset(grants)
                 AS (grantee text, privilege text, column_name text, is_grantable boolean)
    LOOP
        EXECUTE format('GRANT %s %s ON %s TO %I %s', g.privilege,
                       '(' || quote_ident(g.column_name) || ')', target, coalesce(g.grantee, 'public'),
                       CASE WHEN g.is_grantable THEN 'WITH GRANT OPTION' END);
    END LOOP;
END
$$;
COMMENT ON FUNCTION @extschema@.mq_node_set_grants(text, jsonb) IS
    'for mq_cluster_sync: replace a topic''s grants';

-- No call fits a polymorphic argument exactly, so these two are bound here and
-- now, and what they were bound to is checked.
CREATE FUNCTION @extschema@.mq_node_alter(d @extschema@.mq_definition)
RETURNS void LANGUAGE sql SET search_path = pg_catalog, pg_temp
BEGIN ATOMIC
    SELECT @extschema@.mq_alter_topic(d.topic, d.setting, d.value) WHERE d.consumer_group IS NULL;
    SELECT @extschema@.mq_alter_group(d.topic, d.consumer_group, d.setting, d.value)
    WHERE d.consumer_group IS NOT NULL;
END;
COMMENT ON FUNCTION @extschema@.mq_node_alter(@extschema@.mq_definition) IS
    'for mq_cluster_sync: change a setting of a topic or group';

DO $$
DECLARE
    stranger regprocedure := (
        SELECT min(used.refobjid) FROM pg_depend member
        JOIN pg_extension e ON (e.tableoid, e.oid) = (member.refclassid, member.refobjid)
        JOIN pg_depend used ON (used.classid, used.objid) = (member.classid, member.objid)
        WHERE e.extname = 'mqstore_citus' AND used.refclassid = 'pg_proc'::regclass::oid
          AND NOT EXISTS (SELECT FROM pg_depend WHERE deptype = 'e'
                          AND (classid, objid) = (used.refclassid, used.refobjid)));
BEGIN
    IF stranger IS NOT NULL THEN
        RAISE duplicate_function
            USING MESSAGE = format('function %s hides one of mqstore', stranger),
                  HINT = 'Rename it or drop it.';
    END IF;
END
$$;

-- Returns what it has done.  "start" is that of a new group.
CREATE FUNCTION @extschema@.mq_node_define(d @extschema@.mq_definition, start text)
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
    WHEN d.setting = 'handler_owners' THEN
        -- Our setting it must not vouch for a function that has changed hands.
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
COMMENT ON FUNCTION @extschema@.mq_node_define(@extschema@.mq_definition, text) IS
    'for mq_cluster_sync: make one fact true on this node';

-- Topics and groups that the coordinator lacks, or has in a form that these cannot take.
CREATE FUNCTION @extschema@.mq_node_prune(wanted @extschema@.mq_definition[], prune boolean)
RETURNS TABLE (topic text, consumer_group text, change text) LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    d record;
BEGIN
    FOR d IN SELECT here.*, there.value AS wanted
             FROM @extschema@.mq_node_definitions() here
             LEFT JOIN unnest(wanted) there
                 ON (there.topic, coalesce(there.consumer_group, ''), there.setting) =
                    (here.topic, coalesce(here.consumer_group, ''), here.setting)
             WHERE here.setting IN ('queues', 'broadcast') AND there.value IS DISTINCT FROM here.value
               AND (here.consumer_group IS NULL OR here.topic IN (SELECT w.topic FROM unnest(wanted) w))
             ORDER BY here.topic, here.consumer_group NULLS LAST
    LOOP
        topic := d.topic;
        consumer_group := d.consumer_group;
        IF prune AND @extschema@.mq_node_drop_if_empty(d.topic, d.consumer_group) THEN
            change := 'dropped';
        ELSIF d.wanted IS NULL THEN
            change := CASE WHEN prune THEN 'kept: it has messages' ELSE 'kept: not on the coordinator' END;
        ELSE
            RAISE object_not_in_prerequisite_state
                USING MESSAGE = format('%stopic "%s" has %s = %s, but %s on the coordinator',
                                       'group "' || d.consumer_group || '" of ', d.topic, d.setting, d.value,
                                       d.wanted),
                      HINT = 'Once it has no messages there, prune => true makes it anew.';
        END IF;
        RETURN NEXT;
    END LOOP;
END
$$;
COMMENT ON FUNCTION @extschema@.mq_node_prune(@extschema@.mq_definition[], boolean) IS
    'for mq_cluster_sync: drop or report what only this node has';

-- A trial makes every change, and takes it back.
CREATE FUNCTION @extschema@.mq_node_sync(definitions json, prune boolean, is_trial boolean)
RETURNS TABLE (topic text, consumer_group text, change text) LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET IntervalStyle = postgres
SET citus.enable_ddl_propagation = off SET citus.use_citus_managed_tables = off
AS $$
DECLARE
    wanted @extschema@.mq_definition[] :=
        ARRAY(SELECT w FROM json_populate_recordset(NULL::@extschema@.mq_definition, definitions) w);
    d @extschema@.mq_definition;
BEGIN
    RETURN QUERY SELECT * FROM @extschema@.mq_node_prune(wanted, prune);

    -- A fifth round finds nothing left to do.
    FOR round IN 1 .. 5 LOOP
        -- Of two settings that exclude each other, one goes off first.
        FOR d IN SELECT * FROM (SELECT * FROM unnest(wanted) w WHERE round IN (w.step, 5)
                                EXCEPT SELECT * FROM @extschema@.mq_node_definitions()) missing
                 ORDER BY missing.topic, missing.consumer_group NULLS FIRST,
                          missing.value IS NOT DISTINCT FROM 'true', missing.setting
        LOOP
            IF round = 5 THEN
                RAISE object_not_in_prerequisite_state
                    USING MESSAGE = format('could not set %s of %s as on the coordinator', d.setting,
                                           coalesce('topic "' || d.topic || '"', 'schema mq'));
            END IF;
            topic := d.topic;
            consumer_group := d.consumer_group;
            change := @extschema@.mq_node_define(d, CASE WHEN d.setting = 'broadcast' THEN
                (SELECT w.value FROM unnest(wanted) w
                 WHERE (w.topic, w.consumer_group, w.setting) = (d.topic, d.consumer_group, 'start')) END);
            RETURN NEXT;
        END LOOP;
    END LOOP;
    IF is_trial THEN
        RAISE SQLSTATE 'MQ000';
    END IF;
EXCEPTION WHEN SQLSTATE 'MQ000' THEN
    NULL;
END
$$;
COMMENT ON FUNCTION @extschema@.mq_node_sync(json, boolean, boolean) IS
    'for mq_cluster_sync: make this node match the coordinator';

CREATE FUNCTION @extschema@.mq_cluster_sync(prune boolean DEFAULT false)
RETURNS TABLE (node text, topic text, consumer_group text, change text) LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    definitions json;
    call constant text := 'mq_node_sync(%L::json, %L::boolean, %L::boolean)';
    kept bigint := 0;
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
    IF kept > 0 THEN
        RAISE WARNING 'workers keep % topics or groups that the coordinator lacks', kept
            USING HINT = 'The result lists them. prune => true drops those that have no messages.';
    END IF;
END
$$;
COMMENT ON FUNCTION @extschema@.mq_cluster_sync(boolean) IS
    'give every worker the coordinator''s topics, groups, settings and grants; lists the changes';

REVOKE ALL ON FUNCTION
    @extschema@.mq_node_grants(text),
    @extschema@.mq_node_definitions(),
    @extschema@.mq_node_drop_if_empty(text, text),
    @extschema@.mq_node_set_grants(text, jsonb),
    @extschema@.mq_node_alter(@extschema@.mq_definition),
    @extschema@.mq_node_define(@extschema@.mq_definition, text),
    @extschema@.mq_node_prune(@extschema@.mq_definition[], boolean),
    @extschema@.mq_node_sync(json, boolean, boolean)
FROM PUBLIC;

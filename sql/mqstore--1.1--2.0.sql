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

-- Sending

-- Reading without consuming

-- Groups

-- Consuming

CREATE OR REPLACE
       PROCEDURE mq_consume(topic text, consumer_group text, handler text,
                            batch bigint DEFAULT 32,
                            idle_exit interval DEFAULT NULL,
                            consumer text DEFAULT NULL)
AS 'MODULE_PATHNAME' LANGUAGE c;
DROP FUNCTION mq_handler_call, mq_in_hand;

-- Dump and restore

-- Looking

DROP FUNCTION mq_stat_pending;

-- Operating

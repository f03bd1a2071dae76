\echo Use "ALTER EXTENSION mqstore UPDATE TO '2.0'" to load this file. \quit

-- The result must equal mqstore--2.0.sql, whose rule for calls holds here too.
-- Users' views and grants depend on what the manual shows, so none of that is
-- dropped: a view is replaced, with new columns at its end.

-- Topics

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

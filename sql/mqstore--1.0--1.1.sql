\echo Use "ALTER EXTENSION mqstore UPDATE TO '1.1'" to load this file. \quit

-- A new installation runs the 1.0 script and then this one.  Users' views and
-- grants depend on the objects of 1.0, so none of those is dropped: a view is
-- replaced, with new columns at its end, and a new function has a new name.
--
-- The extension's schema is on the search path here, and other roles may be
-- able to create objects in it.  An operator or function of theirs is chosen
-- over pg_catalog's if it fits the arguments better, so every call must fit
-- exactly: a regclass, for one, is cast to oid before it is compared.

-- Groups

ALTER TABLE mq_group_settings
    ADD CONSTRAINT mq_group_settings_id_key UNIQUE (topic, id);

-- 1.0 let its trigger be disabled or dropped.
CREATE OR REPLACE TRIGGER mq_group_settings_changed
    AFTER INSERT OR UPDATE OR DELETE ON mq_group_settings
    FOR EACH ROW EXECUTE FUNCTION mq_group_settings_changed();
ALTER TABLE mq_group_settings ENABLE ALWAYS TRIGGER mq_group_settings_changed;

-- Looking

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
       g.role
FROM mq_group_settings g
JOIN pg_catalog.pg_class c ON c.oid = g.topic::oid,
     mq_stat_pending(c.oid, g.id) p,
     LATERAL (SELECT max(lag) AS lag, min(oldest_unread_at) AS oldest_unread_at,
                     sum(expired_unread)::bigint AS expired_unread
              FROM (SELECT sum(lag)::bigint AS lag,
                           min(oldest_unread_at) AS oldest_unread_at,
                           sum(expired_unread) AS expired_unread
                    FROM mq_stat_offsets(c.oid, g.id, g.broadcast)
                    GROUP BY consumer) each_consumer) o;

\set VERBOSITY sqlstate
SELECT mq_create_topic('t', 1);
SELECT mq_subscribe('t', 'g') AS new, mq_subscribe('t', 'g') AS again;
CREATE FUNCTION pull(consumer_group text, max_messages bigint = 1000) RETURNS text LANGUAGE sql AS $$
    SELECT string_agg(body, ' ') FROM mq_pull('t', consumer_group, max_messages)
$$;

-- A pull takes as many as it is asked for, 32 unless told.
SELECT count(mq_send('t', n::text)) FROM generate_series(1, 105) n;
SELECT count(*), min(queue_offset), max(queue_offset), max(attempt) AS attempt FROM mq_pull('t', 'g', 100);
SELECT pull('g', 0);
SELECT lag FROM mq_groups WHERE topic = 't';
SELECT pull('g');
SELECT mq_subscribe('t', 'another');
SELECT count(*) FROM mq_pull('t', 'another');

-- A second pull continues after the first; a rollback puts back what it covers.
SELECT count(mq_send('t', chr(n))) FROM generate_series(97, 106) n;
BEGIN;
SELECT pull('g', 2) AS first, pull('g', 2) AS second;
ROLLBACK;
BEGIN;
SELECT pull('g', 2);
SAVEPOINT s;
SELECT pull('g', 2);
ROLLBACK TO s;
SELECT pull('g', 1);
SAVEPOINT s;
SELECT pull('g', 1);
ROLLBACK TO s;
COMMIT;
SELECT body, attempt FROM mq_pull('t', 'g', 1);

-- An outer LIMIT leaves the rest unread, but a WHERE puts nothing back.
SELECT body FROM mq_pull('t', 'g', 2) LIMIT 1;
SELECT body FROM mq_pull('t', 'g', 3) WHERE body = 'h';
SELECT pull('g');

-- A group that starts at the latest gets only what follows, and subscribing again does not move it.
SELECT mq_subscribe('t', 'late', start => 'latest');
SELECT count(mq_send('t', 'new'));
SELECT mq_subscribe('t', 'late', start => 'earliest');
SELECT pull('late');

-- Tags are compared whole: Aa and BB have one hash.
SELECT mq_subscribe('t', 'Aa', tags => '{Aa}'), mq_subscribe('t', 'two', tags => '{BB,订单}');
SELECT count(mq_send('t', 'the one', tag => 'Aa'));
SELECT count(mq_send('t', 'BB', tag => 'BB')) FROM generate_series(1, 100);
SELECT count(mq_send('t', 'order', tag => '订单'));
SELECT pull('Aa');
SELECT body, count(*) FROM mq_pull('t', 'two', 1000) GROUP BY 1 ORDER BY 2;
SELECT mq_subscribe('t', 'Aa', tags => '{}');
SELECT count(mq_send('t', 'untagged'));
SELECT body FROM mq_pull('t', 'Aa', 1000) WHERE tag IS NULL;

-- Subscribing and unsubscribing are transactional, and a name used again is a new group.
BEGIN;
SELECT mq_subscribe('t', 'undone'), mq_unsubscribe('t', 'late');
ROLLBACK;
SELECT pull('undone');
SELECT queue_offset FROM mq_pull('t', 'late', 1);
SELECT mq_unsubscribe('t', 'late') AS existed, mq_unsubscribe('t', 'late') AS again;
SELECT pull('late');
SELECT mq_subscribe('t', 'late');
SELECT queue_offset FROM mq_pull('t', 'late', 1);

DROP FUNCTION pull;
SELECT mq_drop_topic('t');

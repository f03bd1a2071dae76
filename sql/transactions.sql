\set VERBOSITY sqlstate
SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g');
CREATE PROCEDURE send(body text) LANGUAGE sql AS $$ SELECT mq_send('t', body) $$;

-- Both or neither.
CREATE TABLE orders (id int PRIMARY KEY DEFERRABLE INITIALLY DEFERRED);
BEGIN;
INSERT INTO orders VALUES (1);
CALL send('committed');
SELECT count(*) AS own_sends_seen FROM mq.t;
COMMIT;
BEGIN;
CALL send('rolled back');
ROLLBACK;
BEGIN;
INSERT INTO orders VALUES (1);
CALL send('failed at commit');
COMMIT;
SELECT queue_offset, body FROM mq_pull('t', 'g');

-- Savepoints.
BEGIN;
CALL send('A');
SAVEPOINT s;
CALL send('B');
ROLLBACK TO s;
CALL send('C');
COMMIT;
SELECT queue_offset, body FROM mq_pull('t', 'g');

BEGIN;
SAVEPOINT outermost;
SAVEPOINT middle;
SAVEPOINT innermost;
CALL send('released into one that is rolled back');
RELEASE innermost;
ROLLBACK TO middle;
CALL send('released');
SAVEPOINT sends_nothing;
ROLLBACK TO sends_nothing;
RELEASE middle;
SAVEPOINT sibling;
CALL send('in a failed sibling');
SELECT 1 / 0;
ROLLBACK TO sibling;
CALL send('in a savepoint left open');
COMMIT;
SELECT body FROM mq_pull('t', 'g');

-- Exception blocks, and commits inside a procedure.
DO $$
BEGIN
    FOR n IN 1..6 LOOP
        BEGIN
            PERFORM mq_send('t', n::text);
            PERFORM 1 / (n % 2);
        EXCEPTION WHEN division_by_zero THEN
            NULL;
        END;
        IF n = 3 THEN ROLLBACK; ELSE COMMIT; END IF;
    END LOOP;
END $$;
SELECT body FROM mq_pull('t', 'g');

-- A deferred trigger sends during COMMIT.
CREATE FUNCTION announce() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM mq_send('t', 'order ' || NEW.id);
    RETURN NULL;
END $$;
CREATE CONSTRAINT TRIGGER announce AFTER INSERT ON orders INITIALLY DEFERRED
FOR EACH ROW EXECUTE FUNCTION announce();
BEGIN;
INSERT INTO orders VALUES (2);
CALL send('before the trigger');
COMMIT;
SELECT body FROM mq_pull('t', 'g');

-- So does a held cursor.
BEGIN;
DECLARE held CURSOR WITH HOLD FOR SELECT mq_send('t', 'from a held cursor');
COMMIT;
CLOSE held;
SELECT body FROM mq_pull('t', 'g');

-- Parallel plans must not lose a send.
CREATE TABLE many WITH (parallel_workers = 2) AS SELECT generate_series(1, 10000) AS n;
SET parallel_setup_cost = 0;
SET parallel_tuple_cost = 0;
SELECT count(mq_send('t', n::text)) FROM many;
SELECT count(*) FROM mq_pull('t', 'g', 20000);

DROP TABLE orders, many;
DROP ROUTINE send, announce;
SELECT mq_drop_topic('t');

"""A group with a handler that writes down its calls, and shorthands to watch it."""

from harness import wait_until

PATIENCE = 30

SEEN = """
CREATE TABLE IF NOT EXISTS public.seen (n bigserial, body text, attempt int, note text, xid xid8, pid int);
CREATE SEQUENCE IF NOT EXISTS public.calls;
GRANT ALL ON public.seen, public.seen_n_seq, public.calls TO PUBLIC"""

# `before` runs ahead of the row's insertion, and may set `note`.
ONE = """
CREATE OR REPLACE FUNCTION {name}(m public.mq_message) RETURNS void LANGUAGE plpgsql AS $body$
DECLARE note text;
BEGIN
    PERFORM nextval('public.calls');
    {before}
    INSERT INTO public.seen VALUES (DEFAULT, m.body, m.attempt, note, pg_current_xact_id(), pg_backend_pid());
END $body$"""

MANY = """
CREATE OR REPLACE FUNCTION {name}(ms public.mq_message[]) RETURNS void LANGUAGE plpgsql AS $body$
DECLARE m public.mq_message;
BEGIN
    PERFORM nextval('public.calls');
    FOREACH m IN ARRAY ms LOOP
        {before}
        INSERT INTO public.seen
        VALUES (DEFAULT, m.body, m.attempt, cardinality(ms), pg_current_xact_id(), pg_backend_pid());
    END LOOP;
END $body$"""

FAIL = "IF m.body LIKE 'bad%' THEN RAISE 'no good: %', m.body; END IF;"
HANG = "IF m.body LIKE 'bad%' THEN PERFORM pg_sleep(3600); END IF;"
GATE = "PERFORM pg_advisory_xact_lock_shared(7);"
PROCESSES = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'mqstore handler'"


class Handled:
    """`db` is a connection, or a cluster where the test restarts it."""

    def __init__(self, db, name="g", topic="t"):
        self.db = db
        self.name = name
        self.topic = topic

    def create(self, queues=1, **settings):
        self.db.execute(SEEN)
        self.db.execute("SELECT mq_create_topic(%s, %s)", [self.topic, queues])
        self.db.execute("SELECT mq_subscribe(%s, %s)", [self.topic, self.name])
        return self.alter(**settings)

    def alter(self, **settings):
        for setting, value in settings.items():
            self.db.execute("SELECT mq_alter_group(%s, %s, %s, %s::text)",
                            [self.topic, self.name, setting, None if value is None else str(value)])
        return self

    def define(self, before="", shape=ONE, name="public.handle"):
        self.db.execute(shape.format(name=name, before=before))
        return self

    def start(self, before="", shape=ONE, name="public.handle"):
        return self.define(before, shape, name).alter(handler=name)

    def send(self, *bodies):
        self.db.execute("SELECT mq_send(%s, body) FROM unnest(%s::text[]) body",
                        [self.topic, [str(body) for body in bodies]])
        return self

    def seen(self, count=0):
        """The calls that have committed, once there are so many."""
        wait_until(lambda: self.db.value("SELECT count(*) FROM public.seen") >= count, f"{count} calls", PATIENCE)
        return self.db.rows("SELECT * FROM public.seen ORDER BY n")

    def bodies(self, count=0):
        return [row.body for row in self.seen(count)]

    def calls(self):
        """Those that were undone too."""
        return self.db.value("SELECT last_value * is_called::int FROM public.calls")

    def dead(self, count=0):
        def letters():
            return self.db.rows("SELECT body, reason, attempt FROM mq_dead_letters(%s, %s)", [self.topic, self.name])
        wait_until(lambda: len(letters()) >= count, f"{count} dead letters", PATIENCE)
        return letters()

    def row(self, view="mq_handlers"):
        return self.db.rows(f"SELECT * FROM {view} WHERE topic = %s AND consumer_group = %s",
                            [self.topic, self.name])[0]

    def until(self, what=None, **columns):
        """The row of mq_handlers, once it has these values and satisfies `what`."""
        def reached():
            row = self.row()
            return all(getattr(row, name) == value for name, value in columns.items()) and (
                not what or what(row)) and row
        return wait_until(reached, f"mq_handlers to show {columns}", PATIENCE)

    def blocked(self, event="PgSleep", count=1):
        """The processes, once so many are waiting for that."""
        def pids():
            found = self.db.column(f"{PROCESSES} AND datname = current_database() AND wait_event = %s", [event])
            return len(found) >= count and found
        return wait_until(pids, f"{count} handlers to wait for {event}", PATIENCE)

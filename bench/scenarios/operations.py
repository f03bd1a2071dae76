"""The less common ways to write and to consume, each beside its form for a table, by the server's CPU time."""

from dataclasses import dataclass
from functools import partial
from typing import Callable

from harness import Cluster

from ..machine import cpu_seconds, touch_free_memory
from ..results import Figure, Result, Target
from ..rounds import Plan, expect, interleave, progress
from ..server import server, settle
from ..workload import FIRST_KEY, body

SETTINGS = {"shared_buffers": "512MB", "synchronous_commit": "off", "autovacuum": "off", "max_wal_size": "2GB",
            "min_wal_size": "2GB"}
AT_LEAST = 0.5
SEEKS = 100
BATCH = 100
REPLAY = "A standby's replay of all these"
WRITERS = "SELECT pid FROM pg_stat_activity WHERE backend_type IN ('mqstore worker', 'startup')"


@dataclass(frozen=True)
class Case:
    """Each way of sending gets so many `messages` a round, in a topic or table that holds `held` older ones."""

    size: int
    messages: int
    held: int

    def __str__(self) -> str:
        return f"{self.size // 1000} kB" if self.size >= 1000 else f"{self.size} B"


CASES = [Case(100, 2000, 1000), Case(100, 2000, 1_000_000), Case(100_000, 100, 100)]

LOOP = "DO $$ DECLARE given text := (SELECT body FROM sample); BEGIN FOR n IN {{first}} .. {{last}} LOOP {}; " \
       "END LOOP; END $$"
INSERT = LOOP.format("INSERT INTO {events} (key, body) VALUES (n, given)")


class Side:
    """The statements are templates, for the values of statement()."""

    EVENTS: str
    SETUP: str
    SEND: str
    NACK: str
    LIST: str
    REDRIVE: str
    HANDLE: str
    SEEK: str

    def __init__(self, cluster: Cluster, case: Case):
        self.case = case
        self.db = cluster.connect()
        self.next_key = FIRST_KEY // 100
        self.db.execute(self.statement(self.SETUP))
        self.since = self.db.value(f"SELECT stored_at FROM history WHERE id = {case.held // 2}")

    def statement(self, template: str) -> str:
        return template.format(events=self.EVENTS, messages=self.case.messages, held=self.case.held, batch=BATCH,
                               first=self.next_key, last=self.next_key + self.case.messages - 1)

    def count(self, template: str) -> None:
        expect("messages", self.db.value(self.statement(template)), self.case.messages)

    def send(self, template: str) -> None:
        self.db.execute(self.statement(template))
        self.next_key += self.case.messages

    def copy(self, text: str) -> None:
        with self.db.cursor().copy(f"COPY {self.EVENTS} (key, body) FROM STDIN") as rows:
            rows.write("".join(f"{self.next_key + n}\t{text}\n" for n in range(self.case.messages)))
        self.next_key += self.case.messages

    def seek(self) -> None:
        for _ in range(SEEKS):
            self.db.execute(self.SEEK, [self.since])

    def operations(self) -> dict[str, tuple[Callable[[], object], int]]:
        """In the order of a round, each with how many things it does. The handler gets all that was sent."""
        each = self.case.messages
        return {"`COPY FROM`": (partial(self.copy, body(self.case.size)), each),
                "`INSERT` in a PL/pgSQL loop": (partial(self.send, INSERT), each),
                "`mq_send` in a PL/pgSQL loop": (partial(self.send, self.SEND), each),
                "Pull and nack to dead": (partial(self.count, self.NACK), each),
                "List dead letters": (partial(self.count, self.LIST), each),
                "Redrive dead letters": (partial(self.count, self.REDRIVE), each),
                "A handler of single messages": (partial(self.db.execute, self.statement(self.HANDLE)), 3 * each),
                "`mq_seek` to a time": (self.seek, SEEKS)}


class Topic(Side):
    EVENTS = "mq.events"
    SETUP = """
        CREATE EXTENSION mqstore;
        SELECT mq_create_topic('events');
        SELECT count(mq_send('events', body, key => -n)) FROM sample, generate_series(1, {held}) n;
        CREATE FUNCTION handle(message mq_message) RETURNS void LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO handled VALUES (message.key, hashtext(message.body)); END $$"""
    SEND = LOOP.format("PERFORM mq_send('events', given, key => n)")
    NACK = ("SELECT count(*) FILTER (WHERE mq_nack('events', 'workers', id, reason => 'failed', dead => true)) "
            "FROM mq_pull('events', 'workers', {messages})")
    LIST = "SELECT least(count(id), count(key), count(reason)) FROM mq_dead_letters('events', 'workers')"
    REDRIVE = ("SELECT count(*) FILTER (WHERE mq_redrive('events', 'workers', id)) "
               "FROM mq_dead_letters('events', 'workers')")
    HANDLE = "CALL mq_consume('events', 'workers', 'handle', {batch}, idle_exit => '0')"
    SEEK = "SELECT mq_seek('events', 'replayers', since => %s)"

    def __init__(self, cluster: Cluster, case: Case):
        super().__init__(cluster, case)
        self.db.execute("SELECT mq_subscribe('events', 'workers', start => 'latest'), "
                        "mq_subscribe('events', 'replayers', keep_unread => false)")
        self.since = self.db.value("SELECT stored_at FROM mq.events WHERE key = %s", [str(-(case.held // 2))])


class Table(Side):
    """The older rows have negative ids. Seeks have a table of their own, so that sends pay for no third index."""

    EVENTS = "events"
    NEXT = "ARRAY(SELECT id FROM events WHERE id > 0 AND NOT dead ORDER BY id LIMIT {} FOR UPDATE SKIP LOCKED)"
    SETUP = f"""
        CREATE TABLE events (id bigserial, key text, body text, dead boolean DEFAULT false, reason text);
        INSERT INTO events SELECT -n, -n, body FROM sample, generate_series(1, {{held}}) n;
        ALTER TABLE events ADD PRIMARY KEY (id);
        CREATE INDEX ON events (key);
        CREATE TABLE bookmarks AS SELECT 'replayers' AS name, 0::bigint AS id;
        CREATE FUNCTION handle_row(message events) RETURNS void LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO handled VALUES (message.key, hashtext(message.body)); END $$;
        CREATE PROCEDURE consume() LANGUAGE plpgsql AS $$ DECLARE message events; BEGIN LOOP
            FOR message IN DELETE FROM events WHERE id = ANY ({NEXT.format(BATCH)}) RETURNING * LOOP
                BEGIN PERFORM handle_row(message); EXCEPTION WHEN OTHERS THEN RAISE; END;
            END LOOP;
            EXIT WHEN NOT FOUND;
            COMMIT;
        END LOOP; END $$"""
    SEND = INSERT
    NACK = ("WITH failed AS (UPDATE events SET dead = true, reason = 'failed' "
            f"WHERE id = ANY ({NEXT.format('{messages}')}) RETURNING id) SELECT count(*) FROM failed")
    LIST = "SELECT least(count(id), count(key), count(reason)) FROM events WHERE id > 0 AND dead"
    REDRIVE = ("WITH again AS (UPDATE events SET dead = false, reason = NULL WHERE id > 0 AND dead RETURNING id) "
               "SELECT count(*) FROM again")
    HANDLE = "CALL consume()"
    SEEK = ("UPDATE bookmarks SET id = (SELECT id FROM history WHERE stored_at >= %s ORDER BY stored_at LIMIT 1) "
            "WHERE name = 'replayers'")

    def __init__(self, cluster: Cluster, case: Case):
        super().__init__(cluster, case)
        self.db.execute("VACUUM (FREEZE, ANALYZE)")
        # A plan made while the table had no live rows must not be what slows it down.
        self.db.execute("SET enable_seqscan = off")


def cpu_of(pids: list[int]) -> float:
    return sum(map(cpu_seconds, pids))


def one_round(side: Side, cluster: Cluster, standby: Cluster) -> dict[str, float]:
    """Of each operation, the things done in a second of the backend's and the worker's time."""
    pids = [side.db.info.backend_pid, cluster.worker_pid()]
    replayers = standby.column(WRITERS)
    standby.wait_for_replay(cluster)
    sent = 3 * side.case.messages
    # The WAL and the data files, on both servers.
    touch_free_memory(8 * sent * (side.case.size + 200), False)
    replayed = cpu_of(replayers)
    rates = {}
    for work, (operation, count) in side.operations().items():
        before = cpu_of(pids)
        operation()
        if isinstance(side, Topic):
            # A lookup waits until the worker has written all that was committed to its topic.
            side.db.execute("SELECT FROM mq_find_key('events', 'none'::text)")
        rates[work] = count / (cpu_of(pids) - before)
    standby.wait_for_replay(cluster)
    rates[REPLAY] = sent / (cpu_of(replayers) - replayed)

    expect("messages handled", side.db.value("SELECT count(*) FROM handled"), sent)
    side.db.execute("TRUNCATE handled")
    if isinstance(side, Table):
        side.db.execute("VACUUM (INDEX_CLEANUP ON) events, bookmarks")
    return rates


def measure(plan: Plan, case: Case) -> list[Figure]:
    progress(f"  bodies of {case}, {case.held:,} older ones")
    with server(SETTINGS) as cluster:
        cluster.execute("CREATE TABLE sample (body text); CREATE TABLE handled (key text, hash int)")
        cluster.execute("INSERT INTO sample VALUES (%s)", [body(case.size)])
        cluster.execute("CREATE TABLE history AS SELECT id, now() + id * interval '1 ms' AS stored_at "
                        f"FROM generate_series(1, {case.held}) id; CREATE INDEX ON history (stored_at)")
        sides = {"mqstore": Topic(cluster, case), "table": Table(cluster, case)}
        settle(cluster)
        standby = cluster.standby()
        turns = {name: partial(one_round, side, cluster, standby) for name, side in sides.items()}
        interleave(turns, 1)
        rounds = interleave(turns, plan.rounds())
    return [Figure(f"{work}: {case}, {case.held:,} older messages", "ops/CPU s",
                   {name: [rates[work] for rates in rounds[name]] for name in sides},
                   [Target("table", at_least=AT_LEAST)], is_minor=True) for work in rounds["mqstore"][0]]


def operations(plan: Plan) -> Result:
    """COPY, loops, dead letters, handlers, seeks and replay, on small and large bodies and topics."""
    return Result([figure for case in CASES
                   for figure in measure(plan, Case(case.size, case.messages, max(plan.size(case.held), 100)))])

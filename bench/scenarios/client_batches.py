"""Batches whose bodies come from the client, as an application's do."""

from functools import partial
from typing import Callable, Iterable

from harness import Connection

from ..contestants import MqStore, SqlQueue
from ..lineup import lineup
from ..machine import touch_free_memory
from ..results import Figure, Result
from ..rounds import Plan, expect, race, timed
from ..workload import LARGE
from .throughput import then_reset

BODIES = [text.encode() for text in LARGE.bodies.texts]
ESCAPED = [text.replace(b"\\", b"\\\\") for text in BODIES]

# Encodes one batch for a connection, a table and some keys. What it returns sends that batch.
Form = Callable[[Connection, str, list[bytes]], Callable[[], object]]


def execute(db: Connection, name: bytes, values: list[bytes]) -> None:
    """Through libpq alone, since the driver would take longer than the server to convert the values."""
    if problem := db.pgconn.exec_prepared(name, values).error_message:
        raise RuntimeError(problem.decode())


def array_of(elements: Iterable[bytes]) -> bytes:
    return b'{"' + b'","'.join(elements) + b'"}'


BODY_ARRAY = array_of(text.replace(b'"', b'\\"') for text in ESCAPED)


def as_arrays(db: Connection, table: str, keys: list[bytes]) -> Callable[[], object]:
    return partial(execute, db, b"arrays", [array_of(keys), BODY_ARRAY])


def as_values(db: Connection, table: str, keys: list[bytes]) -> Callable[[], object]:
    return partial(execute, db, b"rows", [value for row in zip(keys, BODIES) for value in row])


def as_copy(db: Connection, table: str, keys: list[bytes]) -> Callable[[], object]:
    data = b"".join(b"%s\t%s\n" % row for row in zip(keys, ESCAPED))

    def send() -> None:
        with db.cursor().copy(f"COPY {table} (key, body) FROM STDIN") as rows:
            rows.write(data)
    return send


FORMS: dict[str, Form] = {"two arrays": as_arrays, "a multi-row `INSERT`": as_values, "`COPY`": as_copy}


def table_of(queue: SqlQueue) -> str:
    return "mq.events" if isinstance(queue, MqStore) else "events"


def prepare(queue: SqlQueue) -> Connection:
    db = queue.cluster.connect(prepare_threshold=None)
    send = ("SELECT count(mq_send('events', body, key => key))" if isinstance(queue, MqStore)
            else "INSERT INTO events (key, body) SELECT key, body")
    db.execute(f"PREPARE arrays (text[], text[]) AS {send} FROM unnest($1, $2) AS given(key, body)")
    rows = ", ".join(f"(${2 * n + 1}, ${2 * n + 2})" for n in range(LARGE.batch))
    db.execute(f"PREPARE rows AS INSERT INTO {table_of(queue)} (key, body) VALUES {rows}")
    return db


def send(queue: SqlQueue, db: Connection, form: Form, transactions: int) -> float:
    touch_free_memory(transactions * LARGE.footprint, False)
    before = queue.stored()
    seconds = 0.0
    for _ in range(transactions):
        keys = [b"%d" % (queue.next_key + n) for n in range(LARGE.batch)]
        queue.next_key += LARGE.batch
        seconds += timed(form(db, table_of(queue), keys))
    seconds += timed(queue.make_readable)
    expect("messages stored", queue.stored() - before, transactions * LARGE.batch)
    return seconds


def client_batches(plan: Plan) -> Result:
    """Send 1,000 order events a transaction over the socket: as arrays, a multi-row INSERT and COPY."""
    figures = []
    with lineup(plan.rivals("table")) as queues:
        connections = {name: prepare(queue) for name, queue in queues.items()}
        for work, form in FORMS.items():
            runs = {name: then_reset(queue, partial(send, queue, connections[name], form))
                    for name, queue in queues.items()}
            figures.append(Figure(f"Send {LARGE.batch:,} × {LARGE.size_text} from the client as {work}", "msg/s",
                                  race(runs, LARGE.messages, plan.rounds(), plan.seconds(0.4))))
    return Result(figures)

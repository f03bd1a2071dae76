"""Transactions that go on and commit after a statement has failed halfway through sending or pulling.

They use the load's own functions, so its checker finds what was kept but should have gone, and the reverse.
"""

import contextlib
import random
import time
from typing import Iterator

import psycopg

from harness import Connection

# Fails at its third row. No entry of the ledger has such a body.
HALF_A_SEND = "INSERT INTO mq.ledger (key, body) SELECT 'stray', (-2 / (3 - n))::text FROM generate_series(1, 5) n"


@contextlib.contextmanager
def failing(db: Connection, error: type[psycopg.Error]) -> Iterator[None]:
    """A savepoint whose block must raise this. Other errors are left to the load, which may tolerate them."""
    with contextlib.suppress(error), db.transaction():
        yield
        raise AssertionError(f"expected {error.__name__}")


def failed_cursor(db: Connection, rng: random.Random, key: str) -> None:
    """What the first fetch did stays, although its cursor fails later."""
    with db.transaction():
        db.execute(f"""DECLARE halfway CURSOR FOR
                       SELECT ledger_consume(3), ledger_write('{key}', 0), (SELECT count(*) FROM jobs_lease(n, 0.05)),
                              1 / (2 - n)
                       FROM generate_series(1, 2) n;
                       FETCH halfway""")
        with failing(db, psycopg.errors.DivisionByZero):
            db.execute("FETCH halfway")
        # Time for another member to take the queues, if they were let go.
        time.sleep(rng.uniform(0, 0.02))


def failed_block(db: Connection, rng: random.Random, key: str) -> None:
    work = f"PERFORM ledger_write('{key}', 100), ledger_consume(2)"
    failure = rng.choice([
        HALF_A_SEND,
        "FOR m IN SELECT * FROM mq_pull('ledger', 'copier', 3) LOOP PERFORM 1 / 0; END LOOP; PERFORM 1 / 0",
        "FOR m IN SELECT * FROM jobs_lease(3, 60) LOOP PERFORM jobs_ack(m.id, m.attempt); END LOOP; PERFORM 1 / 0",
    ])
    db.execute(f"""DO $$ DECLARE m record; BEGIN
                       {work};
                       BEGIN {work}; {failure}; RAISE 'it did not fail'; EXCEPTION WHEN division_by_zero THEN END;
                       {work};
                   END $$""")


def cancelled_statement(db: Connection, rng: random.Random, key: str) -> None:
    work = f"SELECT ledger_write('{key}', 100), ledger_consume({rng.randint(1, 4)})"
    with db.transaction():
        db.execute(work)
        with failing(db, psycopg.errors.QueryCanceled):
            db.execute(f"{work}, pg_cancel_backend(pg_backend_pid()), pg_sleep(60)")
        db.execute(work)


ALL = [failed_cursor, failed_block, cancelled_statement]

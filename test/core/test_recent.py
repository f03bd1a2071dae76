"""The worker indexes and decides records from its notes, and from the commitlog where it has none."""

import contextlib
import re
from pathlib import Path

from core_helpers import bodies, create_topic, numbers, send_numbers
from harness import raises, wait_until

SETTINGS = {"mqstore.index_slots": 50_000, "mqstore.index_entries": 500_000}


@contextlib.contextmanager
def all_at_once(cluster):
    """The worker meets what the block sends in one round, and has given a verdict when it ends."""
    with cluster.frozen(cluster.worker_pid()):
        yield
        end = cluster.value("SELECT log_end FROM mq_status")
    wait_until(lambda: cluster.value("SELECT log_end FROM mq_status") > end, "a verdict")


def begin_topic(cluster):
    db = cluster.connect()
    create_topic(db)
    send_numbers(db, 0, 0)
    db.execute("SELECT mq_expire()")
    return db


def mapped_commitlog_kb(pid):
    maps = Path(f"/proc/{pid}/smaps").read_text()
    return sum(map(int, re.findall(r"/mqstore/commitlog/\d+\n(?:.*\n)*?Rss: +(\d+)", maps)))


def test_the_worker_does_not_read_back_what_has_committed(make_cluster):
    cluster = make_cluster(SETTINGS, tiny=False)
    db = begin_topic(cluster)
    before = mapped_commitlog_kb(cluster.worker_pid())
    assert before > 0, "it read the record that began the index"
    with all_at_once(cluster):
        db.execute("SELECT count(mq_send('t', repeat('x', 1000), key => n)) FROM generate_series(1, 10000) n")
    assert mapped_commitlog_kb(cluster.worker_pid()) == before
    assert db.column("SELECT queue_offset FROM mq_find_key('t', 777)") == [777]


def test_more_keys_and_transactions_than_it_can_note(make_cluster):
    cluster = make_cluster(SETTINGS, tiny=False, faults=True)
    db = begin_topic(cluster)
    with all_at_once(cluster):
        for first in (1, 2501):
            db.execute(f"""DO $$ BEGIN FOR n IN {first}..{first + 2499} LOOP
                               PERFORM mq_send('t', n::text,
                                               extra_keys => ARRAY(SELECT n || '/' || generate_series(1, 40)));
                               COMMIT;
                           END LOOP; END $$""")
            cluster.arm("commit_before", "error")
            with raises("XX000"):
                send_numbers(db, -9, -1)
    assert bodies(db) == numbers(0, 5000)
    assert db.column("SELECT body FROM generate_series(1, 5000) n, mq_find_key('t', n || '/40')") == numbers(1, 5000)
    assert db.rows("SELECT * FROM mq_verify()") == []

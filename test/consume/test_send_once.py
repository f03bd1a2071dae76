"""mq_send_once, and INSERT ... ON CONFLICT DO NOTHING, within one session."""

import hashlib
import uuid

import pytest
from psycopg.types.json import Json, Jsonb

from consuming import LONG, SOON, Group
from harness import raises, wait_until
from sending_once import Sender, id_of


@pytest.fixture
def sender(group):
    return Sender(group.db)


@pytest.mark.parametrize("key", ["", "order-42/v7", "żółć 😀", "x" * 55, "x" * 56, "x" * 64, "y" * 100_000],
                         ids=lambda key: f"{len(key)} characters")
def test_an_id_is_the_start_of_the_sha_256_as_a_version_8_uuid(db, key):
    found = db.value("SELECT mq_id(%s)", [key])
    digest = int.from_bytes(hashlib.sha256(key.encode()).digest()[:16], "big")
    fixed_bits = 0xF << 76 | 3 << 62
    assert (found.version, found.variant) == (8, uuid.RFC_4122)
    assert found.int & ~fixed_bits == digest & ~fixed_bits


def test_an_id_does_not_depend_on_the_encoding_of_the_database(shared_cluster, dbname):
    name = f"{dbname}_latin2"
    shared_cluster.execute(f"CREATE DATABASE {name} TEMPLATE template0 ENCODING 'LATIN2' LOCALE 'C'")
    shared_cluster.execute("CREATE EXTENSION mqstore", dbname=name)
    assert shared_cluster.value("SELECT mq_id('żółć')", dbname=name) == id_of("żółć")
    shared_cluster.execute(f"DROP DATABASE {name} WITH (FORCE)")


def test_mq_id_can_be_in_an_index_and_finds_the_message(sender):
    sender.db.execute("CREATE TABLE orders (name text); CREATE INDEX ON orders (mq_id(name))")
    sender.once("k", "found")
    assert sender.db.column("SELECT body FROM mq.t WHERE id = mq_id('k')") == ["found"]


@pytest.mark.parametrize("body, stored", [("text", ("text", None)), (Json([1]), ("[1]", None)),
                                          (Jsonb({"a": 1}), ('{"a": 1}', None)), (b"\0\1", (None, b"\0\1"))],
                         ids=["text", "json", "jsonb", "bytea"])
def test_each_body_type_is_sent_once_with_all_that_mq_send_takes(sender, body, stored):
    options = dict(key=7, tag="tag", headers=Jsonb({"h": 1}), extra_keys=["extra"], queue=0)
    assert sender.once("k", body, **options) == id_of("k")
    assert sender.once("k", body, **options) is None
    message = sender.db.row("SELECT * FROM mq.t")
    assert (message.body, message.body_bytes) == stored
    assert (message.id, message.key, message.tag, message.headers, message.extra_keys) == (
        id_of("k"), "7", "tag", {"h": 1}, ["extra"])


@pytest.mark.parametrize("call, sqlstate", [
    ("mq_id(NULL)", "22004"), ("mq_send_once('t', NULL, 'x')", "22004"), ("mq_send_once(NULL, 'k', 'x')", "22004"),
    ("mq_send_once('t', 'k', NULL::text)", "22004"), ("mq_send_once('none', 'k', 'x')", "42704"),
    ("mq_send_once('t', 'k', 'x', queue => 1)", "22023"),
    ("mq_send_once('t', 'k', 'x', delay => '1 s', deliver_at => now())", "22023"),
    ("mq_send_once('t', 'k', repeat('x', 5000000))", "54000")])
def test_a_refused_call_leaves_the_id_free(sender, call, sqlstate):
    with raises(sqlstate):
        sender.db.execute(f"SELECT {call}")
    assert sender.once("k")


def test_it_needs_insert_alone_and_a_transaction_that_may_write(sender, dbname):
    db = sender.db
    db.execute(f"CREATE ROLE {dbname}_shop; SET ROLE {dbname}_shop")
    with raises("42501"):
        sender.once("k")
    db.execute(f"RESET ROLE; GRANT INSERT ON mq.t TO {dbname}_shop; SET ROLE {dbname}_shop")
    assert sender.once("k") and not sender.once("k")
    db.execute("SET default_transaction_read_only = on")
    with raises("25006"):
        sender.once("other")


def test_each_topic_has_its_own_ids_and_a_key_is_no_id(sender, group):
    Group(sender.db, topic="u").create()
    group.send("keyed", key=id_of("k"))
    with sender.db.transaction():
        assert sender.once("k") and Sender(sender.db, "u").once("k")


def test_a_transaction_sees_its_own_sends_however_they_were_made(sender, group):
    with sender.db.transaction():
        assert sender.once("once", "1") and sender.once("delayed", delay=LONG)
        sender.db.execute("INSERT INTO mq.t (id, body) VALUES (mq_id('inserted'), '2')")
        plain, = group.send("3")
        assert [sender.once(key) for key in ["once", "delayed", "inserted"]] == [None] * 3
        assert sender.insert(plain) == 0
    assert group.take() == ["1", "2", "3"]


def test_an_undone_send_frees_its_id(sender, group, how):
    with group.undone(how):
        assert sender.once("k", "undone") and sender.once("delayed", delay=LONG)
    assert sender.once("k", "kept") and sender.once("delayed", "at once")
    assert group.take() == ["kept", "at once"]


def test_a_savepoint_frees_only_what_was_sent_after_it(sender, group):
    db = sender.db
    with db.transaction():
        assert sender.once("before", "1")
        with db.transaction(force_rollback=True):
            with db.transaction():
                assert sender.once("inside", "a longer body that is undone") and sender.once("more")
            assert not sender.once("before") and not sender.once("inside")
        assert sender.once("inside", "2") and not sender.once("inside") and not sender.once("before")
    assert group.take() == ["1", "2"]


def test_a_batch_that_has_spilled_still_sees_its_first_sends(sender):
    batch = "SELECT count(mq_send_once('t', (n %% 6000)::text, repeat('x', 1500))) FROM generate_series(%s::int, %s) n"
    db = sender.db
    with db.transaction():
        assert db.value(batch, [0, 2999]) == 3000
        with db.transaction(force_rollback=True):
            assert db.value(batch, [0, 17_999]) == 3000
        assert db.value(batch, [1000, 4999]) == 2000
    assert db.value(batch, [0, 5999]) == 1000
    assert db.row("SELECT count(*), count(DISTINCT id) AS ids FROM mq.t") == (6000, 6000)


def test_an_id_stays_in_use_through_a_delay_and_after_its_message_was_consumed(sender, group):
    assert sender.once("k", "first", delay=SOON)

    def arrived():
        assert sender.once("k") is None
        return group.take()
    assert wait_until(arrived) == ["first"]
    assert sender.once("k") is None


def test_reads_do_not_show_a_delayed_message_though_it_is_indexed(sender, group):
    sender.once("k", key="key", delay=LONG)
    assert sender.db.value("SELECT count(*) FROM mq_find_key('t', 'key')") == 0
    assert sender.db.value("SELECT count(*) FROM mq.t WHERE id = mq_id('k')") == 0


def test_on_conflict_skips_the_rows_whose_id_is_in_use(sender, group):
    sender.once("old", "0")
    inserted = sender.db.column("""
        INSERT INTO mq.t (id, body)
        VALUES (mq_id('old'), '1'), (mq_id('new'), '2'), (mq_id('new'), '3'), (NULL, '4'), (NULL, '5')
        ON CONFLICT DO NOTHING RETURNING body""")
    assert inserted == ["2", "4", "5"]
    assert sender.once("new") is None
    assert group.take() == ["0", "2", "4", "5"]


def test_a_plain_insert_still_repeats_an_id_and_a_conflict_target_is_refused(sender, group):
    sender.once("k", "1")
    sender.db.execute("INSERT INTO mq.t (id, body) VALUES (mq_id('k'), '2')")
    assert group.take() == ["1", "2"]
    with raises("42P10"):
        sender.db.execute("INSERT INTO mq.t (id, body) VALUES (mq_id('k'), '3') ON CONFLICT (id) DO NOTHING")


def test_on_conflict_counts_before_the_extension_is_updated(db):
    db.execute("DROP EXTENSION mqstore; CREATE EXTENSION mqstore VERSION '1.0'; SELECT mq_create_topic('t')")
    sender = Sender(db)
    assert [sender.insert(id_of("k")) for _ in range(2)] == [1, 0]


def test_a_duplicate_takes_no_transaction_id(sender):
    sender.once("k")
    with sender.db.transaction():
        assert sender.once("k") is None
        assert sender.db.value("SELECT pg_current_xact_id_if_assigned()") is None

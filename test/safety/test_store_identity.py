"""A store belongs to one cluster, at one point of its history. Any other stays closed, and unchanged."""

import contextlib
import re
import shutil
import struct

import pytest

from harness import CHECKOUT, give_to_server, raises, run_as_server, wait_until
from mishaps import files, status

CALLS = ["mq_send('t', 'x')", "* FROM mq.t", "mq_pull('t', 'g')", "mq_create_topic('u')", "mq_expire()", "mq_flush()",
         "mq_verify()"]
IMAGE_HEADER = 88
METRICS = re.search(r"(?s)\nmq_store:.*?query: \|(.*?)\n  metrics:",
                    (CHECKOUT / "contrib/prometheus/queries.yaml").read_text())[1]


@pytest.fixture
def cluster(cluster):
    cluster.execute("SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g'), mq_send('t', 'first')")
    return cluster


def send(cluster, body):
    cluster.execute("SELECT mq_send('t', %s)", [body])


def bodies(cluster):
    return cluster.column("SELECT body FROM mq.t")


def copy_store(cluster, name="copy"):
    run_as_server(["cp", "-a", cluster.store, cluster.dir / name])
    return cluster.dir / name


def swap_store(cluster, other=None):
    """Returns where the cluster's own has gone."""
    own = cluster.store.rename(cluster.dir / "own")
    if other:
        other.rename(cluster.store)
    return own


def put_back(cluster, own):
    cluster.stop()
    shutil.rmtree(cluster.store, ignore_errors=True)
    own.rename(cluster.store)
    return cluster.start()


def stored_bytes(cluster):
    return {path: path.read_bytes() for path in files(cluster, "")}


def generation(store):
    """The identity is the image's first section."""
    return struct.unpack_from("Q", (store / "checkpoint").read_bytes(), IMAGE_HEADER + 16)[0]


def assert_closed(cluster, reason):
    missing = reason == "is missing"
    for call in ["* FROM mq.t"] if cluster.value("SELECT pg_is_in_recovery()") else CALLS:
        with raises("55000", f"{reason}(?s:.*)HINT"):
            cluster.execute(f"SELECT {call}")
    assert status(cluster, "state") == ("missing" if missing else "refused")
    assert reason in status(cluster, "last_error")
    assert cluster.rows(METRICS)[0].healthy == 0


@pytest.mark.parametrize("stop", ["fast", "kill"])
@pytest.mark.parametrize("reason", ["is missing", "is older", "belongs to another"])
def test_a_wrong_store_is_refused_and_the_right_one_is_whole_afterwards(make_cluster, cluster, reason, stop):
    wrong = None
    if reason == "is older":
        cluster.execute("CHECKPOINT")
        wrong = copy_store(cluster)
    elif reason == "belongs to another":
        other = make_cluster()
        other.execute("SELECT mq_create_topic('t', 1), mq_send('t', 'foreign')")
        other.stop()
        wrong = other.store
    send(cluster, "second")
    cluster.execute("CHECKPOINT")
    cluster.execute("SELECT mq_pull('t', 'g')")
    send(cluster, "only in the WAL")
    cluster.kill() if stop == "kill" else cluster.stop()
    own = swap_store(cluster, wrong)
    before = stored_bytes(cluster)

    assert_closed(cluster.start(), reason)
    cluster.execute("CREATE TABLE works AS SELECT 1; CHECKPOINT")
    if wrong:
        with raises("55000", "accept_store"):
            cluster.execute("SELECT mq_rebuild()")
    cluster.restart("kill")
    assert_closed(cluster, reason)
    assert stored_bytes(cluster) == before

    assert bodies(put_back(cluster, own)) == ["first", "second", "only in the WAL"]
    assert cluster.column("SELECT body FROM mq_pull('t', 'g')") == ["only in the WAL"]
    assert cluster.rows("SELECT * FROM mq_verify()") == [] and not list(cluster.data.glob("mqstore.wal*"))


@pytest.mark.parametrize("store_is", ["new", "used before"])
def test_it_is_missed_although_no_mark_has_seen_a_topic(make_cluster, store_is):
    cluster = make_cluster()
    if store_is == "used before":
        cluster.execute("SELECT mq_create_topic('old'), mq_send('old', 'gone')")
        cluster.execute("DROP FOREIGN TABLE mq.old")
        cluster.restart()
        cluster.execute("SELECT mq_flush()")
    cluster.execute("SELECT mq_create_topic('t', 1), mq_send('t', 'only in the WAL')")
    cluster.kill()
    assert struct.unpack_from("I", (cluster.data / "pg_xact/mqstore").read_bytes(), 4) == (0,)    # has no topics
    own = swap_store(cluster)

    assert_closed(cluster.start(), "is missing")
    cluster.restart()
    assert_closed(cluster, "is missing")
    assert bodies(put_back(cluster, own)) == ["only in the WAL"]
    assert cluster.rows("SELECT * FROM mq_verify()") == [] and not list(cluster.data.glob("mqstore.wal*"))


def test_the_store_of_a_copy_that_has_made_as_many_marks(cluster):
    twin = cluster.copy()
    cluster.stop()
    shutil.rmtree(twin.data)
    run_as_server(["cp", "-a", cluster.data, twin.data])
    twin.configure()
    for server in (cluster, twin):
        send(server.start(), "diverged")
        server.stop()
    swap_store(cluster, twin.store)
    assert_closed(cluster.start(), "belongs to another")


@pytest.mark.parametrize("age", ["older", "newer"])
def test_under_a_restored_backup(cluster, age):
    older = copy_store(cluster)
    cluster.restart()
    backup = cluster.copy()
    send(cluster, "later")
    cluster.restart()
    swap_store(backup, older if age == "older" else copy_store(cluster, "newer"))
    assert_closed(backup.start(), f"is {age}")
    backup.restart()
    assert_closed(backup, f"is {age}")


@pytest.mark.parametrize("source", ["primary", "standby"])
def test_a_backup_with_the_store_of_just_the_mark_before(cluster, source):
    server = cluster.standby() if source == "standby" else cluster
    cluster.execute("CHECKPOINT")
    if source == "standby":
        server.wait_for_replay(cluster)
    older = copy_store(server)
    send(cluster, "second")
    if source == "standby":
        cluster.execute("CHECKPOINT")
        server.wait_for_replay(cluster)
    backup = server.copy()
    assert generation(backup.store) == generation(older) + 1
    swap_store(backup, older)
    before = stored_bytes(backup)
    assert_closed(backup.start(), "is older")
    assert stored_bytes(backup) == before


@pytest.mark.parametrize("reason", ["the worker was away", "the mark failed", "the mark failed at first"])
def test_a_backup_whose_store_is_rightly_a_mark_behind(make_cluster, fault_cluster, reason):
    cluster, backup = fault_cluster, make_cluster(start=False, faults=True, init=False)
    cluster.execute("SELECT mq_create_topic('t', 1), mq_send('t', 'first', 'k')")
    wait_until(lambda: files(cluster, "consumequeue") and files(cluster, "index"), "the directories to be made")
    cluster.execute("SELECT mq_flush()")
    send(cluster, "second")
    with cluster.connect() as db:
        with contextlib.ExitStack() as trouble:
            if reason == "the worker was away":
                trouble.enter_context(cluster.paused("worker_start"))
                db.execute("SELECT pg_terminate_backend(%s)", [cluster.worker_pid()])
                cluster.wait_reached("worker_start")
            else:
                cluster.store.chmod(0o500)
            db.execute("SELECT pg_backup_start('by hand', fast => true)")
            older = copy_store(cluster)
        if reason != "the mark failed":
            cluster.store.chmod(0o700)
            db.execute("SELECT mq_flush()")
            db.execute("SELECT mq_flush()")
        run_as_server(["cp", "-a", cluster.data, backup.data], check=False)  # files may go meanwhile
        label = db.value("SELECT labelfile FROM pg_backup_stop(wait_for_archive => false)")
    run_as_server(["cp", "-a", cluster.data / "pg_wal", backup.data])
    for store in (cluster.store, backup.store, older):
        store.chmod(0o700)
    backup.write_file("backup_label", label)
    backup.configure()
    swap_store(backup, older)
    assert bodies(backup.start()) == ["first", "second"]


@pytest.mark.parametrize("stop", ["fast", "kill"])
def test_accept_store_opens_it_as_it_is_and_closes_a_standbys(cluster, stop):
    cluster.stop()
    older = copy_store(cluster)
    send(cluster.start(), "lost")
    standby = cluster.standby()
    cluster.kill() if stop == "kill" else cluster.stop()
    swap_store(cluster, older)
    assert_closed(cluster.start(), "is older")

    cluster.configure({"mqstore.accept_store": "on"})
    send(cluster, "second")
    cluster.wait_for_log("WARNING: +the message store is older than its cluster, and is opened as it is", timeout=0)
    cluster.configure({"mqstore.accept_store": None})
    cluster.restart("kill")
    assert bodies(cluster) == bodies(cluster.standby()) == ["first", "second"]
    standby.wait_for_replay(cluster)
    assert_closed(standby, "is older")


def test_a_standby_that_has_replayed_without_its_store_does_not_take_it_back(cluster):
    standby = cluster.standby()
    standby.stop()
    own = swap_store(standby)
    send(cluster, "second")
    cluster.execute("CHECKPOINT")
    standby.start().wait_for_replay(cluster)
    assert_closed(standby, "is missing")
    standby.promote()
    assert_closed(put_back(standby, own), "is older")


def test_only_mq_rebuild_replaces_a_missing_store(cluster):
    cluster.execute("CREATE DATABASE other")
    standby = cluster.standby()
    cluster.stop()
    own = swap_store(cluster)
    cluster.configure({"mqstore.accept_store": "on"})
    with raises("55000", "is missing(?s:.*)mq_rebuild"):
        cluster.start().execute("CREATE EXTENSION mqstore; SELECT mq_create_topic('new')", dbname="other")
    cluster.configure({"mqstore.accept_store": None})

    # As when its volume is mounted late.
    own.rename(cluster.store)
    before = stored_bytes(cluster)
    with raises("55000", "not empty"):
        cluster.execute("SELECT mq_rebuild()")
    assert stored_bytes(cluster) == before

    swap_store(cluster)
    cluster.execute("SELECT mq_rebuild()")
    send(cluster, "anew")
    cluster.restart("kill")
    standby.wait_for_replay(cluster)
    assert bodies(cluster) == bodies(standby) == ["anew"]
    assert_closed(put_back(cluster, own), "is older")


def test_a_store_without_topics_is_not_missed(cluster):
    cluster.execute("DROP EXTENSION mqstore CASCADE")
    cluster.stop()
    swap_store(cluster)
    cluster.start().execute("CREATE EXTENSION mqstore")
    assert status(cluster, "state") == "absent"
    cluster.execute("SELECT mq_create_topic('t'), mq_send('t', 'anew')")
    cluster.restart("kill")
    assert bodies(cluster) == ["anew"]


@pytest.mark.parametrize("event", ["pg_resetwal", "a move", "a damaged identity file"])
def test_what_leaves_it_open(cluster, event):
    cluster.stop()
    if event == "pg_resetwal":
        cluster.run("pg_resetwal", "-D", cluster.data)
    elif event == "a move":
        cluster.data = cluster.data.rename(cluster.dir / "moved")
    else:
        (cluster.data / "pg_xact/mqstore").write_bytes(b"garbage")
    send(cluster.start(), "second")
    cluster.restart()
    assert bodies(cluster) == ["first", "second"]


def test_marks_that_cannot_write_the_checkpoint_file_leave_it_open(cluster):
    cluster.execute("SELECT mq_flush()")
    cluster.store.chmod(0o500)
    for body in "abc":
        send(cluster, body)
        cluster.execute("CHECKPOINT")
    cluster.kill()
    assert "could not rename" in cluster.log()
    cluster.store.chmod(0o700)
    assert bodies(cluster.start()) == ["first", *"abc"]


@pytest.mark.parametrize("name", ["index", "archive", "config"])
def test_a_symbolic_link_to_any_other_directory_stops_sends(cluster, name):
    cluster.stop()
    path = cluster.store / name
    path.mkdir(exist_ok=True)
    give_to_server(path)
    path.symlink_to(path.rename(cluster.dir / "elsewhere"))
    with raises("55000", "symbolic link"):
        send(cluster.start(), "second")


@pytest.mark.parametrize("name", [".", "commitlog", "consumequeue"])
def test_a_symbolic_link_stops_sends_and_shows_in_a_backup(cluster, name):
    cluster.stop()
    path = cluster.store / name
    path.symlink_to(path.rename(cluster.dir / "elsewhere"))
    cluster.start()
    for statement in ["SELECT mq_send('t', 'x')", "INSERT INTO mq.t (body) VALUES ('x')"]:
        with raises("55000", "symbolic link"):
            cluster.execute(statement)
    assert status(cluster, "state") == "linked" and bodies(cluster) == ["first"]

    restored = cluster.copy().start()
    expected = {".": "missing", "commitlog": "incomplete", "consumequeue": "open"}[name]
    wait_until(lambda: status(restored, "state") == expected, f"the state {expected}", 10)

    cluster.stop()
    path.unlink()
    (cluster.dir / "elsewhere").rename(path)
    send(cluster.start(), "second")

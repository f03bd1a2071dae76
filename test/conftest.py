"""Fixtures: a cluster of one's own, or a database of one's own on a shared cluster."""

import itertools
import shutil

import pytest

pytest.register_assert_rewrite("harness")

from harness import QUICK, TINY, Clock, Cluster, scratch_dir  # noqa: E402

database_numbers = itertools.count()


def print_log(cluster, since=0):
    """pytest shows this with a failed test."""
    print(f"--- end of {cluster.log_path}\n{cluster.log(since)[-6000:]}")
    for copy in cluster.copies:
        print_log(copy)


def start_with_extension(cluster):
    cluster.start().execute("CREATE EXTENSION IF NOT EXISTS mqstore")
    return cluster


@pytest.fixture
def make_cluster(scratch):
    """make_cluster(settings, tiny=True, start=True, extension=True, **Cluster's options).

    The test fails if a process of one of its clusters crashed and expect_crash() did not allow it.
    It takes `scratch` so that what a server uses there is removed only once the server has stopped.
    """
    clusters = []

    def make(settings=None, *, tiny=True, start=True, extension=True, **options):
        cluster = Cluster({**QUICK, **(TINY if tiny else {}), **(settings or {})}, **options)
        clusters.append(cluster)
        if not start:
            return cluster
        return start_with_extension(cluster) if extension else cluster.start()

    yield make
    crashes = [line for cluster in clusters for line in cluster.unexpected_crashes()]
    for cluster in clusters:
        print_log(cluster)
        cluster.destroy()
    assert not crashes


@pytest.fixture
def cluster(make_cluster):
    """A running cluster with tiny files, and the extension in the database postgres."""
    return make_cluster()


@pytest.fixture
def fault_cluster(make_cluster):
    """The same, built with fault points."""
    return make_cluster(faults=True)


@pytest.fixture(scope="session")
def shared_cluster():
    """Default geometry but for a smaller index. Do not stop or reconfigure it; roles made here outlive the test."""
    with Cluster({**QUICK, "mqstore.index_slots": 50_000, "mqstore.index_entries": 200_000}) as cluster:
        yield cluster.start()


@pytest.fixture
def dbname(shared_cluster):
    """A new database with the extension, on the shared cluster."""
    name = f"test_{next(database_numbers)}"
    if not shared_cluster.running:
        shared_cluster.start()
    shared_cluster.wait_ready()
    since = shared_cluster.log_position()
    shared_cluster.execute(f"CREATE DATABASE {name} STRATEGY file_copy")
    shared_cluster.execute("CREATE EXTENSION mqstore", dbname=name)
    yield name
    print_log(shared_cluster, since)
    assert not shared_cluster.unexpected_crashes(since)
    shared_cluster.execute(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")


@pytest.fixture
def connect(shared_cluster, dbname):
    """connect(user=..., **psycopg's options) opens one more autocommit connection to the test's database."""
    connections = []

    def open_connection(**options):
        connections.append(shared_cluster.connect(dbname, **options))
        return connections[-1]

    yield open_connection
    for connection in connections:
        connection.close()


@pytest.fixture
def db(connect):
    """A superuser's autocommit connection to the test's database."""
    return connect()


@pytest.fixture
def scratch():
    """Like tmp_path, but the server's user can write there."""
    path = scratch_dir()
    yield path
    shutil.rmtree(path, ignore_errors=True)


@pytest.fixture
def clock(scratch):
    """The wall clock of each cluster that is made with env=clock.env."""
    return Clock(scratch)

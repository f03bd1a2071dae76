"""Fixtures for the tests of SQL behaviour."""

import itertools

import pytest


@pytest.fixture
def make_role(db, dbname, connect):
    """make_role(label, *grants) creates a login role and returns its name and a connection of its."""
    def make(label, *grants):
        name = f"{dbname}_{label}"
        db.execute(f"CREATE ROLE {name} LOGIN")
        for grant in grants:
            db.execute(f"GRANT {grant} TO {name}")
        return name, connect(user=name)
    return make


@pytest.fixture
def icu(db):
    if not db.value("SELECT count(*) FROM pg_collation WHERE collname = 'und-x-icu'"):
        pytest.skip("this server was built without ICU")


@pytest.fixture
def new_database(shared_cluster, dbname):
    """new_database(clause) creates one, and returns a connection to it."""
    names = (f"{dbname}_{number}" for number in itertools.count())
    connections = {}

    def create(clause=""):
        name = next(names)
        shared_cluster.execute(f"CREATE DATABASE {name} {clause}")
        connections[name] = shared_cluster.connect(name)
        return connections[name]

    yield create
    for name, connection in connections.items():
        connection.close()
        shared_cluster.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture(params=[[], ["--include-foreign-data=mqstore"]], ids=["stream", "rows"])
def form(request):
    """pg_dump's options for each form that a dump's messages can have."""
    return request.param

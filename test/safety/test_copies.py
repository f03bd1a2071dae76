"""Each logical way of copying a cluster or a database keeps every kind of state."""

import pytest
from native.test_manual import blocks, page

import everything
from everything import DATABASES, ROLES, assert_database_goes_on, assert_goes_on, database_picture
from harness import QUICK, TINY, Cluster, run_as_server, wait_until

extended = pytest.mark.extended


@pytest.fixture(scope="module")
def source():
    with Cluster({**QUICK, **TINY, "wal_level": "logical"}) as cluster:
        everything.fill(cluster.start())
        yield cluster
        assert not cluster.unexpected_crashes()


@pytest.fixture
def target(make_cluster):
    return make_cluster(extension=False)


def picture_of(cluster, name):
    with cluster.connect(name) as db:
        return database_picture(db)


def create_roles(cluster):
    for role in ROLES:
        cluster.execute(f"CREATE ROLE {role} LOGIN")


@pytest.mark.parametrize("dump_options, restore_options", [
    (["-Fd", "--jobs=3"], ["--jobs=3"]),
    (["-Fc", "--include-foreign-data=mqstore"], ["--jobs=3"]),
    pytest.param(["-Fd"], [], marks=extended),
    pytest.param(["-Fc"], [], marks=extended),
    pytest.param(["-Fc"], ["--jobs=3"], marks=extended),
    pytest.param(["-Ft"], [], marks=extended),
    pytest.param(["-Fp"], [], marks=extended),
    pytest.param(["-Fp", "--inserts"], [], marks=extended),
])
def test_pg_dump(source, target, scratch, dump_options, restore_options):
    create_roles(target)
    restore = ["psql", "-Xq", "-v", "ON_ERROR_STOP=1", "-f"] if "-Fp" in dump_options else ["pg_restore", "--create"]
    for name in DATABASES:
        source.run("pg_dump", "--create", *dump_options, "-f", scratch / name, dbname=name)
        assert not target.run(*restore, scratch / name, *restore_options, "-d", "postgres").stderr
    assert everything.picture(target) == everything.picture(source)
    assert_goes_on(target)


def test_pg_dumpall_and_a_crash(source, target, scratch):
    source.run("pg_dumpall", "-f", scratch / "all")
    errors = target.run("psql", "-Xq", "-f", scratch / "all").stderr.splitlines()
    assert [line for line in errors if 'role "postgres" already exists' not in line] == []
    target.restart("kill")
    assert everything.picture(target) == everything.picture(source)
    assert_goes_on(target)


@pytest.mark.parametrize("name, encoding", [("altes Lager", "UTF8"), pytest.param("shop", "LATIN1", marks=extended)])
def test_another_encoding(source, target, scratch, name, encoding):
    create_roles(target)
    target.execute(f"CREATE DATABASE copy TEMPLATE template0 ENCODING '{encoding}' LOCALE 'C'")
    source.run("pg_dump", "-Fc", "-f", scratch / "dump", dbname=name)
    target.run("pg_restore", "-d", "copy", scratch / "dump")
    pictures = picture_of(source, name), picture_of(target, "copy")
    for picture in pictures:
        picture["topics"] = [row._replace(bytes=None) for row in picture["topics"]]
    assert pictures[0] == pictures[1]
    assert_database_goes_on(target, "copy")


def test_template(source):
    source.execute("CREATE DATABASE twin TEMPLATE shop")
    expected = picture_of(source, "shop")
    assert picture_of(source, "twin") == expected
    assert_database_goes_on(source, "twin")
    source.execute("DROP DATABASE twin")
    assert picture_of(source, "shop") == expected


def test_logical_replication_with_the_topics_moved_at_the_switch(source, target):
    """The manual's procedure, from a copy of the source, since it changes the old database."""
    before, switch = blocks(page("docs/operations.md", "By logical replication"), "sh")
    source.execute("CREATE DATABASE old TEMPLATE shop")
    source.execute("SELECT mq_alter_group('mail', 'running', 'paused', false)", dbname="old")
    create_roles(target)
    target.execute("CREATE DATABASE new")
    env = {"OLD": source.conninfo("old"), "NEW": target.conninfo("new"),
           "PATH": f"{target.installation.bindir}:/usr/bin:/bin"}

    def shell(script):
        assert "ERROR" not in run_as_server(["bash", "-eo", "pipefail", "-c", script], env=env).stderr

    shell(before)
    source.execute("CREATE PUBLICATION moving FOR TABLE handled", dbname="old")
    target.execute(f"CREATE SUBSCRIPTION moving CONNECTION '{env['OLD']}' PUBLICATION moving", dbname="new")
    source.execute("SELECT mq_send('events', 'meanwhile'); SELECT * FROM mq_pull('events', 'audit', 5)", dbname="old")
    wait_until(lambda: target.value("SELECT count(*) FROM handled", dbname="new") == 1, "the subscriber")
    shell(switch)
    target.execute("DROP SUBSCRIPTION moving", dbname="new")
    assert picture_of(target, "new") == picture_of(source, "old")
    assert_database_goes_on(target, "new")

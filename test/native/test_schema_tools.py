"""What docs/clients.md says of tools that take every table."""

import os
import subprocess
import sys

import pytest
from test_manual import blocks, page

from dumping import AS_ROWS, dump, parts
from harness import wait_until

DJANGO_SETTINGS = """
SECRET_KEY = "none"
DATABASES = {{"default": {{"ENGINE": "django.db.backends.postgresql", "NAME": "{dbname}"}}}}
"""


def advice(heading, language):
    block, = blocks(page("docs/clients.md", heading), language)
    return block


@pytest.fixture
def run(db, shared_cluster, dbname, tmp_path):
    """Runs a shell command in a new project, whose database has a topic and the table orders."""
    db.execute("CREATE TABLE orders (id int PRIMARY KEY); SELECT mq_create_topic('t'), mq_subscribe('t', 'g')")
    env = {**shared_cluster.client_env(dbname), "LC_ALL": "C.UTF-8", "PYTHONDONTWRITEBYTECODE": "1",
           "PATH": f"{shared_cluster.installation.bindir}:{os.path.dirname(sys.executable)}:{os.defpath}"}

    def shell(command, succeeds=True):
        result = subprocess.run(command, shell=True, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert (result.returncode == 0) == succeeds, result.stdout + result.stderr
        return result.stdout + result.stderr
    return shell


def move_extension(db):
    db.execute("DROP EXTENSION mqstore CASCADE; CREATE SCHEMA mqstore; CREATE EXTENSION mqstore SCHEMA mqstore")


@pytest.mark.extended
def test_alembic(run, db, tmp_path):
    run("python3 -m alembic init migrations")
    run("sed -i 's|^sqlalchemy.url.*|sqlalchemy.url = postgresql://|' alembic.ini")
    env_py = tmp_path / "migrations/env.py"
    plain = env_py.read_text().replace("target_metadata = None", "import sqlalchemy\n"
                                       "target_metadata = sqlalchemy.MetaData()")

    def removed_tables(env):
        run("rm -f migrations/versions/*.py")
        env_py.write_text(env)
        output = run("python3 -m alembic revision --autogenerate")
        return sorted(line.split("'")[1] for line in output.splitlines() if "removed table" in line)

    assert removed_tables(plain) == ["mq_group_settings", "orders"]
    assert "extension mqstore requires it" in run("python3 -m alembic upgrade head", succeeds=False)
    told = plain.replace("connection=connection,", "connection=connection, include_name=include_name,")
    assert removed_tables(advice("Alembic", "python") + told) == ["orders"]
    move_extension(db)
    assert removed_tables(plain) == ["orders"]


@pytest.mark.extended
def test_django(run, db, dbname, tmp_path):
    run("python3 -m django startproject shop .")
    (tmp_path / "shop/settings.py").write_text(DJANGO_SETTINGS.format(dbname=dbname))

    def models(command):
        return [line.split("'")[1] for line in run(command).splitlines() if "db_table = " in line]

    assert models("python3 manage.py inspectdb") == ["mq_group_settings", "orders"]
    assert models(advice("Django", "sh")) == ["orders"]
    move_extension(db)
    assert models("python3 manage.py inspectdb") == ["orders"]


def test_logical_replication(make_cluster):
    publisher = make_cluster({"wal_level": "logical"}, extension=False)
    subscriber = make_cluster({"shared_preload_libraries": None}, extension=False)
    for cluster in (publisher, subscriber):
        cluster.execute("CREATE TABLE orders (id int PRIMARY KEY)")
    publisher.execute("CREATE PUBLICATION everything FOR ALL TABLES")
    subscriber.execute(f"CREATE SUBSCRIPTION copy CONNECTION '{publisher.conninfo()}' PUBLICATION everything")

    def replicate(change):
        order = publisher.value("SELECT count(*) + 1 FROM orders")
        publisher.execute(f"{change}; INSERT INTO orders VALUES ({order})")
        wait_until(lambda: subscriber.value("SELECT count(*) FROM orders") == order, "the subscriber")

    replicate("CREATE EXTENSION mqstore; SELECT mq_create_topic('t'), mq_send('t', 'b')")
    publisher.execute("SELECT mq_subscribe('t', 'g')")
    subscriber.wait_for_log('"public.mq_group_settings" does not exist')
    subscriber.execute(publisher.value(advice("Logical replication", "sql")))
    replicate("SELECT mq_subscribe('t', 'g', max_attempts => 2)")
    subscriber.execute("ALTER SUBSCRIPTION copy REFRESH PUBLICATION")
    wait_until(lambda: subscriber.column("SELECT max_attempts FROM mq_group_settings") == ["2"], "the table's copy")
    replicate("SELECT mq_subscribe('t', 'g', max_attempts => 3), mq_unsubscribe('t', 'g')")
    publisher.execute("SELECT mq_subscribe('t', 'g'), mq_send('t', 'later', delay => '1 h')")
    scripts = parts(dump(publisher, "postgres", AS_ROWS, "--exclude-table=orders"))
    publisher.execute("SELECT mq_drop_topic('t'), mq_create_topic('t')")
    publisher.psql(scripts["state"])
    wait_until(lambda: subscriber.value("SELECT count(*) FROM mq_dump.staged") > 0, "the state of a restore")
    publisher.psql(scripts["messages"] + scripts["groups"])
    wait_until(lambda: subscriber.value("SELECT count(*) FROM mq_dump.staged") == 0, "the state to be used up")
    replicate("SELECT mq_drop_topic('t')")

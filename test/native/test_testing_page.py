"""The code of docs/testing.md."""

import os
import subprocess
import sys

import pytest
from test_manual import blocks, page

DJANGO_SETTINGS = """
SECRET_KEY = "none"
INSTALLED_APPS = ["shop"]
DATABASES = {"default": {"ENGINE": "django.db.backends.postgresql", "NAME": "shop"}}
"""


def examples(language):
    return blocks(page("docs/testing.md"), language)


@pytest.fixture
def python(cluster, tmp_path):
    """Runs a module, in a directory that has the page's files. Each names itself in its first line."""
    files = {program.splitlines()[0].removeprefix("# "): program for program in examples("python")}
    files |= {"settings.py": DJANGO_SETTINGS, "shop/__init__.py": "", "shop/migrations/__init__.py": ""}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    def run(*arguments):
        result = subprocess.run([sys.executable, "-m", *arguments], cwd=tmp_path, capture_output=True, text=True,
                                env={**os.environ, **cluster.client_env()})
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout + result.stderr
    return run


def test_rolling_back_and_emptying(cluster):
    rolled_back, empty_topics, hurry = examples("sql")
    output = " ".join(cluster.psql(rolled_back).split())
    assert "welcome | f reminder | t" in output
    with cluster.connect() as db:
        assert db.rows("TABLE mq.mail") == db.rows("SELECT FROM mq_pending('mail')") == []
        db.execute("SELECT mq_send_once('mail', 'once', 'later', delay => '3 days')")
        db.execute(hurry)
        assert db.value("SELECT mq_wait('mail', 'senders', '30 s')")
        assert db.column("SELECT mq_nack('mail', 'senders', id) FROM mq_pull('mail', 'senders')") == [True]
        assert db.column("SELECT attempt FROM mq_pull('mail', 'senders', lease => '1 h')") == [2]

        db.execute("""SELECT mq_create_topic('Odd "name"'), mq_send('Odd "name"', 'x')""")
        db.execute(empty_topics)
        db.execute("CALL empty_topics()")
        assert db.rows("SELECT m FROM mq_topics t, mq_messages(t.topic) m") == []
        assert db.rows("SELECT FROM mq_pending('mail')") == []
        assert db.value("SELECT mq_send_once('mail', 'once', 'again')")


@pytest.mark.extended
@pytest.mark.parametrize("processes", [1, 2])
def test_django(python, cluster, processes):
    output = python("django", "test", "shop", "--settings=settings", f"--parallel={processes}", "--keepdb")
    assert "Ran 3 tests" in output
    for dbname in cluster.column("SELECT datname FROM pg_database WHERE datname ~ '^test_shop'"):
        assert cluster.rows("TABLE mq.mail", dbname=dbname) == []


@pytest.mark.extended
def test_sqlalchemy(python, cluster):
    cluster.execute("SELECT mq_create_topic('mail')")
    assert "2 passed" in python("pytest", "test_sign_up.py")
    assert cluster.rows("TABLE mq.mail") == []

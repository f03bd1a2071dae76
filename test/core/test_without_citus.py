"""What a server without Citus sees of all this."""

import os
import subprocess

import pytest

from harness import CHECKOUT, raises


def test_the_extension_is_installed_and_asks_for_citus(db):
    assert db.rows("SELECT requires::text[] FROM pg_available_extension_versions WHERE name = 'mqstore_citus'") == [
        (["mqstore", "citus"],)]
    with raises("42704", 'required extension "citus"'):
        db.execute("CREATE EXTENSION mqstore_citus")


def test_a_session_that_is_named_like_one_of_citus_can_send(db):
    db.execute("SET application_name = 'citus_internal gpid=1'")
    db.execute("SELECT mq_create_topic('t'); CREATE TABLE items AS SELECT 'a' AS item")
    db.execute("SELECT mq_send('t', item) FROM items")
    assert db.column("SELECT body FROM mq.t") == ["a"]


@pytest.mark.parametrize("target", ["test-citus", "bench-citus"])
def test_the_make_targets_say_so(db, target):
    if db.column("SELECT 1 FROM pg_available_extensions WHERE name = 'citus'"):
        pytest.skip("the chosen server has Citus")
    env = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
    output = subprocess.check_output(["make", "-s", target], cwd=CHECKOUT, env=env, text=True)
    assert f"{target}: skipped" in output and "has no Citus" in output

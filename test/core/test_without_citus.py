"""What a server without Citus sees of all this."""

import os
import re
import subprocess

import pytest

from harness import CHECKOUT, raises

# The columns of the views that mq_cluster_sync() is not to copy.
NOT_SETTINGS = {
    "mq_topics": {"topic", "messages", "bytes", "delayed", "oldest_at", "newest_at", "messages_sent", "bytes_sent",
                  "messages_pulled", "bytes_pulled", "disk_bytes"},
    "mq_groups": {"topic", "consumer_group", "lag", "oldest_unread_age", "leased", "retrying", "dead",
                  "expired_unread", "oldest_due_age", "waiting_for"},
}


def test_the_extension_is_installed_and_asks_for_citus(db):
    assert db.rows("SELECT DISTINCT requires::text[] FROM pg_available_extension_versions "
                   "WHERE name = 'mqstore_citus'") == [(["mqstore", "citus"],)]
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


@pytest.mark.parametrize("view, group", [("mq_topics", None), ("mq_groups", "g")])
def test_the_definitions_for_other_nodes_have_every_setting_of_the_views(db, view, group):
    script = "".join((CHECKOUT / f"sql/mqstore_citus--{name}.sql").read_text() for name in ("1.1", "1.1--2.0"))
    for pattern in (r"CREATE TYPE public\.mq_definition .*?;", r"CREATE FUNCTION public\.mq_node_grants\(.*?\$\$;",
                    r"CREATE OR REPLACE FUNCTION public\.mq_node_definitions\(.*?\$\$;"):
        db.execute(re.search(pattern, script.replace("@extschema@", "public"), re.S)[0])
    db.execute("SELECT mq_create_topic('t'), mq_subscribe('t', 'g')")
    defined = db.column("""SELECT setting FROM mq_node_definitions()
                           WHERE topic = 't' AND consumer_group IS NOT DISTINCT FROM %s""", [group])
    columns = db.column("SELECT attname::text FROM pg_attribute WHERE attrelid = %s::regclass", [view])
    assert set(defined) - {"grants", "checks"} == set(columns) - NOT_SETTINGS[view]

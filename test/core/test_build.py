"""What the build contains, and the commands that a newcomer runs first."""

import os
import re
import subprocess
from pathlib import Path

import psycopg
import pytest

from core_helpers import bodies, create_topic, send_numbers
from harness import CHECKOUT, stage


def library(installation):
    return (Path(installation.config("--pkglibdir")) / "mqstore.so").read_bytes()


def make(target, script=""):
    env = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
    result = subprocess.run(["make", "-s", target], cwd=CHECKOUT, env=env, input=script, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_production_build_has_no_fault_points(cluster):
    for word in (b"mq_faults", b"commit_before", b"mark_after_sync"):
        assert word in library(stage(faults=True))
        assert word not in library(stage()) + library(stage(asserts=False))
    cluster.arm("commit_before", "error")
    create_topic(cluster)
    send_numbers(cluster, 1, 1)
    assert bodies(cluster) == ["1"]


def test_a_failed_assertion_stops_the_process_and_is_noticed(fault_cluster):
    create_topic(fault_cluster)
    fault_cluster.arm("commit_before", "trap")
    with pytest.raises(psycopg.OperationalError):
        send_numbers(fault_cluster, 1, 1)
    fault_cluster.wait_recovered(0)
    assert re.search(r'TRAP: .*"false".*fault\.c', fault_cluster.unexpected_crashes()[0])
    fault_cluster.expect_crash("TRAP: |terminated by signal 6")


def test_only_the_tests_builds_have_assertions(cluster):
    assert b"ExceptionalCondition" in library(cluster.installation)
    server_has_them = cluster.value("SHOW debug_assertions") == "on"
    assert (b"ExceptionalCondition" in library(stage(asserts=False))) == server_has_them


def test_make_demo():
    before_crash, after_crash = make("demo").split("After recovery")
    assert re.search(r'42 +\| paid +\| {"id": 42}', before_crash)
    assert not re.search(r"\| 43 ", before_crash + after_crash)
    assert "| entry 77777" in before_crash
    assert "mqstore/commitlog/00000000000000000000" in before_crash
    pulled, handled = after_crash.split("mq_pull")[1].split("FROM parcels")
    assert "shipped" in pulled and "paid" not in pulled and "100000" in handled
    assert re.findall(r"42 \| (\w+)", handled) == ["paid", "shipped"]


def test_make_psql_gives_a_prompt_and_cleans_up():
    output = make("psql", "SELECT mq_create_topic('t'); SELECT mq_send('t', 'hello'); SELECT upper(body) FROM mq.t;")
    assert "HELLO" in output
    assert not Path(re.search(r"psql -h (\S+)", output)[1]).exists()

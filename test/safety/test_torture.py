"""The torture run itself: that it runs, that it stops at a failure, and that its checks can fail."""

import collections
import re
import subprocess
import sys

import pytest

from faults import FAULTS, ordered
from harness import CHECKOUT

Event = collections.namedtuple("Event", "event id attempt queue_offset xact queue at leased_until",
                               defaults=(None, None, 0, 0, 10))

# Adds a fault that sends a message of which the ledger has no row, and one that never ends.
WITH_BAD_FAULTS = """
import torture
from faults.catalog import fault

@fault(0.001)
def stray(pair):
    pair.primary.execute("SELECT mq_send('ledger', '1 stray', key => 'stray')")

@fault(0.001)
def hang(pair):
    pair.primary.execute("SELECT pg_sleep(3600)")

torture.main()
"""


def run(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=CHECKOUT / "test/safety", text=True,
                          stdout=subprocess.PIPE)


def test_each_fault_once():
    result = run("torture.py", "--seed", 1, "--jobs", 2, "--faults", len(FAULTS), "--evidence", CHECKOUT / "build")
    assert result.returncode == 0, result.stdout
    assert all(name in result.stdout for name in FAULTS)
    for kind in ["entries", "jobs", "prepared", "ack", "nack", "abandon", "ordered_ack", "ordered_nack",
                 "late_acks_refused", "failed_cursor", "failed_block", "cancelled_statement", "plain_release",
                 "plain_expiry", "by_key_ack", "by_key_release", "by_key_put_back"]:
        assert re.search(rf"\b{kind} [1-9]", result.stdout), kind


def test_a_failure_stops_every_job_and_leaves_its_evidence(tmp_path):
    result = run("-c", WITH_BAD_FAULTS, "--seed", 1, "--jobs", 2, "--faults", 1000, "--only", "stray", "rebuild",
                 "--evidence", tmp_path)
    assert result.returncode == 1
    assert int(re.search(r"FAILED after (\d+) faults", result.stdout)[1]) < 100
    [folder] = tmp_path.iterdir()
    assert "1 too many" in (folder / "failure.txt").read_text()
    assert (folder / "primary/mqstore/checkpoint").exists() and (folder / "standby.log").exists()


def test_a_hang_is_a_failure_that_says_who_waits(tmp_path):
    result = run("-c", WITH_BAD_FAULTS, "--faults", 1, "--only", "hang", "--patience", 3, "--evidence", tmp_path)
    assert result.returncode == 1
    assert "not done after 3.0 s" in result.stdout and "mqstore worker" in result.stdout


@pytest.mark.parametrize("complaint, events", [
    ("overtook", [("delivery", "c", 1, 2, 2)]),
    ("overtook", [("delivery", "b", 2, 1, 2)]),
    ("came after Event", [("delivery", "a", 1, 0, 2)]),
    ("came after its ack", [("ack", "a", 1), ("delivery", "a", 2, 0, 2)]),
    ("ended no lease", [("nack", "a", 1), ("ack", "b", 1)]),
    ("ended no lease", [("delivery", "a", 2, 0, 2), ("ack", "a", 1)]),
])
def test_the_ordered_groups_check_notices(complaint, events):
    replay = ordered.Replay()
    *sound, wrong = [Event(*event) for event in [("delivery", "a", 1, 0, 1), ("delivery", "b", 1, 1, 1), *events]]
    for event in sound:
        getattr(replay, event.event)(event)
    with pytest.raises(AssertionError, match=complaint):
        getattr(replay, wrong.event)(wrong)

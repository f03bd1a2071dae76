"""How the commitlog gets to the disk ahead of a mark."""

import re

import pytest
from core_helpers import create_topic, in_background, strace
from harness import wait_until

MEGABYTE = 2**20
SLICE = 8 * MEGABYTE
SEND = "SELECT count(mq_send('t', repeat('x', 1 << 20))) FROM generate_series(1, %s)"


class Traced:
    """A cluster that writes nothing back until it is told to, and the calls with which it then does."""

    def __init__(self, make_cluster, directory):
        self.trace = directory / "calls"
        wrapper = strace(self.trace, "sync_file_range,msync")
        self.cluster = make_cluster({"fsync": "on", "mqstore.flush_interval": "1h"}, tiny=False, wrapper=wrapper)
        create_topic(self.cluster)
        # Uses up the interval that is due at the start.
        self.cluster.execute(SEND, [1])
        wait_until(self.written_back, "the first write-back")
        self.cluster.execute("SELECT mq_flush()")

    def written_back(self):
        ranges = re.findall(r"sync_file_range\(\d+<[^>]*/commitlog/\d+>, (\d+), (\d+)", self.trace.read_text())
        return [(int(start), int(length)) for start, length in ranges]

    def forced_out(self):
        return [int(length) for length in re.findall(r"msync\(\w+, (\d+), MS_SYNC", self.trace.read_text())]


@pytest.fixture
def traced(make_cluster, scratch):
    return Traced(make_cluster, scratch)


def test_a_backlog_is_written_back_in_portions_without_a_gap(traced):
    before = len(traced.written_back())
    start = traced.cluster.value("SELECT flushed FROM mq_status")
    traced.cluster.execute(SEND, [50])
    traced.cluster.configure({"mqstore.flush_interval": "10ms"})
    wait_until(lambda: sum(traced.written_back()[-1]) > start + 49 * MEGABYTE, "the whole backlog")
    ranges = traced.written_back()[before:]
    assert [first for first, _ in ranges] == [start, *map(sum, ranges[:-1])]
    assert max(length for _, length in ranges) <= SLICE


@pytest.mark.parametrize("cause", ["CHECKPOINT", "SELECT mq_flush()", "SELECT mq_expire()", "SELECT mq_rebuild()"])
def test_a_mark_forces_the_backlog_out_in_slices(traced, cause):
    traced.cluster.execute(SEND, [60])
    end = traced.cluster.value("SELECT log_end FROM mq_status")
    traced.cluster.execute(cause)
    assert traced.cluster.value("SELECT flushed FROM mq_status") >= end
    assert 60 * MEGABYTE - 2 * SLICE <= sum(traced.forced_out()) < 60 * MEGABYTE
    assert max(traced.forced_out()) < SLICE + MEGABYTE


def test_senders_cannot_keep_a_checkpoint_waiting(traced):
    cluster = traced.cluster
    cluster.execute(SEND, [60])
    checkpoint = in_background(cluster.execute, "CHECKPOINT")
    wait_until(traced.forced_out, "the mark to begin")
    sent = 60
    while cluster.value("SELECT flushed FROM mq_status") < 60 * MEGABYTE:
        # A few rounds of the worker are all that it takes, and in each the senders can fill the ring.
        assert sent < 2000, "the mark is not catching up"
        sent += cluster.value(SEND, [20])
    checkpoint.result()
    assert cluster.value("SELECT count(*) FROM mq.t") == sent + 1

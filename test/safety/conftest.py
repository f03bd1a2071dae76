import pytest

from mishaps import DURABLE
from mixed_load import MixedLoad
from mounted_disk import CannotMount, LoopDisk, MemoryDisk


@pytest.fixture
def make_disk():
    """Ask for it before make_cluster, so that the clusters go first."""
    disks = []

    def make(kind, *arguments):
        try:
            disks.append(kind(*arguments))
        except CannotMount as reason:
            pytest.skip(str(reason))
        return disks[-1]

    yield make
    for disk in disks:
        disk.remove()


@pytest.fixture
def on_loop_disk(make_disk, make_cluster):
    """Makes a running cluster that syncs its files, and the disk that it is on."""
    def make(settings=None, skip=None):
        disk = make_disk(LoopDisk)
        cluster = make_cluster({**DURABLE, **(settings or {})}, data=disk.data, faults=True, start=False)
        if skip:
            cluster.arm(skip, "skip")
        disk.sync()
        cluster.start().execute("CREATE EXTENSION mqstore")
        return cluster, disk

    return make


@pytest.fixture
def disk_megabytes():
    return 24


@pytest.fixture
def on_small_disk(make_disk, make_cluster, disk_megabytes):
    """A running cluster whose store alone is on a small filesystem, and that filesystem."""
    cluster = make_cluster(start=False, faults=True)
    disk = make_disk(MemoryDisk, disk_megabytes, cluster.store)
    cluster.start().execute("CREATE EXTENSION mqstore")
    return cluster, disk


@pytest.fixture
def load(cluster):
    return MixedLoad(cluster).create()

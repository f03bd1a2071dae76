import pytest

from harness import NoHistory, released
from sample_store import SETTINGS


@pytest.fixture
def old_installation():
    """The real 1.0."""
    try:
        return released("1.0")
    except NoHistory as reason:
        pytest.skip(str(reason))


@pytest.fixture
def old_cluster(make_cluster, old_installation):
    """A running 1.0 cluster that has the extension, and no store yet."""
    return make_cluster({**SETTINGS, "wal_log_hints": "on"}, installation=old_installation)

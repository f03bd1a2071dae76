import pytest

from harness import NoHistory, released
from sample_store import SETTINGS


@pytest.fixture
def version():
    """Of the release that a test begins with, unless it has this as a parameter."""
    return "1.0"


@pytest.fixture
def old_installation(version):
    """The real library."""
    try:
        return released(version)
    except NoHistory as reason:
        pytest.skip(str(reason))


@pytest.fixture
def old_cluster(make_cluster, old_installation):
    """A running cluster of that release, with the extension and no store yet."""
    return make_cluster({**SETTINGS, "wal_log_hints": "on"}, installation=old_installation)

import sys

import pytest
from harness import CHECKOUT

sys.path.insert(0, str(CHECKOUT / "contrib/console"))

from visiting import Visitor  # noqa: E402


@pytest.fixture
def conninfo(shared_cluster, dbname):
    return shared_cluster.conninfo(dbname)


@pytest.fixture
def console(conninfo):
    return Visitor(conninfo)


@pytest.fixture
def jobs(db):
    """The topic t, whose group g has passed 1 and 2, given up 3 to 5, will retry 6, leases 7, and has not read 8 to 10.

    Returns the ids by number.
    """
    db.execute("SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g')")
    ids = dict(db.rows("SELECT n, mq_send('t', 'job ' || n, key => n) FROM generate_series(1, 10) n"))
    db.execute("SELECT * FROM mq_pull('t', 'g', 2)")
    db.execute("SELECT * FROM mq_pull('t', 'g', 5, '1 h', consumer => 'box-1')")
    for n, reason in [(3, "no tax rate"), (4, "declined"), (5, "declined"), (6, "timed out")]:
        db.execute("SELECT mq_nack('t', 'g', %s, '1 h', %s, dead => %s)", [ids[n], reason, n < 6])
    return ids

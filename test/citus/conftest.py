import contextlib

import pytest

from harness import stage
from nodes import Nodes, has_citus


@pytest.fixture(scope="session")
def citus():
    if not has_citus(stage()):
        pytest.skip("the chosen server has no Citus")


@pytest.fixture
def make_nodes(citus):
    """make_nodes(**Nodes's options): a cluster of the test's own."""
    with contextlib.ExitStack() as stack:
        def make(**options):
            nodes = stack.enter_context(Nodes(**options))
            stack.callback(lambda: [print(f"--- port {node.port}\n{node.log()[-2500:]}") for node in nodes.all])
            return nodes
        yield make


@pytest.fixture(scope="module")
def shared_nodes(citus):
    with Nodes() as nodes:
        yield nodes.open_shop()


@pytest.fixture
def nodes(shared_nodes):
    """A coordinator and two workers with an empty shop, shared by a file's tests. Do not stop them."""
    yield shared_nodes
    shared_nodes.coordinator.execute("TRUNCATE orders, notes")
    for node in shared_nodes.all:
        node.execute("""SELECT mq_drop_topic(topic) FROM mq_topics WHERE topic <> 'events'""")
        node.execute("TRUNCATE mq.events")


@pytest.fixture
def db(nodes):
    """A superuser's autocommit connection to the coordinator."""
    with contextlib.closing(nodes.coordinator.connect()) as connection:
        yield connection

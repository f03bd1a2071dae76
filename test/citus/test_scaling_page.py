import re

import pytest

from harness import CHECKOUT


@pytest.mark.citus
def test_the_examples_run(make_nodes):
    nodes = make_nodes()
    nodes.coordinator.execute("DROP EXTENSION mqstore_citus, mqstore")
    script = "".join(re.findall(r"(?ms)^```sql\n(.*?)^```", (CHECKOUT / "docs/scaling.md").read_text()))
    assert '{"item": "lamp", "customer": 2}' in nodes.coordinator.psql(script)
    messages = [node.value("SELECT count(*) FROM mq.sales") for node in nodes.all]
    assert messages[0] == 0 and sum(messages) == 3

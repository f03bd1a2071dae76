"""contrib/prometheus, against Debian's exporter and promtool."""

import http.client
import math
import re
import subprocess
from pathlib import Path

import pytest

from harness import CHECKOUT, wait_until
from harness.cluster import free_port

pytestmark = pytest.mark.extended
CONTRIB = CHECKOUT / "contrib/prometheus"


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """Unpacked rather than installed, since installing these packages starts their services."""
    root = tmp_path_factory.mktemp("prometheus")
    subprocess.run(["apt-get", "-q", "download", "prometheus", "prometheus-postgres-exporter"], cwd=root, check=True)
    for package in root.glob("*.deb"):
        subprocess.run(["dpkg", "-x", package, root], check=True)
    return root / "usr/bin"


def scrape(programs, conninfo):
    """The metrics of one run of the exporter, as {name: [(labels, value)]}."""
    port = free_port()

    def fetch():
        connection = http.client.HTTPConnection("127.0.0.1", port)
        try:
            connection.request("GET", "/metrics")
        except ConnectionRefusedError:
            return None
        return connection.getresponse().read().decode()

    command = [programs / "prometheus-postgres-exporter", f"--web.listen-address=127.0.0.1:{port}",
               f"--extend.query-path={CONTRIB / 'queries.yaml'}"]
    with subprocess.Popen(command, env={"DATA_SOURCE_NAME": f"{conninfo} sslmode=disable"}) as exporter:
        try:
            text = wait_until(fetch, "the exporter")
        finally:
            exporter.terminate()
    metrics = {}
    for name, labels, value in re.findall(r"(?m)^(\w+)(\{.*\})? (\S+)$", text):
        metrics.setdefault(name, []).append((dict(re.findall(r'(\w+)="(.*?)"', labels)), float(value)))
    return metrics


def test_exporter_serves_what_the_alerts_need(programs, cluster):
    cluster.execute("SELECT mq_create_topic('orders', 1), mq_subscribe('orders', 'billing')")
    cluster.execute("CREATE ROLE prometheus LOGIN IN ROLE pg_monitor")
    cluster.execute("SELECT mq_send('orders', 'b') FROM generate_series(1, 5)")
    cluster.execute("SELECT mq_nack('orders', 'billing', id, dead => true) FROM mq_pull('orders', 'billing', 2)")
    cluster.execute("""CREATE FUNCTION gone(mq_message) RETURNS int RETURN 1;
                       SELECT mq_subscribe('orders', 'shipping');
                       SELECT mq_alter_group('orders', 'shipping', 'handler', 'gone'::text); DROP FUNCTION gone""")
    metrics = scrape(programs, cluster.conninfo(user="prometheus"))
    for samples in metrics.values():
        samples.sort(key=lambda sample: sample[0].get("consumer_group", ""))
    value = {name: samples[0][1] for name, samples in metrics.items()}

    assert value["pg_exporter_last_scrape_error"] == 0
    assert {"datname": "postgres", "topic": "orders", "consumer_group": "billing"}.items() <= \
        metrics["mq_group_lag"][0][0].items()
    assert (value["mq_topic_messages"], value["mq_group_lag"], value["mq_group_dead"]) == (5, 3, 2)
    assert (value["mq_store_healthy"], value["mq_store_messages_sent_total"]) == (1, 5)
    assert value["mq_group_oldest_unread_seconds"] > 0 and value["mq_store_disk_bytes"] > 0
    assert (value["mq_handler_broken"], value["mq_handler_handled_total"]) == (1, 0)
    assert math.isnan(value["mq_store_max_bytes"])
    alerts = (CONTRIB / "alerts.yaml").read_text()
    assert set(re.findall(r"mq_(?:group|handler|store|topic)_\w+", alerts)) <= set(metrics)


def test_alert_rules(programs):
    subprocess.run([programs / "promtool", "check", "rules", CONTRIB / "alerts.yaml"], check=True)
    subprocess.run([programs / "promtool", "test", "rules", Path(__file__).parent / "alert_cases.yaml"], check=True)

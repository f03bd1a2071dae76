"""The settings that 1.1 stored in another form mean the same after an update or a restore."""

import pytest

from harness import stage

SETTINGS = """
CREATE ROLE billing; CREATE ROLE gone; CREATE ROLE "an author";
CREATE FUNCTION handle(mq_message) RETURNS void LANGUAGE plpgsql AS 'BEGIN END';
ALTER FUNCTION handle OWNER TO "an author";
SELECT mq_create_topic('t'), mq_alter_topic('t', 'retention', 86400), mq_alter_topic('t', 'max_bytes', 1000000),
       mq_alter_topic('t', 'compact_after', 0), mq_alter_topic('t', 'max_retention', '1-6'::text);
SELECT mq_subscribe('t', 'a', role => 'billing'), mq_subscribe('t', 'b', role => 'gone'), mq_subscribe('t', 'c');
SELECT mq_alter_group('t', 'a', 'ordered_by_key', true), mq_alter_group('t', 'c', 'handler', 'handle'::text);
DROP ROLE gone"""


@pytest.mark.parametrize("version", ["1.1"])
@pytest.mark.parametrize("way", ["update", "restore"])
def test_durations_roles_and_order(old_cluster, way):
    old_cluster.execute(SETTINGS)
    dump = old_cluster.run("pg_dump", "--clean", "--if-exists").stdout
    old_cluster.stop()
    old_cluster.installation = stage()
    old_cluster.start().execute("CREATE SCHEMA app; ALTER SCHEMA app RENAME TO works_before_the_update")
    old_cluster.psql("ALTER EXTENSION mqstore UPDATE" if way == "update" else dump)

    old_cluster.execute('ALTER ROLE billing RENAME TO invoicing; CREATE ROLE gone; ALTER ROLE "an author" RENAME TO x')
    assert old_cluster.rows("SELECT role, ordered_by_key FROM mq_groups ORDER BY consumer_group") == [
        ("invoicing", True), ("unknown (OID=0)", None), (None, None)]
    assert old_cluster.rows("SELECT last_error FROM mq_handlers") == [(None,)]
    assert old_cluster.rows("SELECT retention, max_retention, max_bytes, compact_after FROM mq_topics") == [
        ("86400 seconds" if way == "update" else "86400", "1-6", "1000000", "0")]

"""What the real 1.0 stored is archived, compacted and erased like anything else."""

from archive.segment_file import files_with
from harness import stage
from sample_store import contents, fill


def test_its_messages_are_archived_compacted_and_erased(old_cluster):
    cluster = old_cluster
    cluster.execute("SELECT mq_create_topic(name, 3) FROM unnest('{t, state, secrets}'::text[]) name")
    fill(cluster)
    cluster.execute("SELECT mq_send('state', n::text, key => n % 10) FROM generate_series(1, 100) n")
    cluster.execute("SELECT mq_send('secrets', repeat('s3cr3t ', 14000)) FROM generate_series(1, 80)")
    expected = contents(cluster)
    end = cluster.value("SELECT log_end FROM mq_status")
    cluster.stop()
    cluster.installation = stage()
    cluster.start().execute("ALTER EXTENSION mqstore UPDATE")

    cluster.execute("SELECT mq_alter_topic('state', 'compact_after', '0'), "
                    "mq_alter_topic('secrets', 'retention', '1 ms')")
    cluster.execute("SELECT mq_expire()")
    for _ in ["as it is", "after a crash"]:
        assert cluster.value("SELECT log_start FROM mq_status") > end - (1 << 20)
        assert contents(cluster) == expected
        assert sorted(cluster.column("SELECT body::int FROM mq.state")) == list(range(91, 101))
        assert files_with(cluster.store, "s3cr3t") == []
        assert cluster.rows("SELECT * FROM mq_verify()") == []
        cluster.restart("kill")


def test_its_large_messages_are_read_without_a_second_checksum(old_cluster):
    cluster = old_cluster
    send = "SELECT mq_send('t', repeat('x', 20000), key => n::text) FROM generate_series(%s::int, %s::int) n"
    cluster.execute("SELECT mq_create_topic('t', 1)")
    cluster.execute(send, [1, 3])
    cluster.stop()
    cluster.installation = stage()
    cluster.start().execute("ALTER EXTENSION mqstore UPDATE")
    cluster.execute(send, [4, 6])

    assert cluster.column("SELECT key FROM mq.t") == list("123456")
    assert cluster.column("SELECT length(body) FROM mq.t") == [20000] * 6
    assert cluster.column("SELECT key FROM mq.t WHERE key LIKE '3%' OR key LIKE '4%'") == ["3", "4"]
    assert cluster.column("SELECT key FROM mq.t WHERE key LIKE '6%'") == ["6"]
    assert cluster.rows("SELECT * FROM mq_verify()") == []


def test_its_messages_are_deleted_erased_and_truncated(old_cluster):
    cluster = old_cluster
    cluster.execute("SELECT mq_create_topic(name, 3) FROM unnest('{t, emptied}'::text[]) name")
    cluster.execute("SELECT mq_send(topic, body, key => body) "
                    "FROM (VALUES ('t', 'kept'), ('t', 's3cr3t deleted'), ('t', 's3cr3t erased'), "
                    "('emptied', 's3cr3t truncated')) sent (topic, body)")
    cluster.stop()
    cluster.installation = stage()
    cluster.start().execute("ALTER EXTENSION mqstore UPDATE")
    assert files_with(cluster.store, "s3cr3t")

    cluster.execute("DELETE FROM mq.t WHERE body LIKE '%deleted'; SELECT mq_erase('t', 's3cr3t erased'::text); "
                    "TRUNCATE mq.emptied")
    cluster.execute("SELECT mq_expire()")
    for _ in ["as it is", "after a crash"]:
        assert cluster.column("SELECT body FROM mq.t UNION ALL SELECT body FROM mq.emptied") == ["kept"]
        assert files_with(cluster.store, "s3cr3t") == []
        assert cluster.rows("SELECT * FROM mq_verify()") == []
        cluster.restart("kill")

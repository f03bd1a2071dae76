"""The manual's SQL runs, and its tables agree with the catalog."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import CHECKOUT, raises, wait_until

SETUP = (CHECKOUT / "examples/sql/setup.sql").read_text()


def page(name, heading=None):
    """A page of the manual, or one section up to the next heading."""
    text = (CHECKOUT / name).read_text()
    return re.search(rf"(?ms)^#+ {re.escape(heading)}[^\n]*\n(.*?)(?=^#|\Z)", text)[1] if heading else text


def blocks(text, language="sql"):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", text)


def table_rows(text):
    """The cells of each table row that begins with code."""
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("| `")]


def run_page(cluster, name):
    script = "".join(blocks(page(name)))
    assert script
    return cluster.psql(script)


def test_readme(make_cluster):
    cluster = make_cluster(extension=False)
    run_page(cluster, "README.md")
    assert cluster.value("SELECT sum(messages_sent) > 0 AND sum(messages_pulled) > 0 FROM mq_topics")


def test_guide(cluster):
    run_page(cluster, "docs/guide.md")
    assert cluster.column("SELECT doc FROM invoices") == [{"id": 42}]
    assert cluster.column("SELECT state FROM mq_pending('orders')") == ["delayed", "delayed"]
    assert cluster.column("SELECT body FROM mq.orders") == ['{"id": 42}', "not json", "10.90", "sent"]


def test_a_send_in_returning_runs_once_under_contention(db, connect):
    returning, _ = blocks(page("docs/guide.md", "Pitfalls"))
    select_list = "SELECT mq_send('orders', total::text) FROM orders FOR UPDATE"
    db.execute(SETUP + "INSERT INTO orders VALUES (42, 1)")
    for statement, bodies in [(returning, ["11"]), (select_list, ["11", "110"])]:
        rival, sender = connect(autocommit=False), connect()
        rival.execute("UPDATE orders SET total = total * 10")
        with ThreadPoolExecutor() as pool:
            sending = pool.submit(sender.execute, statement)
            try:
                wait_until(lambda: db.value("SELECT pg_blocking_pids(%s)", [sender.info.backend_pid]), "the wait")
            finally:
                rival.commit()
            sending.result()
        assert db.column("DELETE FROM mq.orders RETURNING body") == bodies


def test_the_manual_stays_short():
    assert sum(path.stat().st_size for path in CHECKOUT.glob("docs/*.md")) < 130_000


def test_every_link_leads_somewhere():
    def prose(path):
        return re.sub(r"(?ms)^```.*?^```", "", path.read_text())

    def anchors(path):
        return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
                for title in re.findall(r"(?m)^#+ (.*)", prose(path))]

    broken = []
    for source in [*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/**/*.md"), *CHECKOUT.glob("bench/*.md")]:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(source)):
            target = source.parent / name if name else source
            if not target.exists() or anchor and anchor not in anchors(target):
                broken.append(f"{source.name}: {name}#{anchor}")
    assert broken == []


def test_reference_examples(cluster):
    output = run_page(cluster, "docs/api.md")
    plan, = [block for block in blocks(page("docs/api.md"), "text") if "Foreign Scan" in block]
    assert plan in output and "42  | no such address" in output

    # The order of a lookup, and the copy to a wider topic, which later sends follow into the same queue.
    assert cluster.column("SELECT tag FROM mq.orders WHERE key = '42'") == ["paid", "placed"]
    cluster.execute("SELECT mq_send('orders_wide', 'b', key => 42, tag => 'later')")
    rows = cluster.rows("SELECT queue, tag FROM mq.orders_wide WHERE key = '42' ORDER BY log_offset")
    assert rows == [(rows[0].queue, tag) for tag in ("placed", "paid", "later")]


def test_only_a_superuser_creates_the_extension(make_cluster):
    cluster = make_cluster(extension=False)
    cluster.execute("CREATE ROLE owner LOGIN; ALTER DATABASE postgres OWNER TO owner")
    with raises("42501", "superuser"):
        cluster.connect(user="owner").execute("CREATE EXTENSION mqstore")


@pytest.mark.parametrize("name", ["docs/settings.md", "docs/monitoring.md", "docs/clients.md"])
def test_other_examples(cluster, name):
    cluster.psql(SETUP)
    run_page(cluster, name)
    assert cluster.column("SELECT body FROM mq.orders") == []


def test_purging_a_queue_leaves_nothing_to_come(db):
    purge = re.search(r"`pgmq.purge_queue\('q'\)` \| `(.*?)`", page("docs/migrating.md"))[1]
    db.execute("SELECT mq_create_topic('q'), mq_subscribe('q', 'g'), mq_send('q', 'a'), mq_send('q', 'b')")
    db.execute("SELECT mq_send('q', 'delayed', delay => '200 ms')")
    db.execute("SELECT mq_nack('q', 'g', id, '200 ms') FROM mq_pull('q', 'g', 1)")
    db.execute(purge)
    assert not db.value("SELECT mq_wait('q', 'g', '400 ms')")
    assert db.rows("SELECT FROM mq_pending('q')") == []


def test_moving_a_backlog(cluster):
    cluster.execute("""
        CREATE SCHEMA pgmq;
        CREATE TABLE pgmq.q_jobs (msg_id bigint, vt timestamptz, message jsonb, headers jsonb);
        INSERT INTO pgmq.q_jobs VALUES (2, now(), '2', NULL), (1, now(), '1', '{}'), (3, now() + '1 h', '3', NULL);
        CREATE TABLE pgmq.q_steps (LIKE pgmq.q_jobs);
        INSERT INTO pgmq.q_steps
        SELECT n, now() + CASE n WHEN 20 THEN interval '1 s' ELSE '-1 s' END, to_jsonb(n),
               CASE WHEN n % 3 > 0 THEN jsonb_build_object('x-pgmq-group', n % 3) END
        FROM generate_series(60, 1, -1) n""")
    run_page(cluster, "docs/migrating.md")
    assert cluster.column("SELECT body FROM mq.jobs") == ["1", "2"]
    assert cluster.column("SELECT body FROM mq_pending('jobs')") == ["3"]

    wait_until(lambda: cluster.value("SELECT messages = 60 FROM mq_topics WHERE topic = 'steps'"), "the delays")
    assert cluster.value("SELECT stored_at >= vt FROM mq.steps, pgmq.q_steps WHERE msg_id = 20 AND body = '20'")
    done = []
    while len(done) < 60:
        batch = cluster.rows("SELECT id, body::int FROM mq_pull('steps', 'workers', 7, lease => '1 h')")
        assert batch
        cluster.execute("SELECT mq_ack('steps', 'workers', unnest(%s))", [[row.id for row in batch]])
        done += [row.body for row in batch]
    for fifo in range(3):
        assert [n for n in done if n % 3 == fifo] == [n for n in range(1, 61) if n % 3 == fifo]


def ask(db, question):
    query, = blocks(page("docs/monitoring.md", question))
    return db.rows(query)


def test_where_is_the_event(db):
    db.execute(SETUP)
    db.execute("SELECT mq_send('orders', 'b', key => 42, tag => 'step ' || n) FROM generate_series(1, 5) n")
    db.execute("SELECT * FROM mq_pull('orders', 'billing', 1)")
    _, retried, dead = db.column("SELECT id FROM mq_pull('orders', 'billing', 3, '1 h')")
    db.execute("SELECT mq_nack('orders', 'billing', %s, '1 h'), mq_nack('orders', 'billing', %s, NULL, 'why', true)",
               [retried, dead])
    assert sorted((row.queue_offset, row.state, row.reason) for row in ask(db, "Where is order 42")
                  if row.consumer_group == "billing") == [
        (0, "passed", None), (1, "leased", None), (2, "retrying", None), (3, "dead", "why"), (4, "unread", None)]


def test_why_is_the_group_behind(db, connect):
    db.execute(SETUP)
    db.execute("SELECT mq_send('orders', 'b', queue => 3) FROM generate_series(1, 5)")
    db.execute("SELECT * FROM mq_pull('orders', 'billing', 1, '1 h')")
    member = connect(autocommit=False)
    member.execute("SELECT * FROM mq_pull('orders', 'billing', 1, consumer => 'box-1')")
    row, = ask(db, "Why is billing behind")
    assert (row.queue, row.lag, row.claimed_by, row.claimed_by_pid, row.state, row.leased_or_retrying) == (
        3, 4, "box-1", member.info.backend_pid, "idle in transaction", 1)


def test_why_is_the_disk_filling(make_cluster):
    db = make_cluster({"mqstore.retention": "1s"}).connect()
    db.execute(SETUP)
    db.execute("SELECT mq_send('orders', repeat('x', 100000)) FROM generate_series(1, 35)")
    row, = wait_until(lambda: [row for row in ask(db, "Why is the disk filling")
                               if row.held_by_topic and db.value("SELECT log_start FROM mq_status") >= 3 << 20])
    assert (row.held_by_database, row.held_by_topic, row.held_by_group) == ("postgres", "orders", "billing")
    assert row.largest[0].startswith("orders: 34")
    db.execute("SELECT mq_seek('orders', 'billing', 'latest')")
    db.execute("SELECT mq_expire()")
    assert db.row("SELECT log_start >= 3 << 20, held_bytes, held_by_group FROM mq_status") == (True, 0, None)


def test_prepared_transaction_fills_the_disk(make_cluster):
    db = make_cluster({"mqstore.retention": "1s"}).connect()
    db.execute("SELECT mq_create_topic('orders')")
    db.execute("BEGIN; SELECT mq_send('orders', 'b'); PREPARE TRANSACTION 'forgotten'")
    db.execute("SELECT mq_send('orders', repeat('x', 100000)) FROM generate_series(1, 15)")
    row, = wait_until(lambda: [row for row in ask(db, "Why is the disk filling") if row.held_by_topic])
    assert (row.held, row.held_by_topic, row.held_by_group) == ("1024 kB", "orders", None)


def test_signatures(db):
    text = " ".join(" ".join(blocks(page("docs/api.md"), "text")).split())
    declared = db.column(r"""
        SELECT CASE prokind WHEN 'p' THEN 'CALL ' ELSE '' END || proname || '(' || pg_get_function_arguments(oid) || ')'
               || coalesce(' → ' || split_part(pg_get_function_result(oid), '(', 1), '')
        FROM pg_proc WHERE proname ~ '^mq_(?!stat_|fdw_|group_settings_)'
          AND pg_get_function_arguments(oid) !~ 'body (json|bytea)'""")
    for pattern, short in [("timestamp with time zone", "timestamptz"), (r"::[\w\[\]]+|IN ", ""), ("DEFAULT", "=")]:
        declared = [re.sub(pattern, short, signature) for signature in declared]
    assert sorted(re.findall(r"(?:CALL )?mq_\w+\(.*?\)(?: → (?:SETOF )?\w+)?", text)) == sorted(declared)


def columns(db, relation):
    return db.rows("SELECT attname, format_type(atttypid, NULL) FROM pg_attribute "
                   "WHERE attrelid = %s::regclass AND attnum > 0 ORDER BY attnum", [relation])


def test_columns(db):
    rows = table_rows(page("docs/api.md", "Messages"))
    assert [(name.strip("`"), type.strip("`")) for name, type, _ in rows] == columns(db, "mq_message")
    for view in db.column(r"SELECT viewname FROM pg_views WHERE viewname LIKE 'mq\_%'"):
        rows = table_rows(page("docs/monitoring.md", view))
        assert {name for row in rows for name in re.findall(r"\w+", row[0])} == set(dict(columns(db, view))), view


def test_settings(db):
    contexts = {"restart": "postmaster", "reload": "sighup", "superuser": "superuser", "user": "user"}
    rows = [[cell.strip("`") for cell in row[:3]] for row in table_rows(page("docs/settings.md"))]
    declared = db.rows("SELECT name, context, boot_val, unit FROM pg_settings WHERE name LIKE 'mqstore.%' ORDER BY 1")
    assert sorted((name, contexts[set_by]) for name, _, set_by in rows) == [setting[:2] for setting in declared]
    for (name, default, _), setting in zip(sorted(rows), declared):
        if name == "mqstore.min_free_disk":
            tenth = shutil.disk_usage(db.value("SHOW data_directory")).total // 10 >> 20
            default = default if tenth >= 2048 else f"{tenth}MB"
        cast = {"ms": "%s::interval", "s": "%s::interval", "B": "pg_size_bytes(%s)", "MB": "pg_size_bytes(%s)"}
        boot = setting.boot_val + {"B": " bytes", None: ""}.get(setting.unit, setting.unit)
        assert default == setting.boot_val or db.value("SELECT {0} = {0}".format(cast[setting.unit]), [default, boot])

"""Restoring into the database that the dump came from neither repeats nor empties anything unnoticed."""

import pytest

from dumping import assert_finished, dump, load, picture

NO_GROUPS = "--exclude-table-data=mq_group_settings"


@pytest.fixture
def cluster(shared_cluster):
    return shared_cluster


@pytest.fixture
def live(db):
    db.execute("""SELECT mq_create_topic('t', 2), mq_subscribe('t', 'g');
                  SELECT mq_send('t', n::text, n) FROM generate_series(1, 5) n;
                  SELECT mq_send('t', 'later', delay => '1 h')""")
    db.execute("SELECT * FROM mq_pull('t', 'g', 2)")
    return picture(db)


@pytest.mark.parametrize("style", [[], ["--inserts"]])
@pytest.mark.parametrize("gone", ["", "DELETE FROM mq.t"], ids=["all there", "only the delayed one"])
def test_repeated_messages_stay_in_mq_restores(db, dbname, cluster, live, form, style, gone):
    script = dump(cluster, dbname, *form, *style, "--data-only", NO_GROUPS)
    db.execute(gone)
    before = db.value("SELECT count(*) FROM mq.t")
    cluster.run("psql", "-Xq1", "-v", "ON_ERROR_STOP=1", "-f-", dbname=dbname, input=script)
    assert db.value("SELECT count(*) FROM mq.t") == before + 5
    assert_finished(db, "repeated the messages")


@pytest.mark.parametrize("options", [[], ["--single-transaction", "-f-"]])
def test_truncated_topic_takes_them_again(db, dbname, cluster, live, form, options):
    script = dump(cluster, dbname, *form, "--data-only", NO_GROUPS)
    load(cluster, db, "TRUNCATE mq.t;\n" + script, *options)
    assert picture(db) == live
    assert_finished(db)


@pytest.mark.parametrize("style", [[], ["--inserts"]])
def test_twins_in_a_dump_and_strangers_with_their_id_are_no_repeats(db, dbname, cluster, new_database, form, style):
    db.execute("SELECT mq_create_topic('t', 1), mq_send_once('t', 'a', 'twin')")
    db.execute("INSERT INTO mq.t SELECT * FROM mq.t")
    assert db.rows("SELECT count(*), count(DISTINCT id) AS ids FROM mq.t") == [(2, 1)]
    copy = new_database()
    copy.execute("CREATE EXTENSION mqstore; SELECT mq_create_topic('t', 1), mq_send_once('t', 'a', 'stranger')")
    load(cluster, copy, dump(cluster, dbname, *form, *style, "--data-only"))
    assert copy.column("SELECT body FROM mq.t ORDER BY queue_offset") == ["stranger", "twin", "twin"]


@pytest.mark.parametrize("part", [["--table=t"], ["--schema=mq"], ["--schema=mq", "--schema=public"]])
def test_clean_restore_without_the_messages_stays_in_mq_restores(db, dbname, cluster, live, scratch, part):
    db.execute("SELECT mq_create_topic('empty')")
    dump(cluster, dbname, "-Fc", "-f", scratch / "dump")
    cluster.run("pg_restore", "--clean", *part, "-d", dbname, scratch / "dump")
    assert db.value("SELECT count(*) FROM mq.t") == 0
    assert_finished(db, "restored none")


@pytest.mark.parametrize("options", [[], ["--jobs=3"]])
def test_whole_clean_restore_leaves_no_row(db, dbname, cluster, live, scratch, form, options):
    dump(cluster, dbname, *form, "-Fc", "-f", scratch / "dump")
    cluster.run("pg_restore", "--clean", *options, "-d", dbname, scratch / "dump")
    assert picture(db) == live
    assert_finished(db)


def test_row_goes_with_the_data_or_the_topic(db, dbname, cluster, live):
    data = dump(cluster, dbname, "--data-only")
    table = dump(cluster, dbname, "--clean", "--table=mq.t")
    load(cluster, db, table + data)
    assert picture(db) == live
    assert_finished(db)

    load(cluster, db, table)
    assert db.column("SELECT topic FROM mq_restores") == ["t"]
    db.execute("SELECT mq_send('t', 'new'); SELECT mq_drop_topic('t'); SELECT mq_create_topic('t')")
    assert_finished(db)

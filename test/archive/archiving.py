"""What the tests of topic settings and the archive share. A commitlog file here is 1 MB."""

from harness import wait_until

MB = 1 << 20
EVERYTHING = "SELECT m::text FROM mq.{} m"


def alter(db, topic, **settings):
    for name, value in settings.items():
        db.execute("SELECT mq_alter_topic(%s, %s, %s::text)", [topic, name, value])


def create(db, topic="t", queues=2, **settings):
    db.execute("SELECT mq_create_topic(%s, %s)", [topic, queues])
    alter(db, topic, **settings)


def send_events(db, count, topic="t", first=1, keys=50):
    """Varied messages of about 300 bytes, with every part that one can have."""
    db.execute("""
        SELECT mq_send(%s, jsonb_build_object('n', n, 'trace', md5(n::text), 'note', repeat('event ', n %% 40)),
                       key => 'k' || n %% %s, tag => 'tag' || n %% 3, headers => jsonb_build_object('n', n),
                       extra_keys => ARRAY['extra' || n])
        FROM generate_series(%s::int, %s::int) n""", [topic, keys, first, first + count - 1])


def status(db, column):
    return db.value(f"SELECT {column} FROM mq_status")


def roll(db):
    """Ends the commitlog file with messages that are dropped again, so that it is worth cleaning."""
    end = status(db, "log_end")
    db.execute("SELECT mq_create_topic('filler', 1)")
    db.execute("SELECT mq_send('filler', repeat('x', 100000)) FROM generate_series(1, 11)")
    db.execute("SELECT mq_drop_topic('filler')")
    return end


def archive(db):
    """Has everything that was sent so far leave the commitlog, with no change of settings."""
    end = roll(db)
    for _ in range(50):
        db.execute("SELECT mq_expire()")
        if status(db, "log_start") >= end:
            return
        roll(db)
    raise AssertionError("the commitlog files stay")


def segments(cluster):
    return sorted(cluster.store.glob("archive/*/*.seg"))


def wait_until_older(db, topic, age):
    wait_until(lambda: db.value(f"SELECT coalesce(max(stored_at) + %s::interval < now(), true) FROM mq.{topic}", [age]))

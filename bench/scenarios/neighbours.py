"""The parts of the scenario growth in which one owner's work must cost no more than it is."""

from functools import partial

from harness import wait_until

from ..results import Figure
from ..rounds import Plan
from .sizes import CONSTANT, Site, Step, compare

ERASURES = 500
MEGABYTE = "repeat('x', 1 << 20)"


def new_topic(site: Site, queues: int = 1) -> None:
    site.name_topics(1)
    site.create_topics(queues)


def loop(site: Site, times: int, statements: str) -> None:
    """In a transaction each, for the site's topic. The statements can use `n` and `t`."""
    site.run(f"""DO $$ DECLARE t text := '{site.topics[0]}'; BEGIN FOR n IN 1..{times} LOOP
                     SET LOCAL synchronous_commit = off; {statements}; COMMIT;
                 END LOOP; END $$""")


def repeated_keys(plan: Plan) -> list[Figure]:
    def debounce(site: Site) -> None:
        loop(site, site.size, "PERFORM mq_cancel(t, mq_id('k')); PERFORM mq_send_once(t, 'k', 'x', delay => '1 h')")

    def replace(site: Site) -> None:
        loop(site, site.size, f"DELETE FROM mq.{site.topics[0]} WHERE key = 'k'; PERFORM mq_send(t, 'x', key => 'k')")

    return compare(plan, 4000, [
        Step(new_topic), Step(debounce, "{} transactions that cancel one id and send it once again"),
        Step(replace, "{} transactions that delete one key and send it again"), Step(Site.drop_topics)])


def large_transactions(plan: Plan) -> list[Figure]:
    each = "FROM generate_series(1, %(size)s::int) n"

    def reload(site: Site) -> None:
        with site.db.transaction():
            site.run(f"DELETE FROM mq.{site.topics[0]}")
            site.count(f"SELECT count(mq_send(%(topic)s, 'x', key => n)) {each}")

    def limit(site: Site) -> None:
        site.count("SELECT count(mq_alter_topic(topic, 'max_bytes', bytes * 11 / 10)) FROM mq_topics "
                   "WHERE topic = %(topic)s", 1)

    def replace_one_key(site: Site) -> None:
        site.run(f"DO $$ BEGIN FOR n IN 1..{site.size} LOOP DELETE FROM mq.{site.topics[0]} WHERE key = 'k'; "
                 f"PERFORM mq_send('{site.topics[0]}', 'x', key => 'k'); END LOOP; END $$")

    def lease_one_id(site: Site) -> None:
        new_topic(site)
        site.count("SELECT count(mq_subscribe(%(topic)s, 'g'))", 1)
        site.run(f"INSERT INTO mq.{site.topics[0]} (id, body) SELECT mq_id('k'), 'x' "
                 f"FROM generate_series(1, {site.size})")
        site.count("SELECT count(*) FROM mq_pull(%(topic)s, 'g', %(size)s, '1 h')")

    return compare(plan, 20_000, [
        Step(new_topic),
        Step(lambda site: site.count("SELECT count(mq_subscribe(%(topic)s, 'g'))", 1)),
        Step(lambda site: site.count(f"SELECT count(mq_send(%(topic)s, 'x', key => n)) {each}")),
        Step(lambda site: site.count("SELECT count(mq_erase(%(topic)s, n) || mq_send(%(topic)s, 'x', key => n)::text) "
                                     f"{each}"), "Erasing and sending each of {} keys in one transaction"),
        Step(limit), Step(reload, "Reloading {} messages near `max_bytes` in one transaction"), Step(Site.drop_topics),
        Step(new_topic), Step(replace_one_key, "Deleting and sending one key {} times in one transaction"),
        Step(Site.drop_topics),
        Step(lease_one_id),
        Step(lambda site: site.count(f"SELECT sum(mq_ack(%(topic)s, 'g', mq_id('k'))::int) {each}"),
             "Acking {} messages that share an id in one transaction"),
        Step(Site.drop_topics)])


def many_groups(plan: Plan) -> list[Figure]:
    groups = "FROM generate_series(1, %(size)s::int) n"

    def prepare(site: Site) -> None:
        new_topic(site)
        loop(site, site.size, "PERFORM mq_subscribe(t, n::text)")

    def send(site: Site) -> None:
        site.count(f"SELECT count(mq_send(%(topic)s, 'x', key => n)) FROM generate_series(1, {ERASURES}) n", ERASURES)

    def erase(site: Site) -> None:
        site.count(f"SELECT sum(mq_erase(%(topic)s, n)) FROM generate_series(1, {ERASURES}) n", ERASURES)

    def lease_in_each(site: Site) -> None:
        site.count("SELECT count(mq_send(%(topic)s, 'x', key => 'leased'))", 1)
        loop(site, site.size, "PERFORM mq_pull(t, n::text, 1, '1 h')")
        site.count(f"SELECT sum(leased) {groups} JOIN mq_groups ON consumer_group = n::text")

    return compare(plan, 15_000, [
        Step(send), Step(erase, f"Erasing {ERASURES} messages beside {{}} idle groups", CONSTANT),
        Step(lease_in_each),
        Step(lambda site: site.count("SELECT mq_erase(%(topic)s, 'leased')", 1),
             "Erasing a message that {} groups have leased"),
        Step(lease_in_each),
        Step(lambda site: site.run(f"TRUNCATE mq.{site.topics[0]}"), "`TRUNCATE` with {} groups that hold a lease"),
    ], prepare)


def many_pending(plan: Plan) -> list[Figure]:
    some = f"FROM generate_series(1, {ERASURES}) n"

    def lease(site: Site) -> None:
        new_topic(site)
        site.count("SELECT count(mq_subscribe(%(topic)s, 'g'))", 1)
        site.count("SELECT count(mq_send(%(topic)s, 'x', key => n)) FROM generate_series(1, %(size)s::int) n")
        site.count("SELECT count(*) FROM mq_pull(%(topic)s, 'g', %(size)s, '1 ms')")

    return compare(plan, 100_000, [
        Step(lease),
        Step(lambda site: site.count("SELECT count(*) FROM mq_pull(%(topic)s, 'g', 1, '1 h')", 1),
             "A pull after {} leases have run out"),
        Step(lambda site: site.count(f"SELECT sum(mq_erase(%(topic)s, n)) {some}", ERASURES),
             f"Erasing {ERASURES} keys among {{}} pending messages, of which the first reads them all"),
        Step(lambda site: site.count(f"SELECT count(mq_send_once(%(topic)s, 'k' || n, 'x')) {some}", ERASURES),
             f"Sending {ERASURES} ids once beside {{}} pending messages", CONSTANT),
        Step(Site.drop_topics)])


def dead_in_many_groups(plan: Plan) -> list[Figure]:
    def bury(site: Site) -> None:
        new_topic(site)
        loop(site, site.size, "PERFORM mq_subscribe(t, n::text)")
        site.count(f"SELECT count(mq_send(%(topic)s, {MEGABYTE})) FROM generate_series(1, 20)", 20)
        loop(site, site.size, "PERFORM mq_nack(t, n::text, id, dead => true) FROM mq_pull(t, n::text)")
        site.count("SELECT count(mq_alter_topic(%(topic)s, 'retention', '1 ms'))", 1)

    def clean(site: Site) -> None:
        end = site.db.value("SELECT log_end FROM mq_status")
        wait_until(lambda: site.db.value("SELECT log_start FROM mq_expire(), mq_status") > end - (16 << 20), "cleaning")

    return compare(plan, 200, [Step(bury), Step(clean, "Keeping 20 MB of dead letters for each of {} groups"),
                               Step(Site.drop_topics)])


def archived_queues(plan: Plan) -> list[Figure]:
    def fill(site: Site) -> None:
        new_topic(site, site.size)
        site.count("SELECT count(mq_alter_topic(%(topic)s, 'retention', 'forever'))", 1)
        site.count(f"SELECT count(mq_send(%(topic)s, CASE n WHEN 0 THEN {MEGABYTE} ELSE 'x' END, queue => q)) "
                   "FROM generate_series(0, 100) n, generate_series(0, %(size)s::int - 1) q", 101 * site.size)
        site.cluster.configure({"mqstore.retention": "1s"})
        end = site.db.value("SELECT log_end FROM mq_status")
        # The newest file is not archived, so fill it.
        site.db.execute("SELECT mq_create_topic('padding', 1)")
        site.count(f"SELECT count(mq_send('padding', {MEGABYTE})) FROM generate_series(1, 20)", 20)
        wait_until(lambda: site.db.value("SELECT log_start FROM mq_expire(), mq_status") >= end, "the archive")

    def scan(site: Site) -> None:
        site.count(f"SELECT count(length(body)) FROM mq.{site.topics[0]}", 101 * site.size)

    return compare(plan, 200, [Step(scan, "Scanning {} archived queues, each with a message of 1 MB")], fill)


def wide_topics(plan: Plan) -> list[Figure]:
    def drop_some(site: Site) -> None:
        site.run("DO $$ BEGIN FOR n IN 1..5 LOOP PERFORM mq_drop_topic('few' || n); COMMIT; END LOOP; END $$")

    def prepare(site: Site) -> None:
        site.name_topics(site.size)
        site.create_topics(1024)

    return compare(plan, 500, [
        Step(partial(Site.run, statement="SELECT mq_create_topic('few' || n, 1024) FROM generate_series(1, 5) n")),
        Step(drop_some, "Dropping 5 topics beside {} of 1,024 queues", CONSTANT)], prepare)


PARTS = [repeated_keys, large_transactions, many_groups, many_pending, dead_in_many_groups, archived_queues,
         wide_topics]

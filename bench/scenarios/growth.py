"""Each operation at one size and at ten times that, and what another database notices meanwhile."""

from functools import partial

from harness import wait_until

from ..lineup import stores
from ..results import Figure, Result, Target
from ..rounds import Plan, progress, race
from ..server import settle
from ..workload import LARGE
from . import neighbours
from .scale import QUEUES_A_TOPIC, send_turn, spread_over_topics
from .sizes import CONSTANT, ROUNDS, Site, Step, compare

VIEW_MS = 50
PULLS = 200


def pull_as_each(site: Site, consumers: int) -> None:
    """Each consumer pulls one message, in a transaction of its own."""
    site.run(f"""DO $$ BEGIN FOR n IN 1..{consumers} LOOP
                     SET LOCAL synchronous_commit = off;
                     PERFORM mq_pull('news', 'all', 1, consumer => 'consumer ' || n * {site.size // consumers});
                     ASSERT FOUND;
                     COMMIT;
                 END LOOP; END $$""")


def broadcast_consumers(plan: Plan) -> list[Figure]:
    def prepare(site: Site) -> None:
        """Another group keeps an aged file, so that retention looks at all subscribers every second."""
        site.run("""SELECT mq_create_topic('news'), mq_create_topic('filler'), mq_subscribe('news', 'behind'),
                           mq_subscribe('news', 'all', broadcast => true, keep_unread => false)""")
        site.run("SELECT mq_send('news', 'x') FROM generate_series(1, 1000)")
        site.run("SELECT mq_send('filler', repeat('x', 1 << 20)) FROM generate_series(1, 20)")
        pull_as_each(site, site.size)
        site.cluster.configure({"mqstore.retention": "1s"})
        wait_until(lambda: site.db.value("SELECT held_bytes > 0 FROM mq_status"), "retention to be held up")

    return compare(plan, 50_000, [
        Step(lambda site: site.run("CHECKPOINT"), "`CHECKPOINT` with {} broadcast consumers"),
        Step(lambda site: site.run("SELECT * FROM mq_groups"), "`mq_groups` with {} broadcast consumers"),
        Step(partial(pull_as_each, consumers=PULLS), f"{PULLS} pulls among {{}} broadcast consumers", CONSTANT),
    ], prepare)


def used_queues(plan: Plan) -> list[Figure]:
    def create(site: Site) -> None:
        site.name_topics(10)
        site.create_topics(site.size // 10)

    return compare(plan, 10_000, [
        Step(create),
        Step(Site.send_to_every_queue, "A first send to each of {} queues"),
        Step(lambda site: site.run("CHECKPOINT"), "`CHECKPOINT` after sends to {} queues"),
        Step(lambda site: site.run("SELECT mq_rebuild()"), "`mq_rebuild()` with {} queues"),
        Step(Site.drop_topics, "Dropping 10 topics with {} used queues in all"),
    ])


def many_topics(plan: Plan) -> list[Figure]:
    def view(name: str) -> Step:
        return Step(lambda site: site.run(f"SELECT * FROM {name}"), f"`{name}` with {{}} topics of 8 queues",
                    at_most_ms=VIEW_MS)

    def subscribe(site: Site) -> None:
        site.count("SELECT count(mq_subscribe(topic, 'g')) FROM unnest(%(topics)s::text[]) topic")
        site.count("SELECT count(mq_send(topic, 'x', queue => n)) FROM unnest(%(topics)s::text[]) topic, "
                   "generate_series(1, 7) n", 7 * site.size)
        site.run("SELECT FROM mq_topics; SELECT FROM mq_groups; SELECT FROM mq_offsets")

    return compare(plan, 1000, [
        Step(lambda site: site.name_topics(site.size)),
        Step(lambda site: site.create_topics(8), "Creating {} topics in one transaction"),
        Step(Site.send_to_every_queue, "Sending to {} topics in one transaction"),
        Step(subscribe), *map(view, ["mq_topics", "mq_groups", "mq_offsets"]),
        Step(lambda site: site.cluster.execute("SELECT * FROM mq_groups"),
             "Connecting, and `mq_groups` with {} topics of 8 queues"),
        Step(Site.drop_topics, "Dropping {} topics in one transaction"),
    ])


def fill_one_queue(site: Site, ordered: bool) -> None:
    site.name_topics(1)
    site.create_topics(1)
    site.count(f"SELECT count(mq_subscribe(%(topic)s, 'g', ordered => {ordered}))", 1)
    site.count("SELECT count(mq_send(%(topic)s, 'x')) FROM generate_series(1, %(size)s::int)")


def dead_letters(plan: Plan) -> list[Figure]:
    return compare(plan, 50_000, [
        Step(partial(fill_one_queue, ordered=False)),
        Step(lambda site: site.count("SELECT count(*) FROM mq_pull(%(topic)s, 'g', %(size)s) "
                                     "WHERE mq_nack(%(topic)s, 'g', id, dead => true)")),
        Step(lambda site: site.count("SELECT sum(mq_redrive(%(topic)s, 'g', id)::int) "
                                     "FROM (SELECT id FROM mq_dead_letters(%(topic)s, 'g') ORDER BY random()) dead"),
             "Redriving {} dead letters in random order"),
        Step(Site.drop_topics),
    ])


def ordered_nacks(plan: Plan) -> list[Figure]:
    return compare(plan, 10_000, [
        Step(partial(fill_one_queue, ordered=True)),
        Step(lambda site: site.count("SELECT count(mq_nack(%(topic)s, 'g', id)) "
                                     "FROM (SELECT id FROM mq_pull(%(topic)s, 'g', %(size)s) "
                                     "ORDER BY log_offset) pulled"),
             "Nacking a pulled batch of {} in an ordered group"),
        Step(Site.drop_topics),
    ])


def active_queues(plan: Plan) -> list[Figure]:
    topics = 2 if plan.quick else 20
    many, few = f"{topics * QUEUES_A_TOPIC:,} queues", "8 queues"
    progress(f"  Sending to {many}")
    with stores(many, few) as named:
        sends = {many: spread_over_topics(named[many], topics, QUEUES_A_TOPIC),
                 few: spread_over_topics(named[few], 1, 8)}
        named[many].db.execute("SELECT count(mq_send(topic, 'x', queue => n)) FROM unnest(%s::text[]) topic, "
                               "generate_series(0, %s::int - 1) n", [named[many].topics, QUEUES_A_TOPIC])
        settle(named[many].cluster)
        rates = race({name: partial(send_turn, store, LARGE, sends[name]) for name, store in named.items()},
                     LARGE.messages, plan.rounds(ROUNDS), plan.seconds(1), same_work=True)
    return [Figure(f"Send to {many}, {LARGE}", "msg/s", rates, [Target(few, at_least=0.5)])]


PARTS = [broadcast_consumers, used_queues, many_topics, dead_letters, ordered_nacks, active_queues,
         *neighbours.PARTS]


def growth(plan: Plan) -> Result:
    """Operations on many consumers, queues, topics or pending messages, and on a tenth as many."""
    return Result([figure for part in PARTS for figure in part(plan)])

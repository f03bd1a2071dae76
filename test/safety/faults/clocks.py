"""A wall clock that is set, both ways, by seconds and by years."""

from harness.ledger import assert_same

from .catalog import fault
from .pair import Pair

YEAR_S = 365 * 86400
STAMPS = "SELECT log_offset, stored_at FROM mq_messages('ledger', since => %s::timestamptz, until => %s::timestamptz)"


def check_searches(pair: Pair) -> None:
    everything = pair.primary.rows(STAMPS, [None, None])
    for _ in range(10 if everything else 0):
        since, until = sorted(pair.random.choice(everything).stored_at for _ in "ab")
        found = pair.primary.rows(STAMPS, [since, until])
        # The first may have expired meanwhile.
        left = set(pair.primary.rows(STAMPS, [None, None]))
        assert_same(f"messages from {since} until {until}", left.intersection(found),
                    [row for row in left if since <= row.stored_at < until])


@fault(4)
def clock_steps(pair: Pair) -> str:
    """Only the ledger goes on meanwhile, since the other clients judge delays and leases by the same clock."""
    load, offsets = pair.load, [0.0]
    load.stop()
    load.may_have_expired = True
    everyone, load.steps = load.steps, [load.produce, load.produce, load.consume]
    with load:
        for _ in range(pair.random.randint(1, 12)):
            offsets.append(-pair.random.uniform(0, pair.random.choice([2, 60, 3 * YEAR_S, 50 * YEAR_S])))
            pair.clock.step(seconds=offsets[-1] - offsets[-2])
            load.wait_for_progress(3)
            if pair.random.random() < 0.15:
                pair.primary.restart("kill")
        pair.clock.correct()
        load.wait_for_progress(3)
    check_searches(pair)
    load.steps = everyone
    load.start()
    return f"{len(offsets)} steps"

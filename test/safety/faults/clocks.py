"""A wall clock that is set, both ways, by seconds and by years."""

from harness import wait_until
from harness.ledger import assert_same
from mixed_load import FAR_OFF_S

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


def excuse_fired_jobs(pair: Pair) -> None:
    """A clock that was ahead has rightly fired them, and they would now seem early."""
    pair.primary.execute("SELECT mq_flush()")
    early = pair.primary.rows("""UPDATE jobs_sent s SET due_at = NULL FROM mq.jobs m, jobs_sent old
                                 WHERE s.id = m.id AND old.id = m.id AND s.due_at > now()
                                 RETURNING m.stored_at < old.due_at AS early""")
    assert not any(job.early for job in early), "a job fired before the clock had reached its time"
    pair.load.confirmed_jobs.add(pair.primary.value("SELECT jobs_send(%s)", [FAR_OFF_S]))


def stamps_are_true(pair: Pair) -> bool:
    """After a small step back they stand still for a moment."""
    sent = pair.primary.value("SELECT mq_send('filler', 'now')")
    return pair.primary.value("SELECT bool_and(stored_at <= now()) FROM mq.filler WHERE id = %s", [sent])


@fault(4)
def clock_steps(pair: Pair) -> str:
    """Only the ledger goes on meanwhile, since the other clients judge delays and leases by the same clock."""
    load, offsets = pair.load, [0.0]
    load.stop()
    load.may_have_expired = True
    pair.primary.execute("SELECT mq_alter_topic(name, 'retention', '100 years') "
                         "FROM unnest('{events, state}'::text[]) name")
    everyone, load.steps = load.steps, [load.produce, load.produce, load.consume]
    with load:
        for _ in range(pair.random.randint(1, 12)):
            reach = pair.random.choice([2, 60, 3 * YEAR_S, 50 * YEAR_S])
            offsets.append(pair.random.uniform(-reach, reach))
            pair.clock.step(seconds=offsets[-1] - offsets[-2])
            load.wait_for_progress(3)
            if pair.random.random() < 0.15:
                pair.primary.restart("kill")
        pair.clock.correct()
        load.wait_for_progress(3)
    # The postmaster of 15 can sleep through a request for a WAL receiver. The standby asks again after 10 s by the
    # clock, which has just gone back. A connection wakes the postmaster.
    pair.standby.connect().close()
    wait_until(lambda: stamps_are_true(pair), "the stamps to follow the clock", 10)
    excuse_fired_jobs(pair)
    check_searches(pair)
    load.steps = everyone
    load.start()
    return f"{len(offsets)} steps, from {min(offsets):.0f} to {max(offsets):+.0f} s"

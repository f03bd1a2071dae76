"""How long to measure, and taking turns."""

import math
import sys
import time
from dataclasses import dataclass
from typing import Callable, Mapping, Optional, TypeVar

from .results import Samples

T = TypeVar("T")

MIN_ROUNDS = 5
QUICK_ROUNDS = 2
QUICK_TIME_SHARE = 0.2
QUICK_SIZE_DIVISOR = 100

started = time.monotonic()


def progress(text: str) -> None:
    minutes, seconds = divmod(int(time.monotonic() - started), 60)
    print(f"[{minutes:2}:{seconds:02}] {text}", file=sys.stderr, flush=True)


@dataclass(frozen=True)
class Plan:
    """The command line's changes to each scenario's own rounds, seconds, sizes and rivals."""

    quick: bool = False
    given_rounds: Optional[int] = None
    given_seconds: Optional[float] = None
    given_rivals: Optional[list[str]] = None

    def rounds(self, usual: int = MIN_ROUNDS) -> int:
        return self.given_rounds or (QUICK_ROUNDS if self.quick else usual)

    def seconds(self, usual: float) -> float:
        return self.given_seconds or (usual * QUICK_TIME_SHARE if self.quick else usual)

    def size(self, usual: int) -> int:
        return usual // QUICK_SIZE_DIVISOR if self.quick else usual

    def rivals(self, *usual: str) -> list[str]:
        return [name for name in usual if self.given_rivals is None or name.lower() in self.given_rivals]


def interleave(turns: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """Each takes a turn in every round. Odd rounds run backwards, so that nobody always follows the same one."""
    samples: dict[str, list[T]] = {name: [] for name in turns}
    for number in range(rounds):
        for name in reversed(list(turns)) if number % 2 else turns:
            samples[name].append(turns[name]())
        report_round(samples, number + 1, rounds)
    return samples


def report_round(samples: Mapping[str, list], number: int, rounds: int) -> None:
    latest = [f"{name} {values[-1]:,.{0 if values[-1] >= 100 else 2}f}"
              for name, values in samples.items() if isinstance(values[-1], float)]
    progress(f"  round {number}/{rounds}  {'  '.join(latest)}")


def calibrate(run: Callable[[int], float], seconds: float) -> int:
    """The number of transactions that take about that long.

    It takes two long turns in a row, since one may be a stall. They also warm the caches and leave enough
    WAL segments to recycle.
    """
    transactions, long_turns = 16, 0
    while long_turns < 2:
        elapsed = run(transactions)
        if elapsed >= 0.6 * seconds:
            long_turns += 1
        else:
            transactions, long_turns = math.ceil(transactions * min(seconds / elapsed, 25)), 0
    return transactions


def race(runs: Mapping[str, Callable[[int], float]], messages_each: int, rounds: int, seconds: float,
         same_work: bool = False) -> Samples:
    """Messages a second. A run makes that many transactions a client, and returns the seconds they took.

    With same_work, everybody makes as many as the first.
    """
    def turn(run: Callable[[int], float], transactions: int) -> Callable[[], float]:
        return lambda: transactions * messages_each / run(transactions)

    turns = {}
    firsts = 0
    for name, run in runs.items():
        if firsts and same_work:
            transactions = firsts
            run(transactions)
        else:
            transactions = calibrate(run, seconds)
        firsts = firsts or transactions
        progress(f"  warmed up: {name}, {transactions:,} transactions a turn")
        turns[name] = turn(run, transactions)
    return interleave(turns, rounds)


def timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def percentile(values: list[float], percent: float) -> float:
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


def expect(what: str, found: int, wanted: int) -> None:
    """A rate means nothing unless the work was done."""
    if found != wanted:
        raise RuntimeError(f"{what}: {found:,}, expected {wanted:,}")

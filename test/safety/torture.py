"""Random faults against pairs of a primary and its standby under load, with a full check after each.

The seed and the number of jobs fix the order of the faults and each client's choices, but not their timing.
"""

import argparse
import collections
import contextlib
import dataclasses
import logging
import multiprocessing
import os
import random
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Optional

from faults import FAULTS, Pair
from faults.deadline import deadline
from faults.pair import FAULTS_PER_LOAD
from harness import stage
from mounted_disk import CannotMount, LoopDisk, own_dev_shm

DEV_SHM_MB = 64

# The jobs are forked, and so share this.
processes = multiprocessing.get_context("fork")
stopping = processes.Event()


@dataclasses.dataclass
class Outcome:
    faults: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    seconds: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    work: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    failure: Optional[str] = None


def why_no_mounts() -> Optional[str]:
    """Leaves its process in a namespace of its own."""
    try:
        own_dev_shm(1)
        LoopDisk(64).remove()
    except CannotMount as reason:
        return str(reason)
    return None


def plan(seed: int, count: int, names: list[str]) -> list[str]:
    """One of each, and then by their weights."""
    rng = random.Random(seed)
    chosen = rng.sample(names, len(names)) + rng.choices(names, [FAULTS[name].weight for name in names], k=count)
    return chosen[:count]


def run_job(job: int, names: list[str], mounts: bool, options: argparse.Namespace) -> Outcome:
    outcome, step, pair = Outcome(), f"job {job}, start", None
    with contextlib.ExitStack() as cleanup:
        try:
            pair = Pair(f"{options.seed}/{job}", cleanup, own_dev_shm(DEV_SHM_MB) if mounts else None)
            outcome.work = pair.counts
            for number, name in enumerate(names, 1):
                if stopping.is_set():
                    break
                step, started = f"job {job}, {number}/{len(names)} {name.replace('_', ' ')}", time.monotonic()
                with deadline(pair, options.patience):
                    if detail := pair.inflict(FAULTS[name].inflict):
                        step += f" ({detail})"
                    entries = pair.check(last_of_load=number % FAULTS_PER_LOAD == 0 or number == len(names))
                print(f"{step}: {entries} entries check out\n", end="", flush=True)
                outcome.faults[name] += 1
                outcome.seconds[name] += time.monotonic() - started
        except Exception:
            stopping.set()
            outcome.failure = f"{step} failed:\n{traceback.format_exc()}"
            if pair:
                folder = options.evidence / f"torture-{options.seed}-{job}-{os.getpid()}"
                pair.save_evidence(folder)
                (folder / "failure.txt").write_text(outcome.failure)
                outcome.failure += f"The clusters and their logs are in {folder}"
    return outcome


def summarize(outcomes: list[Outcome], title: str, elapsed: float) -> bool:
    """Returns whether all went well."""
    faults, seconds, work = (sum((getattr(outcome, field) for outcome in outcomes), collections.Counter())
                             for field in ("faults", "seconds", "work"))
    print(f"\n{'fault':24}{'times':>6}{'s each':>8}")
    for name, count in sorted(faults.items()):
        print(f"{name:24}{count:6}{seconds[name] / count:8.2f}")
    print("\n" + ", ".join(f"{name} {count}" for name, count in sorted(work.items())), end="\n\n")
    failures = [outcome.failure for outcome in outcomes if outcome.failure]
    for failure in failures:
        print(failure, end="\n\n")
    verdict = "FAILED after" if failures else "nothing lost, duplicated or reordered in"
    print(f"{title}: {verdict} {faults.total()} faults and {elapsed:.0f} s")
    return not failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100, help="of all jobs together")
    parser.add_argument("--seed", type=int, default=random.randrange(1_000_000))
    parser.add_argument("--jobs", type=int, default=1, help="pairs of clusters that run at once")
    parser.add_argument("--only", nargs="+", choices=sorted(FAULTS), default=sorted(FAULTS), metavar="FAULT")
    parser.add_argument("--patience", type=float, default=55, help="seconds for one fault and its check")
    parser.add_argument("--evidence", type=Path, default=Path("build"), help="where a failed run leaves its clusters")
    options = parser.parse_args()
    jobs = max(1, min(options.jobs, options.faults))
    # psycopg warns of each rollback that a crash interrupts.
    logging.getLogger("psycopg").setLevel(logging.ERROR)
    title = f"seed {options.seed}, {jobs} jobs"
    print(title, flush=True)
    stage(True)

    with ProcessPoolExecutor(1, processes) as pool:
        reason = pool.submit(why_no_mounts).result()
    names = [name for name in options.only if not (reason and FAULTS[name].mounts)]
    if reason:
        print(f"leaving out {', '.join(name for name in FAULTS if FAULTS[name].mounts)}: {reason}", flush=True)
    if not names:
        sys.exit("no fault is left")
    chosen = plan(options.seed, options.faults, names)

    started = time.monotonic()
    with ProcessPoolExecutor(jobs, processes) as pool:
        running = [pool.submit(run_job, job + 1, chosen[job::jobs], not reason, options) for job in range(jobs)]
        outcomes = [job.result() for job in running]
    sys.exit(0 if summarize(outcomes, title, time.monotonic() - started) else 1)


if __name__ == "__main__":
    main()

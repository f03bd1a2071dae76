"""Runs scenarios, saves each one's result, and writes the report from all that are saved."""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

from harness import CHECKOUT

from .digest import write_digest
from .lineup import RIVALS
from .machine import GB, describe_machine
from .report import tables, write_report
from .results import Result
from .rounds import MIN_ROUNDS, Plan, progress
from .scenarios import SCENARIOS
from .server import production_build

PUBLISHED = CHECKOUT / "bench/results"
PAGE = CHECKOUT / "bench/benchmark.md"
MANUAL_PAGE = CHECKOUT / "docs/benchmark.md"
TRIALS = CHECKOUT / "build/bench"
DISK_NEEDED = 25 * GB


def parse_arguments() -> argparse.Namespace:
    listing = "\n".join(f"  {name:18}{(run.__doc__ or '').splitlines()[0]}" for name, run in SCENARIOS.items())
    parser = argparse.ArgumentParser(prog="bench", description=__doc__, epilog=f"scenarios:\n{listing}",
                                     formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help="default: all")
    parser.add_argument("--quick", action="store_true", help="few short rounds on little data, to try it out")
    parser.add_argument("--rounds", type=int, help="in place of each scenario's own number")
    parser.add_argument("--seconds", type=float, help="the length of one contestant's turn")
    parser.add_argument("--rivals", type=lambda names: names.lower().split(","), metavar="A,B",
                        help=f"only these of {', '.join(RIVALS)}; or none")
    parser.add_argument("--output", type=Path, metavar="DIR",
                        help="keep results and report there, and leave the published ones alone; build/bench is "
                             f"implied by --quick, --rivals, --seconds and fewer than {MIN_ROUNDS} rounds")
    parser.add_argument("--report", action="store_true", help="run nothing; write the report from saved results")
    arguments = parser.parse_args()
    if unknown := set(arguments.scenarios) - set(SCENARIOS):
        parser.error(f"no scenario {', '.join(sorted(unknown))}; there are {', '.join(SCENARIOS)}")
    if unknown := set(arguments.rivals or []) - {"none", *(name.lower() for name in RIVALS)}:
        parser.error(f"no rival {', '.join(sorted(unknown))}; there are {', '.join(RIVALS)}")
    if any(value is not None and value <= 0 for value in (arguments.rounds, arguments.seconds)):
        parser.error("--rounds and --seconds must be positive")
    if arguments.quick or arguments.rivals or arguments.seconds or (arguments.rounds or MIN_ROUNDS) < MIN_ROUNDS:
        arguments.output = arguments.output or TRIALS
    return arguments


def current_commit() -> str:
    if not (CHECKOUT / ".git").exists() or not shutil.which("git"):
        return ""
    return subprocess.run(["git", "describe", "--always"], cwd=CHECKOUT, capture_output=True, text=True).stdout.strip()


def current_version() -> str:
    return re.findall(r"default_version *= *'(.*)'", (CHECKOUT / "mqstore.control").read_text())[0]


def run_scenario(name: str, plan: Plan) -> Result:
    # The last scenario's files are gone, but the disk may still be busy freeing them.
    os.sync()
    start = time.monotonic()
    result = SCENARIOS[name](plan)
    result.duration_s = time.monotonic() - start
    server = production_build().config("--version").split(" (")[0]
    result.machine = f"{describe_machine()}, {server}, mqstore {current_version()}"
    result.commit = current_commit()
    return result


def run_scenarios(names: list[str], plan: Plan, directory: Path) -> list[str]:
    """Returns those that failed. The others still run, and a failed one keeps no older result."""
    if not plan.quick and shutil.disk_usage(tempfile.gettempdir()).free < DISK_NEEDED:
        sys.exit(f"{tempfile.gettempdir()} has less than {DISK_NEEDED // GB} GB free: set TMPDIR, or use --quick")
    production_build()
    failed = []
    for place, name in enumerate(names, 1):
        progress(f"{name} ({place} of {len(names)})")
        path = directory / f"{name}.json"
        try:
            result = run_scenario(name, plan)
        except Exception:
            traceback.print_exc()
            path.unlink(missing_ok=True)
            failed.append(name)
        else:
            result.save(path)
            print("\n".join(filter(None, tables([result]))), flush=True)
    return failed


def main() -> None:
    arguments = parse_arguments()
    # Unwinding is what stops the servers and removes their files.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    directory = arguments.output or PUBLISHED
    page = directory / PAGE.name if arguments.output else PAGE
    plan = Plan(arguments.quick, arguments.rounds, arguments.seconds, arguments.rivals)
    failed = [] if arguments.report else run_scenarios(arguments.scenarios or list(SCENARIOS), plan, directory)
    results = {name: Result.load(path) for name in SCENARIOS if (path := directory / f"{name}.json").exists()}
    if results:
        write_report(results, page)
        write_digest(results, directory / "digest.md" if arguments.output else MANUAL_PAGE)
        progress(f"wrote {page}, its chart and its digest")
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")
    if not results:
        sys.exit(f"there are no results in {directory}")


if __name__ == "__main__":
    main()

"""Released versions of mqstore, built from the repository's history."""

import fcntl
import functools
import shutil
import subprocess
from pathlib import Path

from .installation import CHECKOUT, Installation, stage

RELEASES = {
    "1.0": "733c354ca22d26c03f7e0715ddc52437ac112add",
    "1.1": "28ac7acfd02a7a44dde8d0090a693f031280ff42",
    "2.0": "15b466207a06809100a1697332556b94dea769ef",
}


class NoHistory(Exception):
    """This copy of the source is an archive, or a shallow clone; or the release does not build for this server."""


def unpack(version: str, target: Path) -> None:
    commit = RELEASES[version]
    if not shutil.which("git"):
        raise NoHistory(f"mqstore {version} is built from the repository's history, which takes git")
    archive = subprocess.run(["git", "-C", CHECKOUT, "archive", commit], capture_output=True)
    if archive.returncode != 0:
        raise NoHistory(f"mqstore {version} is built from commit {commit[:7]}, which this copy of the source lacks")
    unfinished = target.with_name(f"{target.name}.new")
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.mkdir()
    subprocess.run(["tar", "-x", "-C", unfinished], input=archive.stdout, check=True)
    unfinished.rename(target)


def released_source(version: str) -> Path:
    """That release's source tree, not to be changed. Raises NoHistory."""
    home = Path(subprocess.check_output([CHECKOUT / "tools/stage.sh", "--home"], text=True).strip())
    source = home / f"release-{RELEASES[version]}"
    with open(home / "release.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not source.exists():
            unpack(version, source)
    return source


@functools.cache
def released(version: str = "1.0") -> Installation:
    """An installation with the production build of that release, for $PG_CONFIG. Raises NoHistory.

    To upgrade a stopped cluster, set its `installation` to stage().
    """
    if stage().major > 18:
        raise NoHistory(f"mqstore {version} does not build for PostgreSQL 19 or later")
    command = [released_source(version) / "tools/stage.sh", "--cflags", ""]
    return Installation(Path(subprocess.check_output(command, text=True).strip()))

"""Staged PostgreSQL installations, and the user that their servers run as."""

import fcntl
import functools
import os
import pwd
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any, Optional, Sequence

CHECKOUT = Path(__file__).resolve().parents[2]

# PostgreSQL refuses to run as root. Not "postgres", who could reach real clusters.
SERVER_USER = pwd.getpwnam("nobody") if os.geteuid() == 0 else None


def server_process_options(env: Optional[dict[str, str]] = None) -> dict[str, Any]:
    """Popen's arguments for the server's user, without the PG* variables that could name a real cluster."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PG", "LC_", "LANG"))}
    options: dict[str, Any] = {"cwd": "/", "env": {**inherited, "LC_ALL": "C.UTF-8", **(env or {})}}
    if SERVER_USER:
        options.update(user=SERVER_USER.pw_uid, group=SERVER_USER.pw_gid, extra_groups=[])
        options["env"]["HOME"] = SERVER_USER.pw_dir
    return options


def run_as_server(command: Sequence[Any], check: bool = True, env: Optional[dict[str, str]] = None,
                  **options: Any) -> subprocess.CompletedProcess:
    """Runs a command as the server's user and captures its output, as text unless told otherwise."""
    options = {**server_process_options(env), "capture_output": True, "text": True, "timeout": 600, **options}
    result = subprocess.run([str(word) for word in command], **options)
    if check and result.returncode != 0:
        raise RuntimeError(f"{result.args} exited with {result.returncode}:\n{result.stdout}{result.stderr}")
    return result


def give_to_server(path: Path) -> Path:
    """Makes the server's user the owner of a file or tree."""
    if SERVER_USER:
        for entry in [path, *(path.rglob("*") if path.is_dir() else [])]:
            os.chown(entry, SERVER_USER.pw_uid, SERVER_USER.pw_gid, follow_symlinks=False)
    return path


def scratch_dir() -> Path:
    """A new private directory that the server can use. The caller removes it."""
    return give_to_server(Path(tempfile.mkdtemp(prefix="mqstore-run-")))


def server_config(option: str) -> str:
    """What $PG_CONFIG says. A staged installation lacks the headers."""
    return subprocess.check_output([os.environ.get("PG_CONFIG", "pg_config"), option], text=True).strip()


class Installation:
    """A private copy of PostgreSQL, given by its bin directory."""

    def __init__(self, bindir: Path):
        self.bindir = Path(bindir)
        self.major = int(re.findall(r"\d+", self.config("--version"))[0])

    def config(self, option: str) -> str:
        return subprocess.check_output([self.bindir / "pg_config", option], text=True).strip()

    def initdb(self, data: Path, *options: str) -> None:
        run_as_server([self.bindir / "initdb", "-D", data, "-U", "postgres", "-A", "trust", "--no-sync",
                       "--encoding=UTF8", "--locale=C", *options])

    def template(self) -> Path:
        """A data directory to copy, which is ten times quicker than initdb."""
        home = self.bindir.parent / "template"
        with open(self.bindir.parent / "template.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (home / "data").exists():
                shutil.rmtree(home, ignore_errors=True)
                home.mkdir()
                self.initdb(give_to_server(home) / "new")
                (home / "new").rename(home / "data")
        return home / "data"


@functools.cache
def stage(faults: bool = False, cflags: Optional[str] = None, pg_config: Optional[str] = None,
          asserts: bool = True) -> Installation:
    """Builds the checkout for `pg_config` (default: $PG_CONFIG) and returns an installation that has it."""
    command = [str(CHECKOUT / "tools/stage.sh")]
    command += ["--asserts"] if asserts else []
    command += ["--faults"] if faults else []
    command += ["--cflags", cflags] if cflags is not None else []
    env = {**os.environ, "PG_CONFIG": str(pg_config)} if pg_config else None
    return Installation(Path(subprocess.check_output(command, text=True, env=env).strip()))

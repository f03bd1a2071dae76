"""A throwaway PostgreSQL cluster with the extension preloaded."""

import atexit
import contextlib
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import weakref
from pathlib import Path
from typing import Any, Iterator, Optional, Sequence

import psycopg

from .checks import wait_until
from .connection import Connection
from .installation import Installation, give_to_server, run_as_server, scratch_dir, stage
from .postmaster import Postmaster, process_status

Settings = dict[str, Any]

# The smallest files the store allows, so that a few hundred messages roll each kind.
TINY: Settings = {
    "mqstore.commitlog_file_size": "1MB",
    "mqstore.consumequeue_file_entries": 100,
    "mqstore.index_slots": 16,
    "mqstore.index_entries": 100,
}

# What the test fixtures add. kill -9 keeps the page cache, so only a power-loss test needs fsync back.
QUICK: Settings = {
    "fsync": "off",
    "shared_buffers": "32MB",
    "jit": "off",
    "max_prepared_transactions": 10,
    "wal_keep_size": "512MB",
    "wal_retrieve_retry_interval": "100ms",
}

BASE: Settings = {
    "shared_preload_libraries": "mqstore",
    "mqstore.min_free_disk": 0,
    "timezone": "UTC",
    "log_timezone": "UTC",
    "log_line_prefix": "%m [%p] %b: ",
}

CRASH = re.compile(r"was terminated by signal|PANIC:|TRAP:|terminating any other active server processes"
                   r"|ERROR: \w+Sanitizer|runtime error:")
SELF_KILL = r"was terminated by signal 9|terminating any other active server processes"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Cluster:
    """Made stopped; `with Cluster() as cluster: cluster.start()` removes it afterwards.

    settings       for postgresql.conf; None removes one
    faults         use the build with fault points
    installation   use this one instead
    data           where the data directory goes; one that already holds a cluster is adopted
    init           False leaves it to the caller to fill `data`, then call configure()
    initdb         options for a real initdb, in place of the cached template
    next_xid       begin near this transaction id
    tcp            listen on 127.0.0.1 as well as on the Unix socket
    env, wrapper   the server's environment, and a command to run it under (default: $MQSTORE_SERVER_WRAPPER)
    """

    def __init__(self, settings: Optional[Settings] = None, *, faults: bool = False,
                 installation: Optional[Installation] = None, data: Optional[Path] = None, init: bool = True,
                 initdb: Sequence[str] = (), next_xid: Optional[int] = None, tcp: bool = False,
                 env: Optional[dict[str, str]] = None, wrapper: Optional[Sequence[str]] = None):
        self.installation = installation or stage(faults)
        self.dir = scratch_dir()
        self.data = Path(data) if data else self.dir / "data"
        self.store = self.data / "mqstore"
        self.log_path = self.dir / "server.log"
        self.host = str(self.dir)
        self.port = free_port() if tcp else 5432
        self.settings = {**BASE, **(settings or {})}
        self.env = env or {}
        if "MQSTORE_CLOCK" in self.env:
            # A WAL sender sleeps by the wall clock, and after a step back of weeks fails an assertion of the server's.
            self.settings["wal_sender_timeout"] = 0
        self.wrapper = shlex.split(os.environ.get("MQSTORE_SERVER_WRAPPER", "")) if wrapper is None else wrapper
        self.copies: list[Cluster] = []
        self._tcp = tcp
        self._postmaster: Optional[Postmaster] = None
        self._connections: weakref.WeakSet[Connection] = weakref.WeakSet()
        self._expected_crashes: list[str] = []
        atexit.register(self.destroy)
        self.log_path.touch()
        if init:
            if not (self.data / "PG_VERSION").exists():
                self._create_data(initdb, next_xid)
            self.configure()

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: Any) -> None:
        self.destroy()

    def _create_data(self, initdb: Sequence[str], next_xid: Optional[int]) -> None:
        self.data.mkdir(parents=True, exist_ok=True)
        give_to_server(self.data).chmod(0o700)
        if initdb:
            self.installation.initdb(self.data, *initdb)
        else:
            run_as_server(["cp", "-a", f"{self.installation.template()}/.", self.data])
        if next_xid:
            self._jump_to_xid(next_xid)

    def _jump_to_xid(self, xid: int) -> None:
        """Moves on in steps under 2^31, freezing before each so that no row falls into the future."""
        xids_per_segment = 1 << 20
        for target in [*range(1_500_000_000, xid, 1_500_000_000), xid]:
            self._freeze()
            epoch, low = divmod(target, 1 << 32)
            segment = self.data / "pg_xact" / f"{low // xids_per_segment:04X}"
            segment.write_bytes(bytes(xids_per_segment // 4))
            give_to_server(segment)
            self.run("pg_resetwal", "-e", epoch, "-x", low, "-D", self.data)
        self._freeze()

    def _freeze(self) -> None:
        for database in ("template0", "template1", "postgres"):
            self.run("postgres", "--single", "-F", "-D", self.data, "-c", "exit_on_error=on", database,
                     input="VACUUM FREEZE\n")

    def configure(self, settings: Optional[Settings] = None) -> None:
        """Changes settings. A running server reloads them; some need restart()."""
        self.settings.update(settings or {})
        address = {"listen_addresses": "127.0.0.1" if self._tcp else "", "port": self.port,
                   "unix_socket_directories": self.host}
        quoted = {name: str(value).replace("'", "''")
                  for name, value in {**self.settings, **address}.items() if value is not None}
        self.write_file("postgresql.conf", "".join(f"{name} = '{value}'\n" for name, value in quoted.items()))
        if self.running:
            loaded = self.value("SELECT pg_conf_load_time()")
            self.execute("SELECT pg_reload_conf()")
            wait_until(lambda: self.value("SELECT pg_conf_load_time()") != loaded, "the reload")

    def write_file(self, name: str, text: str = "") -> None:
        """Atomically writes a file in the data directory."""
        temporary = self.data / f"{name}.new"
        temporary.write_text(text)
        give_to_server(temporary).rename(self.data / name)

    # Starting and stopping

    @property
    def running(self) -> bool:
        return self._postmaster is not None and self._postmaster.exit_code() is None

    @property
    def pid(self) -> int:
        return self._postmaster.pid

    def start(self, wait: bool = True, timeout: float = 120) -> "Cluster":
        assert not self.running, "the server is already running"
        if not self._postmaster:
            # An adopted copy may carry the lock file of the server it was taken from.
            (self.data / "postmaster.pid").unlink(missing_ok=True)
        command = [*self.wrapper, str(self.installation.bindir / "postgres"), "-D", str(self.data)]
        self._postmaster = Postmaster(command, self.log_path, self.env)
        if wait:
            self.wait_ready(timeout)
        return self

    def wait_ready(self, timeout: float = 120) -> None:
        """Waits until the server accepts connections."""
        def ready() -> bool:
            if not self.running:
                raise RuntimeError(f"the server exited:\n{self.log()[-4000:]}")
            try:
                return self.value("SELECT true")
            except psycopg.OperationalError:
                return False
        wait_until(ready, "the server to accept connections", timeout)

    def stop(self, mode: str = "fast", timeout: float = 60) -> None:
        """Shuts down in smart, fast or immediate mode."""
        if self.running:
            self._postmaster.stop(mode, timeout)

    def kill(self) -> None:
        """kill -9 of every process of the cluster."""
        if self.running:
            self._postmaster.kill()

    def restart(self, mode: str = "fast") -> None:
        """Stops in that mode, or with "kill", and starts again."""
        if mode == "kill":
            self.kill()
        else:
            self.stop(mode)
        self.start()

    def destroy(self) -> None:
        """Stops and removes this cluster and its copies. A `data` given from outside stays."""
        atexit.unregister(self.destroy)
        for copy in self.copies:
            copy.destroy()
        try:
            self.stop("immediate", timeout=15)
        except TimeoutError:
            self.kill()
        for connection in list(self._connections):
            connection.close()
        shutil.rmtree(self.dir, ignore_errors=True)

    # Talking to it

    def conninfo(self, dbname: str = "postgres", user: str = "postgres") -> str:
        return psycopg.conninfo.make_conninfo(host=self.host, port=self.port, dbname=dbname, user=user)

    def client_env(self, dbname: str = "postgres") -> dict[str, str]:
        """The variables that point a libpq program at this cluster."""
        return {"PGHOST": self.host, "PGPORT": str(self.port), "PGUSER": "postgres", "PGDATABASE": dbname}

    def connect(self, dbname: str = "postgres", user: str = "postgres", **options: Any) -> Connection:
        options = {"autocommit": True, "client_encoding": "UTF8", **options}
        connection = Connection.connect(self.conninfo(dbname, user), **options)
        notices = connection.notices = []
        connection.add_notice_handler(lambda notice: notices.append(f"{notice.severity}: {notice.message_primary}"))
        self._connections.add(connection)
        return connection

    def execute(self, query: Any, params: Any = None, dbname: str = "postgres") -> None:
        """Like rows(), column() and value(), runs on a connection of its own, so it works across restarts."""
        with self.connect(dbname) as connection:
            connection.execute(query, params)

    def rows(self, query: Any, params: Any = None, dbname: str = "postgres") -> list[Any]:
        with self.connect(dbname) as connection:
            return connection.rows(query, params)

    def column(self, query: Any, params: Any = None, dbname: str = "postgres") -> list[Any]:
        with self.connect(dbname) as connection:
            return connection.column(query, params)

    def value(self, query: Any, params: Any = None, dbname: str = "postgres") -> Any:
        with self.connect(dbname) as connection:
            return connection.value(query, params)

    def run(self, program: str, *arguments: Any, dbname: str = "postgres",
            **options: Any) -> subprocess.CompletedProcess:
        """Runs one of PostgreSQL's programs against this cluster; see run_as_server()."""
        env = {**self.client_env(dbname), **options.pop("env", {})}
        return run_as_server([self.installation.bindir / program, *arguments], env=env, **options)

    def psql(self, script: str, *arguments: str, dbname: str = "postgres") -> str:
        """Runs a script that must not fail, and returns what it printed."""
        return self.run("psql", "-X", "-v", "ON_ERROR_STOP=1", *arguments, dbname=dbname, input=script).stdout

    def compression_libraries(self) -> set[str]:
        return {"lz4", "zstd"} & set(self.value("SELECT enumvals FROM pg_settings WHERE name = 'wal_compression'"))

    def worker_pid(self) -> int:
        """The worker's process id, once there is one."""
        query = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'mqstore worker'"
        return wait_until(lambda: self.column(query), "the worker")[0]

    # The server's log

    def log(self, since: int = 0) -> str:
        """The log from a position that log_position() gave."""
        with open(self.log_path, "rb") as log:
            log.seek(since)
            return log.read().decode(errors="replace")

    def log_position(self) -> int:
        return self.log_path.stat().st_size

    def wait_for_log(self, pattern: str, since: int = 0, timeout: float = 60) -> re.Match:
        return wait_until(lambda: re.search(pattern, self.log(since)), f"{pattern!r} in the log", timeout)

    def expect_crash(self, pattern: str = SELF_KILL) -> None:
        """Lets such lines pass unexpected_crashes(). By default, those that a SIGKILL causes."""
        self._expected_crashes += [pattern, "terminating any other active server processes"]

    def unexpected_crashes(self, since: int = 0) -> list[str]:
        """Lines of this cluster's log, and its copies', that tell of a process dying."""
        lines = [line for line in self.log(since).splitlines()
                 if CRASH.search(line) and not any(re.search(known, line) for known in self._expected_crashes)]
        return lines + [line for copy in self.copies for line in copy.unexpected_crashes()]

    # Fault points

    def arm(self, point: str, action: str) -> None:
        """Arms a fault point with crash, error, pause, hold (pause only sessions) or skip. Needs faults=True."""
        faults = self.data / "mq_faults"
        faults.mkdir(exist_ok=True)
        give_to_server(faults)
        (faults / f"{point}.reached").unlink(missing_ok=True)
        if action == "crash":
            self.expect_crash()
        self.write_file(f"mq_faults/{point}", action)

    def disarm(self, point: str) -> None:
        (self.data / "mq_faults" / point).unlink(missing_ok=True)

    def is_armed(self, point: str) -> bool:
        """False once a crash or an error has fired."""
        return (self.data / "mq_faults" / point).exists()

    def wait_reached(self, point: str, timeout: float = 60) -> None:
        """Waits until a process has paused there."""
        wait_until((self.data / "mq_faults" / f"{point}.reached").exists, f"a process to reach {point}", timeout)

    @contextlib.contextmanager
    def paused(self, point: str, only_sessions: bool = False) -> Iterator[None]:
        """Inside the block, every process that comes to the point waits there."""
        self.arm(point, "hold" if only_sessions else "pause")
        try:
            yield
        finally:
            self.disarm(point)

    @contextlib.contextmanager
    def frozen(self, pid: int) -> Iterator[None]:
        """Keeps one process stopped. With a paused one, the point can be disarmed to let the others through."""
        assert pid in self._postmaster.children()
        os.kill(pid, signal.SIGSTOP)
        try:
            wait_until(lambda: process_status(pid)[0] == "T", f"process {pid} to stop")
            yield
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)

    def wait_recovered(self, since: int) -> None:
        """Waits until the postmaster has restarted everything after a crash later than that log position."""
        self.wait_for_log(r"(?s)reinitializing.*ready to accept", since)
        self.wait_ready()

    # Backups and standbys

    def base_backup(self, target: Path, *options: str) -> Path:
        self.run("pg_basebackup", "-D", target, "--checkpoint=fast", "--no-sync", *options)
        shutil.rmtree(target / "mq_faults", ignore_errors=True)
        return target

    def copy(self, settings: Optional[Settings] = None, *backup_options: str, data: Optional[Path] = None) -> "Cluster":
        """A stopped cluster made from a base backup, to be destroyed with this one."""
        inherited = {**self.settings, "primary_conninfo": None, "synchronous_standby_names": None}
        copy = Cluster({**inherited, **(settings or {})}, installation=self.installation, data=data, init=False,
                       env=self.env, wrapper=self.wrapper)
        self.copies.append(copy)
        self.base_backup(copy.data, *backup_options)
        (copy.data / "standby.signal").unlink(missing_ok=True)
        copy.configure()
        return copy

    def standby(self, settings: Optional[Settings] = None, name: str = "standby",
                data: Optional[Path] = None) -> "Cluster":
        """A running hot standby; `name` is for synchronous_standby_names."""
        standby = self.copy(settings, data=data)
        standby.follow(self, name)
        return standby.start()

    def follow(self, primary: "Cluster", name: str = "standby") -> None:
        """Makes this cluster stream from that one: at once if it is a running standby, else from its next start."""
        self.write_file("standby.signal")
        self.configure({"primary_conninfo": f"host={primary.host} port={primary.port} user=postgres "
                                            f"application_name={name}"})

    def wait_for_replay(self, primary: "Cluster", timeout: float = 60) -> None:
        """Waits until this standby has replayed all that the primary has logged so far."""
        with primary.connect() as connection:
            # A commit flushes what precedes it, so the position is sure to be streamed.
            connection.execute("SET synchronous_commit = local")
            lsn = connection.value("SELECT pg_logical_emit_message(true, 'replay', '')::text")
        with self.connect() as connection:
            wait_until(lambda: connection.value("SELECT pg_last_wal_replay_lsn() > %s::pg_lsn", [lsn]),
                       f"replay past {lsn}", timeout)

    def promote(self) -> None:
        self.execute("SELECT pg_promote(wait => false)")
        wait_until(lambda: not self.value("SELECT pg_is_in_recovery()"), "promotion")

"""Redis Streams, on a private server that listens on a Unix socket only."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any, Iterator, Optional

from harness import wait_until

from .contestants import Queue
from .machine import files_under
from .rounds import expect
from .workload import LARGE, PULL_BATCH, Load

# A script is atomic and is flushed once, like a transaction. A pipeline would be flushed for every read.
SEND_BATCH = "for n = 1, ARGV[1] do redis.call('XADD', 'events', '*', 'key', ARGV[2] .. n, 'body', ARGV[3]) end"

# Acknowledges the batch before and reads the next. redis-benchmark cannot pass ids on, so a key keeps them.
NEXT_JOBS = ("local done = redis.call('GET', 'done') "
             "if done then redis.call('XACK', 'events', 'readers', unpack(cjson.decode(done))) end "
             "local jobs = redis.call('XREADGROUP', 'GROUP', 'readers', 'worker', 'COUNT', ARGV[1], "
             "'STREAMS', 'events', '>')[1][2] "
             "local ids = {} for n, job in ipairs(jobs) do ids[n] = job[1] end "
             "redis.call('SET', 'done', cjson.encode(ids)) return jobs")


def redis_program() -> Optional[str]:
    """Debian's redis-server is a link to redis-check-rdb, which acts by the name it is called."""
    return shutil.which("redis-server") or shutil.which("redis-check-rdb")


class Redis(Queue):
    def __init__(self, directory: Path):
        self.directory = directory
        self.socket = directory / "socket"

    def client(self, program: str, *arguments: Any) -> str:
        return subprocess.check_output([program, "-s", str(self.socket), *map(str, arguments)], text=True)

    def call(self, *command: Any) -> str:
        return self.client("redis-cli", "-e", *command)

    def repeat(self, times: int, clients: int, *command: Any) -> float:
        """The seconds that redis-benchmark takes; its clock counts milliseconds."""
        output = self.client("redis-benchmark", "--csv", "-n", times, "-c", clients, "-r", 2 ** 31 - 1, *command)
        header, *_, row = output.splitlines()
        # The first field is the command, whose quotes and commas it does not escape.
        rate = row.rsplit(",", header.count(","))[1]
        return max(times / float(rate.strip('"')), 0.001)

    def send(self, load: Load, transactions: int) -> float:
        command: list[Any] = ["XADD", "events", "*", "key", "__rand_int__", "body", load.bodies.typical]
        if load.batch > 1:
            command = ["EVAL", SEND_BATCH, 0, load.batch, "__rand_int__", load.bodies.typical]
        before = int(self.call("XLEN", "events"))
        seconds = self.repeat(transactions * load.clients, load.clients, *command)
        expect("messages stored", int(self.call("XLEN", "events")) - before, transactions * load.messages)
        return seconds

    def stock(self, messages: int) -> None:
        self.send(LARGE, -(-messages // LARGE.messages))

    def unread(self) -> int:
        fields = self.call("XINFO", "GROUPS", "events").splitlines()
        return int(fields[fields.index("lag") + 1])

    def run_pulls(self, transactions: int) -> float:
        return self.repeat(transactions, 1, "XREADGROUP", "GROUP", "readers", "reader", "COUNT", PULL_BATCH, "NOACK",
                           "STREAMS", "events", ">")

    def finish_jobs(self, jobs: int, workers: int, batch: int, body: str) -> float:
        """The seconds in which workers acknowledge and read so many jobs, in one round trip for each batch."""
        self.reset()
        self.call("EVAL", SEND_BATCH, 0, jobs + workers * batch, "job", body)
        seconds = self.repeat(jobs // batch, workers, "EVAL", NEXT_JOBS, 0, batch)
        expect("jobs read", self.unread(), workers * batch + jobs % batch)
        return seconds

    def reset(self) -> None:
        self.call("FLUSHALL", "SYNC")
        self.call("XGROUP", "CREATE", "events", "readers", 0, "MKSTREAM")
        self.call("BGREWRITEAOF")
        wait_until(lambda: "aof_rewrite_in_progress:0" in self.call("INFO", "persistence"), "Redis to empty its log")
        os.sync()

    def logged_bytes(self) -> int:
        return sum(path.stat().st_size for path in files_under(self.directory))

    def disk_bytes(self) -> int:
        return self.logged_bytes()


@contextlib.contextmanager
def redis_server(durable: bool) -> Iterator[Redis]:
    with tempfile.TemporaryDirectory(prefix="mqstore-redis-") as directory:
        redis = Redis(Path(directory))
        command = ["redis-server", "--port", "0", "--unixsocket", str(redis.socket), "--dir", directory, "--save", "",
                   "--appendonly", "yes", "--appendfsync", "always" if durable else "everysec",
                   "--auto-aof-rewrite-percentage", "0"]
        with subprocess.Popen(command, executable=redis_program(), stdout=subprocess.DEVNULL) as process:
            try:
                wait_until(redis.socket.exists, "Redis to start")
                redis.reset()
                yield redis
            finally:
                process.kill()

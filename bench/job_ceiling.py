"""The most that any job queue in the server could do: the same statements and commits, and a bare WAL write."""

from .job_queues import JOB_BYTES, JobQueue
from .pgbench import Script

ID = "'01234567-89ab-7def-8123-456789abcdef'::uuid"
BODY = f"repeat('x', {JOB_BYTES})"
EMIT = "pg_logical_emit_message(true, '{name}', 'x')"


class JobWal(JobQueue):
    """Hands out the same job again and again, and stores nothing. Its commits are counted, by transaction id."""

    LEASE_ONE = f"SELECT {ID} AS id, 1 AS got, {BODY} AS body FROM {EMIT}"
    ACK_ONE = "SELECT pg_logical_emit_message(:got > 0, '{name}', uuid_send(:id))"
    LEASE_BATCH = ("SELECT count(*) AS got, array_agg(id) AS ids, array_agg(body) AS bodies "
                   f"FROM (SELECT {ID} AS id, {BODY} AS body FROM {EMIT}, generate_series(1, {{batch}})) job")
    ACK_BATCH = f"SELECT count(uuid_hash(id)) FROM {EMIT}, unnest(:ids::uuid[]) id"

    COMMITS_A_BATCH = 2

    batch = 1
    stocked = 0
    commits_then = 0

    def commits(self) -> int:
        return self.db.value("SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint")

    def unfinished(self) -> int:
        return self.stocked - (self.commits() - self.commits_then) // self.COMMITS_A_BATCH * self.batch

    def stock(self, jobs: int) -> None:
        self.stocked, self.commits_then = jobs, self.commits()

    def script(self, workers: int, batch: int) -> Script:
        self.batch = batch
        return super().script(workers, batch)


class NextWal(JobWal):
    """The same with one statement and one commit for each job."""

    COMMITS_A_BATCH = 1

    def script(self, workers: int, batch: int) -> Script:
        return Script(self.cluster, f"{self.LEASE_ONE.format(name=self.name)} \\aset", workers)

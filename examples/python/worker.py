"""Usage: worker.py IDLE_SECONDS. Sends each email at least once, until none comes for that long."""

import sys
from datetime import timedelta

import psycopg


def send_email(address: str) -> None:
    if "@" not in address:
        raise ValueError("not an address")
    print("mail to", address, flush=True)


def work(connection: psycopg.Connection, idle: timedelta) -> None:
    done: tuple[list, list] = ([], [])
    while True:
        # Acknowledges the last job and leases the next. After a crash, a job comes again when its lease ends.
        job = connection.execute("SELECT id, attempt, body FROM mq_next('emails', 'mailer', '1 min', %s, %s)",
                                 done).fetchone()
        done = ([], [])
        if job is None:
            if connection.execute("SELECT mq_wait('emails', 'mailer', %s)", [idle]).fetchone() != (True,):
                return
            continue
        job_id, attempt, body = job
        try:
            send_email(body)
            done = ([job_id], [attempt])
        except Exception as error:
            connection.execute("SELECT mq_nack('emails', 'mailer', %s, reason => %s, attempt => %s)",
                               [job_id, repr(error), attempt])


if __name__ == "__main__":
    with psycopg.connect(autocommit=True) as connection:
        work(connection, timedelta(seconds=float(sys.argv[1])))

"""Shared by this folder's tests."""

import concurrent.futures

# Different keys of one length and one CRC32C, which therefore share a queue and an index slot.
COLLIDING_KEYS = ("cbuvnubp", "cavqoyaz")


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 if crc & 1 else 0)
    return crc ^ 0xFFFFFFFF


def create_topic(db, queues=1):
    """The topic t, with the group g."""
    db.execute("SELECT mq_create_topic('t', %s), mq_subscribe('t', 'g')", [queues])


def send_numbers(db, first, last, options=""):
    """Sends each number n as a body, in one statement."""
    db.execute(f"SELECT count(mq_send('t', n::text {options})) FROM generate_series({first}, {last}) n")


def numbers(first, last):
    return [str(n) for n in range(first, last + 1)]


def bodies(db):
    return db.column("SELECT body FROM mq_messages('t')")


def pull(db, count=1000, group="g"):
    return db.column("SELECT body FROM mq_pull('t', %s, %s)", [group, count])


def lag(db):
    return db.value("SELECT lag FROM mq_groups WHERE topic = 't' AND consumer_group = 'g'")


def strace(output, calls):
    """A cluster's wrapper that records these system calls of all its processes."""
    return ["strace", "-D", "-f", "--seccomp-bpf", "-qq", "-y", "-o", str(output), "-e", "signal=none",
            "-e", f"trace={calls}"]


def in_background(function, *arguments):
    """Starts the call in a thread and returns its future."""
    executor = concurrent.futures.ThreadPoolExecutor(1)
    future = executor.submit(function, *arguments)
    executor.shutdown(wait=False)
    return future

"""Reading and rewriting images and WAL records, by docs/internals/file-format.md and PostgreSQL's xlogrecord.h."""

import re
import struct
from typing import Callable, Iterator

from harness import Cluster

PAGE_BYTES = 8192
SEGMENT_BYTES = 16 << 20
PAGE_HEADER_BYTES = 24
WAL_HEADER_BYTES = 24
LONG_DATA = 254

FORMAT = 3
FIRST_SECTION = 88
TOPIC_SECTION = 1
SUBSCRIBER_SECTION = 2
OLD_FORMAT_SECTION = 8
TOPIC_QUEUES_AT = 16

# For Cluster.expect_crash(), where the startup process is meant to raise FATAL.
STOPPED_RECOVERY = "startup process .* exited with exit code 1"


def section_kinds(image: bytes) -> set[int]:
    """Those within topics and subscribers too."""
    def walk(at: int, end: int, queues: int = 0) -> Iterator[int]:
        while at < end:
            kind, size = struct.unpack_from("II", image, at)
            at += 8
            yield kind
            if kind == TOPIC_SECTION:
                queues = struct.unpack_from("i", image, at + TOPIC_QUEUES_AT)[0]
                yield from walk(at + 144 + 32 * (queues + 3), at + size, queues)
            elif kind == SUBSCRIBER_SECTION:
                yield from walk(at + 160 + 32 * queues, at + size)
            at += (size + 7) & ~7
    return set(walk(FIRST_SECTION, len(image)))


def crc32c(data: bytes) -> int:
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


def format_of(cluster: Cluster) -> int:
    """That of the last MARK which the checkpoint file reflects."""
    image = (cluster.store / "checkpoint").read_bytes()
    place = FIRST_SECTION
    version, = struct.unpack_from("=I", image, 4)
    while version == FORMAT and place < len(image):
        kind, size, first_word = struct.unpack_from("=III", image, place)
        if kind == OLD_FORMAT_SECTION:
            return first_word
        place += 8 + (size + 7) // 8 * 8
    return version


def sealed(image: bytes, version: int = FORMAT) -> bytes:
    rest = struct.pack("=I", len(image)) + image[16:]
    version_bytes = struct.pack("=I", version)
    return image[:4] + version_bytes + struct.pack("=I", crc32c(version_bytes + rest)) + rest


def wal_records(cluster: Cluster, start: str) -> list[tuple[str, int, int]]:
    """The resource manager, length and position of each record from there to the end of the WAL on disk."""
    dump = cluster.run("pg_waldump", "-p", cluster.data / "pg_wal", "-s", start, check=False).stdout
    found = re.findall(r"^rmgr: (\S+) +len \(rec/tot\): +\d+/ *(\d+),.*? lsn: (\w+)/(\w+),", dump, re.MULTILINE)
    return [(manager, int(length), int(high, 16) << 32 | int(low, 16)) for manager, length, high, low in found]


class WalRecord:
    """One record of a stopped cluster's first timeline, which lies in one segment."""

    def __init__(self, cluster: Cluster, length: int, lsn: int):
        self.path = cluster.data / "pg_wal" / f"{1:08X}{lsn >> 32:08X}{lsn % (1 << 32) // SEGMENT_BYTES:08X}"
        start = lsn % SEGMENT_BYTES
        self.places = [at for at in range(start, start + 2 * length + PAGE_HEADER_BYTES)
                       if at % PAGE_BYTES >= PAGE_HEADER_BYTES][:length]
        segment = self.path.read_bytes()
        self.original = bytes(segment[at] for at in self.places)
        self.data_start = WAL_HEADER_BYTES + (5 if self.original[WAL_HEADER_BYTES] == LONG_DATA else 2)
        self.data = self.original[self.data_start:]

    def write(self, record: bytes) -> None:
        with open(self.path, "r+b") as segment:
            for at, byte in zip(self.places, record):
                segment.seek(at)
                segment.write(bytes([byte]))

    def change(self, edit: Callable[[bytearray], None] = lambda data: None, info: int = 0) -> None:
        """Edits the data in place, or adds bits to the record's kind, and corrects the WAL's checksum."""
        data = bytearray(self.data)
        edit(data)
        record = bytearray(self.original[:self.data_start] + data)
        record[16] |= info
        record[20:24] = struct.pack("=I", crc32c(record[WAL_HEADER_BYTES:] + record[:20]))
        self.write(record)

    def restore(self) -> None:
        self.write(self.original)

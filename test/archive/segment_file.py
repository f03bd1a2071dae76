"""Takes a segment apart as docs/internals/file-format.md describes it, without the library."""

import ctypes
import ctypes.util
import struct
from pathlib import Path
from typing import NamedTuple

LIST_BYTES = 24
HEAD = struct.Struct("=7Q4I")
ENTRY = struct.Struct("=3IhHQ2I2qQ2q2IQ")
MAGIC = struct.pack("=I", 0x4C41514D)


class Block(NamedTuple):
    crc: int
    slots_crc: int
    packed_crc: int
    queue: int
    slots: int
    at: int
    packed_size: int
    raw_size: int
    first_offset: int
    last_offset: int
    first_position: int
    first_at: int
    last_at: int
    first_state: int
    packing: int
    size: int

    @property
    def packed_at(self) -> int:
        return self.at + 8 * self.slots


def unpack(packing: int, packed: bytes, size: int) -> bytes:
    if packing == 0:
        return packed
    raw = ctypes.create_string_buffer(size)
    if packing == 1:
        done = ctypes.CDLL(ctypes.util.find_library("lz4")).LZ4_decompress_safe(packed, raw, len(packed), size)
    else:
        done = ctypes.CDLL(ctypes.util.find_library("zstd")).ZSTD_decompress(
            raw, ctypes.c_size_t(size), packed, ctypes.c_size_t(len(packed)))
    assert done == size
    return raw.raw


class Segment:
    def __init__(self, path: Path):
        self.data = path.read_bytes()
        self.trailer_at = self.data.rindex(MAGIC)
        *_, self.directory_at, blocks, self.messages, keys, bucket_bits = HEAD.unpack_from(
            self.data, self.trailer_at + LIST_BYTES)
        self.buckets_at = self.directory_at + blocks * ENTRY.size
        self.keys_at = self.buckets_at + (8 << bucket_bits)
        self.states_at = self.keys_at + 8 * keys
        self.blocks = [Block(*fields) for fields in ENTRY.iter_unpack(self.data[self.directory_at:self.buckets_at])]

    def records(self, block: Block) -> bytes:
        return unpack(block.packing, self.data[block.packed_at:block.packed_at + block.packed_size], block.raw_size)

    def uncompressed(self) -> bytes:
        """The same segment with every block unpacked. Its checksums are left as they were."""
        blocks, directory = b"", b""
        for block in self.blocks:
            directory += ENTRY.pack(*block._replace(at=len(blocks), packed_size=block.raw_size, packing=0))
            blocks += self.data[block.at:block.packed_at] + self.records(block)
        at = self.trailer_at + LIST_BYTES + 48
        return blocks + directory + self.data[self.buckets_at:at] + struct.pack("=Q", len(blocks)) + self.data[at + 8:]


def files_with(store: Path, text: str) -> list[str]:
    """The store's files that have the text in them, as it is or compressed."""
    def contents(path: Path) -> bytes:
        try:
            return Segment(path).uncompressed() if path.suffix == ".seg" else path.read_bytes()
        except FileNotFoundError:
            return b""

    return [str(path.relative_to(store)) for path in store.rglob("*")
            if path.is_file() and path.name != "ballast" and text.encode() in contents(path)]

"""Runs libFuzzer on the record, checkpoint, segment and WAL decoders, starting from the files of a real store."""

import argparse
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import Iterator

from archive.archiving import archive, create, segments, send_events
from archive.segment_file import Segment
from harness import CHECKOUT, QUICK, TINY, Cluster, server_config
from mishaps import files
from mixed_load import MixedLoad

DRIVERS = Path(__file__).parent / "fuzz"
WORK = CHECKOUT / "build/fuzz"
SOURCES = {"record": ["record", "op"], "image": ["image", "format", "old_format"],
           "segment": ["segment", "pack", "record", "op", "layout"],
           "append": ["packed_append", "pack", "record", "op"]}
MAX_INPUT_BYTES = 4096
RECORD_HEADER_BYTES = 48


def records(log: bytes) -> Iterator[bytes]:
    at = 0
    while (size := int.from_bytes(log[at + 4:at + 8], sys.byteorder)) >= RECORD_HEADER_BYTES:
        yield log[at:at + size]
        at += (size + 7) // 8 * 8


def released_checkpoints() -> Iterator[bytes]:
    for sample in (CHECKOUT / "test/release/samples").glob(f"*-{sys.byteorder}-endian.tar.xz"):
        with tarfile.open(sample) as archive:
            yield archive.extractfile("mqstore/checkpoint").read()


def real_segments() -> Iterator[bytes]:
    """Also without compression, which would hide the records from the fuzzer."""
    with Cluster({**QUICK, **TINY}) as cluster:
        db = cluster.start().connect()
        db.execute("CREATE EXTENSION mqstore")
        create(db, queues=2)
        for count in (1, 3, 8):
            send_events(db, count)
            archive(db)
        for path in segments(cluster):
            yield from (path.read_bytes(), Segment(path).uncompressed())


def real_inputs() -> dict[str, list[bytes]]:
    with Cluster({**QUICK, **TINY}) as cluster:
        with MixedLoad(cluster.start()).create() as load:
            load.wait_for_progress(50)
        cluster.stop()
        log = list(records(files(cluster, "commitlog")[0].read_bytes()))
        padded = [record + bytes(-len(record) % 8) for record in log]
        return {"record": log,
                "append": [b"".join(padded[at:at + 4]) for at in range(0, len(log), 4)],
                "image": [(cluster.store / "checkpoint").read_bytes(), *released_checkpoints()],
                "segment": list(real_segments())}


def build(decoder: str) -> Path:
    subprocess.run(["clang", "-g", "-O1", "-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all",
                    "-fno-strict-aliasing", "-D_GNU_SOURCE", f"-I{CHECKOUT}/src",
                    "-isystem", server_config("--includedir-server"), "-idirafter", CHECKOUT / "tools/include",
                    DRIVERS / f"fuzz_{decoder}.c", DRIVERS / "server_stubs.c",
                    *(CHECKOUT / f"src/store/{name}.c" for name in ["crc", *SOURCES[decoder]]),
                    f"-L{server_config('--pkglibdir')}", f"-L{server_config('--libdir')}", "-lpgport",
                    *(flag for flag in server_config("--libs").split() if flag in ("-lzstd", "-llz4")),
                    "-o", WORK / decoder], check=True)
    return WORK / decoder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=60, help="for each decoder")
    parser.add_argument("decoders", nargs="*", default=SOURCES, help=f"some of {', '.join(SOURCES)}")
    options = parser.parse_args()
    for decoder, inputs in real_inputs().items():
        if decoder not in options.decoders:
            continue
        corpus = WORK / f"{decoder}-corpus"
        corpus.mkdir(parents=True, exist_ok=True)
        for number, content in enumerate(inputs):
            if len(content) <= MAX_INPUT_BYTES:
                (corpus / f"real-{number}").write_bytes(content)
        subprocess.run([build(decoder), corpus, f"-max_total_time={options.seconds}", "-use_value_profile=1",
                        f"-max_len={MAX_INPUT_BYTES}", f"-artifact_prefix={WORK}/{decoder}-", "-print_final_stats=1"],
                       check=True)


if __name__ == "__main__":
    main()

"""Saves a store and a dump of this build as a release's samples."""

import shutil
import sys

import sample_dump
import sample_store
from harness import Clock, scratch_dir, stage

OLDEST_SERVER = 15


def main(version: str) -> None:
    if stage().major != OLDEST_SERVER:
        sys.exit(f"use PostgreSQL {OLDEST_SERVER}, whose dumps every supported server can restore")
    folder = scratch_dir()
    try:
        clock = Clock(folder)
        for sample in (sample_store, sample_dump):
            print(sample.save(version, clock))
    finally:
        shutil.rmtree(folder)


if __name__ == "__main__":
    main(sys.argv[1])

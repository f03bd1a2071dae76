"""What Linux tells about the machine, a process and a directory."""

import contextlib
import mmap
import os
import platform
import re
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from typing import Callable, Iterator

MB = 1 << 20
GB = 1 << 30


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def describe_machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    filesystem = subprocess.check_output(["df", "--output=fstype", tempfile.gettempdir()], text=True).split()[-1]
    return (f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
            f"{memory_bytes() / GB:.0f} GB of memory, {filesystem}, Linux {platform.release().split('-')[0]}")


def private_bytes(pid: int) -> int:
    """Resident memory that is neither shared memory nor a mapped file."""
    return int(Path(f"/proc/{pid}/status").read_text().partition("RssAnon:")[2].split()[0]) * 1024


def cpu_seconds(pid: int) -> float:
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9


def peak_during(action: Callable[[], object], gauge: Callable[[], int]) -> int:
    """The gauge's highest reading, taken every 5 ms."""
    readings = [gauge()]
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            readings.append(gauge())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        action()
    finally:
        done.set()
        watcher.join()
    return max(*readings, gauge())


@contextlib.contextmanager
def one_core() -> Iterator[None]:
    """Processes started inside the block share one core, which takes the scheduler's choices out of a result."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def touch_free_memory(size: int, patiently: bool) -> None:
    """A virtual machine may return free memory to its host, and then pays dearly for the first use of each page.

    That would be charged to whoever happens to grow the page cache, which on a server that has been up for a while
    is full and merely recycles its pages.
    """
    size = min(size, memory_bytes() // 12)
    with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory[::mmap.PAGESIZE] = bytes(-(-size // mmap.PAGESIZE))
        # Linux reports free pages 2 s after the first is freed. Let a report that is already due go by.
        if patiently and size > 256 * MB and Path("/sys/module/page_reporting").exists():
            time.sleep(2.1)


def files_under(directory: Path) -> list[Path]:
    return sorted(path for path in directory.rglob("*") if path.is_file())


def written_bytes(directory: Path) -> int:
    """Leaves out the zeros that are allocated ahead at the end of a file."""
    return sum(len(path.read_bytes().rstrip(b"\0")) for path in files_under(directory))


def read_through(directory: Path, limit: int = 1 << 62) -> None:
    """Reads the files in order, up to so many bytes, which leaves them in the page cache."""
    buffer = bytearray(MB)
    for path in files_under(directory):
        with open(path, "rb", buffering=0) as file:
            while limit > 0 and (count := file.readinto(buffer)):
                limit -= count


def evict(directory: Path) -> None:
    """Drops these files alone from the page cache. Pages that a process has mapped stay."""
    for path in files_under(directory):
        with open(path, "rb") as file:
            os.fdatasync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

"""A wall clock that a test can set, for the servers that it starts."""

import ctypes
import mmap
import subprocess
from datetime import timedelta
from pathlib import Path


class Clock:
    """Give `env` to a Cluster; its copies inherit it. `folder` must be readable by the server's user."""

    def __init__(self, folder: Path):
        library, offset = folder / "stepped_clock.so", folder / "clock_offset"
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("stepped_clock.c")],
                       check=True)
        with open(offset, "w+b") as file:
            file.truncate(16)
            offsets = mmap.mmap(file.fileno(), 16)
        self._offset_us, self._waited_us = (ctypes.c_int64.from_buffer(offsets, at) for at in (0, 8))
        self.env = {"LD_PRELOAD": str(library), "MQSTORE_CLOCK": str(offset)}

    def step(self, **amount: float) -> None:
        """Sets it forward, or with negative amounts back: step(days=-3)."""
        self._offset_us.value += timedelta(**amount) // timedelta(microseconds=1)

    def wait(self, **amount: float) -> None:
        """As if the server had run for so long: the monotonic clock goes forward too."""
        self.step(**amount)
        self._waited_us.value += timedelta(**amount) // timedelta(microseconds=1)

    def correct(self) -> None:
        self._offset_us.value = 0

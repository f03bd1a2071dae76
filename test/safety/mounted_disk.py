"""Filesystems of a test's own: a small one to fill, and one whose power can be cut."""

import atexit
import contextlib
import ctypes
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any, Optional

from harness import Cluster, give_to_server, scratch_dir


class CannotMount(Exception):
    pass


def mount(*arguments: Any) -> None:
    result = subprocess.run(["mount", *arguments], capture_output=True, text=True)
    if result.returncode != 0:
        raise CannotMount(f"mounting is not permitted here: {result.stderr.strip()}")


def unmount(path: Path) -> None:
    if os.path.ismount(path):
        subprocess.run(["umount", "--lazy", path], check=True)


def own_dev_shm(megabytes: int) -> Path:
    """Gives this process, which must have no threads yet, and its children their own mounts and shared memory.

    All of it goes when the last of them ends.
    """
    clone_newns, clone_newipc = 0x20000, 0x8000000
    if ctypes.CDLL(None, use_errno=True).unshare(clone_newns | clone_newipc) != 0:
        raise CannotMount(f"a mount namespace is not permitted here: {os.strerror(ctypes.get_errno())}")
    mount("--make-rprivate", "/")
    mount("-t", "tmpfs", "-o", f"size={megabytes}m", "tmpfs", "/dev/shm")
    return Path("/dev/shm")


def fill(path: Path, leave_bytes: int = 0) -> Path:
    """Takes up the free space of a tmpfs with a file, and returns it."""
    filler = path / "filler"
    with open(filler, "wb") as file:
        while (excess := shutil.disk_usage(path).free - leave_bytes) > 0:
            # The server may take some of it first.
            with contextlib.suppress(OSError):
                os.posix_fallocate(file.fileno(), filler.stat().st_size, excess)
    return filler


class MemoryDisk:
    """A tmpfs at `path`, which may be the place of a cluster's store."""

    def __init__(self, megabytes: int, store: Optional[Path] = None):
        self.path = store or scratch_dir()
        self._leftover = store.parents[1] if store else self.path
        self.path.mkdir(exist_ok=True)
        atexit.register(self.remove)
        mount("-t", "tmpfs", "-o", f"size={megabytes}m,mode=0700", "tmpfs", self.path)
        give_to_server(self.path)

    def remove(self) -> None:
        atexit.unregister(self.remove)
        unmount(self.path)
        shutil.rmtree(self._leftover)

    def used(self) -> int:
        return shutil.disk_usage(self.path).used

    def limit_inodes(self, spare: int) -> None:
        """Leaves room for only so many more files."""
        filesystem = os.statvfs(self.path)
        mount("-o", f"remount,nr_inodes={filesystem.f_files - filesystem.f_ffree + spare}", self.path)

    def fill(self, leave_bytes: int = 0) -> Path:
        return fill(self.path, leave_bytes)


class LoopDisk:
    """An ext4 image at `path`. The image holds what reached the device, and nothing of the page cache."""

    def __init__(self, megabytes: int = 1024, features: str = "extent"):
        # The image lives in memory, which makes an fsync cheap and changes nothing else.
        self._home = MemoryDisk(2 * megabytes)
        self._image = self._home.path / "image"
        self.path = self._home.path / "disk"
        self.data = self.path / "data"
        atexit.register(self.remove)
        self.path.mkdir()
        self._image.touch()
        os.truncate(self._image, megabytes << 20)
        subprocess.run(["mkfs.ext4", "-q", "-b", "4096", "-J", "size=16", "-E", "lazy_itable_init=0",
                        "-O", features, self._image], check=True)
        self._mount()
        os.chown(self.path, self._home.path.stat().st_uid, -1)

    def _mount(self) -> None:
        mount("-o", "loop,commit=600,discard", self._image, self.path)

    def remove(self) -> None:
        atexit.unregister(self.remove)
        unmount(self.path)
        self._home.remove()

    def sync(self) -> None:
        subprocess.run(["sync", "--file-system", self.path], check=True)

    def _sectors_written(self) -> str:
        device = self.path.stat().st_dev
        return Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat").read_text().split()[6]

    def cut_power(self, cluster: Cluster) -> None:
        """Kills the cluster, and replaces the filesystem with a copy of what its device holds."""
        cluster.kill()
        copy = self._image.with_name("copy")
        # The kernel may still be writing back, and a copy is true to one moment only if it was not.
        while True:
            before = self._sectors_written()
            subprocess.run(["cp", "--sparse=always", self._image, copy], check=True)
            if self._sectors_written() == before:
                break
        unmount(self.path)
        copy.rename(self._image)
        self._mount()
        # The harness does not sync its own files.
        cluster.configure()

"""The system calls that differ between Linux and macOS. Each function works without the ones that it prefers.

Those on mapped files are compiled, in `_core/pages.pyx`, since a signal handler guards them.
"""

import errno
import fcntl
import math
import mmap
import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)  # by a kernel or a file system
PAGE = mmap.PAGESIZE
ROOT = Path("/")
_MAX_LINKS = 40  # as in Linux's path resolution
_MOST_AT_ONCE = 1 << 30  # bytes; macOS refuses 2 GB


def available_cores() -> int:
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    return math.ceil(min(cores, cpu_quota(ROOT)))


@cache
def cpu_quota(root: Path) -> float:
    """The cores' worth of time that this process's control group, and those above it, allow."""
    quotas, mount = [math.inf], root / "sys/fs/cgroup"
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]  # v1, v2
            for group in [Path(path), *Path(path).parents] if "cpu" in (controllers or "cpu") else []:
                with suppress(OSError, ValueError):  # no such file, or "max"
                    folder = mount / controllers / group.relative_to("/")
                    quota, period = " ".join((folder / name).read_text() for name in names).split()
                    quotas.append(int(quota) / int(period))
    return min(quota for quota in quotas if quota > 0)


@cache
def machine_memory(root: Path) -> int:
    """The machine's memory in bytes, or the container's limit if that is lower."""
    total = os.sysconf("SC_PHYS_PAGES") * PAGE
    with suppress(OSError, ValueError):
        return min(total, int((root / "sys/fs/cgroup/memory.max").read_text()))
    return total


def return_freed_memory() -> None:
    """Trim the heap: glibc keeps freed blocks in per-thread arenas, where no other thread can use them."""
    import ctypes

    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def private_memory(size: int) -> mmap.mmap:
    """Zeros, which take no memory until they are written."""
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE)


def enlarged(memory: mmap.mmap, size: int, largest: int) -> mmap.mmap:
    """Grow private memory, keeping its contents. If that takes a copy, it grows to `largest` at once."""
    try:
        memory.resize(size)
    except (AttributeError, SystemError):  # there is no mremap
        memory, smaller = private_memory(max(size, min(largest, machine_memory(ROOT)))), memory
        memory.write(smaller)
    _advise(memory, "MADV_HUGEPAGE")
    return memory


def mapped(descriptor: int, writable: bool = False) -> mmap.mmap:
    """A shared mapping of a whole file."""
    return mmap.mmap(descriptor, 0, access=mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ)


def unmap_pages(mapping: mmap.mmap) -> None:
    """Take a mapped file's pages out of this process. They keep their contents."""
    _advise(mapping, "MADV_DONTNEED")


def _advise(mapping: mmap.mmap, advice: str) -> None:
    with suppress(AttributeError, OSError):
        mapping.madvise(getattr(mmap, advice))


def read_at(descriptor: int, size: int, offset: int) -> bytes:
    """Up to `size` bytes. This and the next two ignore the file's position, so threads may share it."""
    return os.pread(descriptor, size, offset)


def read_into(descriptor: int, buffer: Any, offset: int) -> None:
    """Fill a buffer of bytes."""
    left = memoryview(buffer)
    while part := left[:_MOST_AT_ONCE]:
        if hasattr(os, "preadv"):
            count = os.preadv(descriptor, [part], offset)
        else:
            count = len(data := os.pread(descriptor, len(part), offset))
            part[:count] = data
        if not count:
            raise OSError(errno.EIO, "a temporary file has been cut short")
        left, offset = left[count:], offset + count


def write_at(descriptor: int, buffer: Any, offset: int) -> None:
    """Write all of a buffer of bytes."""
    left = memoryview(buffer)
    while left:
        count = os.pwrite(descriptor, left[:_MOST_AT_ONCE], offset)
        left, offset = left[count:], offset + count


def reserve(descriptor: int, size: int) -> None:
    """Give a file its size. With its blocks claimed, a full disk shows at once, and writes are faster."""
    os.ftruncate(descriptor, size)
    try:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(descriptor, 0, size)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise


def sync(descriptor: int) -> None:
    """Wait until a file is on the disk. macOS's fsync stops at the drive's cache."""
    os.fsync(descriptor)
    if hasattr(fcntl, "F_FULLFSYNC"):
        with suppress(OSError):  # as on a network drive
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def lock(descriptor: int) -> None:
    """Hold a file's lock until it is closed, or raise `BlockingIOError`."""
    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def descriptor_of(path: "str | os.PathLike[str]") -> int | None:
    """N, if this is /dev/fd/N or a link to it, as /dev/stdout is. On macOS /dev/fd/N is no link."""
    for _ in range(_MAX_LINKS):
        folder, name = os.path.split(path)
        if name.isdecimal() and os.path.realpath(folder) == os.path.realpath("/dev/fd"):
            return int(name) if os.path.lexists(path) else None
        if not os.path.islink(path):
            break
        path = os.path.join(folder, os.readlink(path))
    return None

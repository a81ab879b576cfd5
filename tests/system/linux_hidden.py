"""Makes this process look like one on macOS. `pytest --hide-linux` runs any tests so."""

import mmap
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from madr_stream.system import calls

_CALLS = ("posix_fallocate", "posix_fadvise", "sched_getaffinity", "preadv", "pwritev", "O_TMPFILE")


class _WithoutMremap(mmap.mmap):
    def resize(self, size):
        raise SystemError("mmap: resizing not available--no mremap()")


def hide_linux(monkeypatch):
    with suppress(ImportError):
        import psutil  # noqa: F401  (Dask's; it looks for them once, going by the platform's name)
    for name in _CALLS:
        monkeypatch.delattr(os, name, raising=False)
    monkeypatch.setattr(os, "process_cpu_count", os.cpu_count, raising=False)
    monkeypatch.delattr(mmap, "MADV_HUGEPAGE", raising=False)
    monkeypatch.setattr(tempfile, "_O_TMPFILE_WORKS", False)
    monkeypatch.setattr(calls, "ROOT", Path(os.devnull))  # no /proc and no /sys
    monkeypatch.setattr(calls, "private_memory", lambda size: _WithoutMremap(-1, size, mmap.MAP_PRIVATE))

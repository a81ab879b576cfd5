"""Files and pipes that are read once from start to end, and unpacked on the way."""

import errno
import importlib
import io
import os
import re
import stat
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from typing import Any, BinaryIO

from ...system.identity import FileIdentity, changed
from ...system.temporary import scratch_space
from .tables import require_arrow

HEAD = 1 << 16  # bytes, by which a format is told
PACKED = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh\d(1AY|\x17rE)",  # a block, or the end of an empty stream
    "lzma": rb"\xfd7zXZ",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd begins with a skippable frame
}


def display_name(path: str) -> str:
    return "standard input" if path == "-" else str(path)


@contextmanager
def unchanged(name: str, descriptor: int) -> Iterator[None]:
    """Fail if the file changed during the block. That explains any other error that the block met."""
    before = FileIdentity.of(descriptor) if stat.S_ISREG(os.fstat(descriptor).st_mode) else None
    try:
        yield
    finally:
        if before and FileIdentity.of(descriptor) != before:
            raise changed(name) from None


class Pipe(str):
    """The path of a pipe, or "-" for standard input, whose first bytes can be read twice."""

    _copy: Any = None  # of what has been read beyond those, if it is kept

    def __init__(self, path: str):
        if path != "-" and not os.path.exists(path):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)

    @cached_property
    def file(self) -> BinaryIO:
        return sys.stdin.buffer if self == "-" else open(self, "rb")  # noqa: SIM115

    @cached_property
    def head(self) -> bytes:
        return self.file.read(HEAD)

    def keep(self) -> None:
        """From now on all of it can be read twice, from a temporary file."""
        import tempfile

        self._copy = tempfile.SpooledTemporaryFile(HEAD)  # noqa: SIM115

    def from_start(self) -> io.RawIOBase:
        if self._copy is None:
            return _Replay(io.BytesIO(self.head), self.file)
        self._copy.seek(0)
        return _Replay(io.BytesIO(self.head), _Replay(self._copy, self.file, keeps=True))

    def close(self) -> None:
        if self._copy is not None:
            self._copy.close()
        if self != "-" and "file" in vars(self):
            self.file.close()


class _Replay(io.RawIOBase):
    """One file and then another. If it `keeps`, what is read of the second is added to the first."""

    def __init__(self, head: Any, rest: Any, keeps: bool = False):
        self._head, self._rest, self._keeps = head, rest, keeps

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._head.readinto(buffer):
            return count
        count = self._rest.readinto(buffer)
        if self._keeps:
            with scratch_space():
                self._head.write(memoryview(buffer)[:count])
        return count


class Stream(ExitStack):
    """`file` gives the unpacked bytes, and raises `damage` for a bad archive.

    With `head_only`, only the first bytes of a pipe are given, and they can be read again later.
    """

    def __init__(self, path: str, head_only: bool = False):
        super().__init__()
        self.name = display_name(path)
        self.damage: tuple[type[Exception], ...] = (EOFError, OSError, zlib.error)
        if path == "-" or isinstance(path, Pipe):
            pipe = path if isinstance(path, Pipe) else Pipe(path)
            raw: Any = pipe.file
            start: Any = io.BytesIO(pipe.head) if head_only else pipe.from_start()
            self.file: Any = io.BufferedReader(start)
        else:
            self.file = raw = self.enter_context(open(path, "rb"))  # noqa: SIM115
        with suppress(io.UnsupportedOperation):  # standard input that Python holds in memory
            self.enter_context(unchanged(self.name, raw.fileno()))
        start = self.file.peek(8)
        self.packed = next((name for name, sign in _SIGNATURES.items() if re.match(sign, start)), None)
        if self.packed == "zstd":
            require_arrow(self.name)
            import pyarrow

            borrowed = io.BufferedReader(_Replay(io.BytesIO(), self.file))  # Arrow closes what it is given
            self.file = self.enter_context(io.BufferedReader(pyarrow.CompressedInputStream(borrowed, "zstd")))
        elif self.packed:
            module = importlib.import_module(self.packed)
            self.damage += (getattr(module, "LZMAError", OSError),)
            self.file = self.enter_context(module.open(self.file))

"""Telling whether a file is still the one that was opened."""

import errno
import os
from collections.abc import Callable
from typing import NamedTuple

from ..errors import DataError
from .urls import COPIES


class FileIdentity(NamedTuple):
    """What changes when a file is replaced, rewritten or cut short."""

    device: int
    inode: int
    size: int
    modified_ns: int

    @classmethod
    def of(cls, file: str | int) -> "FileIdentity":
        """From a path or an open descriptor."""
        status = os.stat(file)
        return cls(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)


class WatchedFile:
    """A file that is read for a long time, and must not change meanwhile. It holds no descriptor.

    Parameters
    ----------
    name : str
        The file's path.
    descriptor : int, optional
        The file as it was opened, in case the path has been given to another since.
    may_change : callable, optional
        Says whether changes are the caller's own, to a file that it holds open.
    """

    def __init__(self, name: str, descriptor: int | None = None, may_change: Callable[[], bool] = bool):
        self.name, self.path, self._may_change = COPIES.get(name, name), os.path.abspath(name), may_change
        self.identity = FileIdentity.of(name if descriptor is None else descriptor)
        self.faulted = bytearray(1)  # set by a `Mapping` that has read zeros in place of the file

    def require_unchanged(self, by_name: bool = False) -> None:
        """Raise an error if the file has changed. This takes one `stat`.

        A file that was moved or deleted stays valid where it is open or mapped, but not `by_name`.
        """
        try:
            same = FileIdentity.of(self.path) == self.identity
        except OSError as error:
            if by_name:
                raise DataError(
                    f"{self.name} has changed since it was opened: {error.strerror}; put it back"
                ) from None
            same = error.errno != errno.ESTALE
        if not same and (self.faulted[0] or not self._may_change()):
            raise changed(self.name)
        if self.faulted[0]:
            raise OSError(errno.EIO, "part of the file can no longer be read", self.name)


def changed(name: str) -> DataError:
    return DataError(f"{name} has changed since it was opened; open it again once nothing writes to it")

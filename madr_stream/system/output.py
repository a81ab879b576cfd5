"""Outputs that appear whole or not at all."""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from ..errors import ParameterError
from .calls import UNSUPPORTED, descriptor_of, sync
from .temporary import ScratchFolder, temporary_folder
from .urls import Url, located

Path = str | os.PathLike[str]
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def open_output(path: Path, inputs: Iterable[Path] = ()) -> Iterator[BinaryIO]:
    """`atomic_output` as an open file. /dev/stdout and /dev/fd/N are written from their current position."""
    descriptor = descriptor_of(path)
    with (
        atomic_output(path, inputs) as name,
        open(name if descriptor is None else os.dup(descriptor), "wb") as file,
    ):
        yield file


@contextmanager
def atomic_output(path: Path, inputs: Iterable[Path] = ()) -> Iterator[str]:
    """Give a temporary name, with the same suffix, that becomes `path` if the block succeeds.

    The file is synced before the rename and its folder after, so a power cut leaves the old or the new one.

    Parameters
    ----------
    path : path-like
        A stream (see `is_stream`) cannot be replaced, so its own name is given. A URL is uploaded to.
    inputs : iterable of path-like
        Files that `path` may not be.
    """
    path = located(path)
    if os.path.isdir(path) or not os.path.basename(path):
        raise IsADirectoryError(errno.EISDIR, "the output must be a file, not a folder", str(path))
    for other in inputs if isinstance(path, Url) or os.path.isfile(path) else ():
        if _is_same(path, other):
            raise ParameterError(f"the output {path} would replace the input {other}; choose another name")
    if isinstance(path, Url):
        yield from _uploaded(path)
        return
    try:
        if is_stream(path):
            yield path
            return
        final = os.path.realpath(path)
        with temporary_folder(final, path) as folder:
            temporary = os.path.join(folder, "output" + os.path.splitext(path)[1])
            yield temporary
            _sync(temporary)
            with suppress(OSError):
                shutil.copymode(final, temporary)
            os.replace(temporary, final)
        _sync(os.path.dirname(final))
    except OSError as error:
        if error.errno in _NO_ROOM and not error.filename and not error.__cause__:
            error.filename = path
        raise


def _is_same(output: str, other: Path) -> bool:
    if isinstance(output, Url):
        return str(output) == str(located(other))
    return os.path.exists(other) and os.path.samefile(output, other)


def _uploaded(url: Url) -> Iterator[str]:
    """Write to a local file, then upload it. An object store shows an object only once it is whole."""
    from .remote import connect

    remote, folder = connect(url), ScratchFolder()
    try:
        remote.require_writable(url)
        yield (temporary := os.path.join(folder.path, "output" + os.path.splitext(url)[1]))
        remote.store(url, temporary)
        url.size = os.path.getsize(temporary)
    finally:
        folder.remove()


def is_stream(path: Path) -> bool:
    """Whether this names a pipe, a device or an open file descriptor."""
    return os.path.exists(path) and (not os.path.isfile(path) or descriptor_of(path) is not None)


def _sync(path: str) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            sync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # A folder may be write-only, and some file systems cannot sync one.
        if error.errno not in (errno.EACCES, *UNSUPPORTED):
            raise

"""Temporary files and folders."""

import errno
import os
import shutil
import tempfile
import weakref
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from .calls import UNSUPPORTED, lock

_NO_LOCKS = (errno.ENOLCK, *UNSUPPORTED)


class ScratchFolder:
    """A private folder for temporary files that need names. It is deleted with this object."""

    def __init__(self) -> None:
        exits, place = ExitStack(), os.path.join(tempfile.gettempdir(), "madr-stream")
        with scratch_space():
            self.path = exits.enter_context(temporary_folder(place, place))
        self.remove = weakref.finalize(self, exits.close)


@contextmanager
def scratch_space() -> Iterator[None]:
    """Say where temporary files go when one cannot be written."""
    try:
        yield
    except OSError as error:
        raise OSError(
            error.errno,
            f"cannot write a temporary file in {tempfile.gettempdir()}: {error.strerror}; "
            "set TMPDIR to a folder with more room",
        ) from error


@contextmanager
def temporary_folder(final: str, path: str) -> Iterator[str]:
    """A hidden folder beside `final`, locked while in use. Those that killed runs left are removed."""
    parent, name = os.path.split(final)
    prefix = f".{name[:50]}.unfinished-{zlib.crc32(os.fsencode(name)):08x}-"
    with suppress(OSError), os.scandir(parent) as entries:
        for entry in entries:
            if entry.name.startswith(prefix) and entry.is_dir(follow_symlinks=False):
                with suppress(OSError), _locked(entry.path):  # without locks, none is known to be abandoned
                    shutil.rmtree(entry.path)
    with ExitStack() as exits:
        while True:
            try:
                folder = tempfile.mkdtemp(prefix=prefix, dir=parent)
            except OSError as error:
                message = f"cannot write in the folder {parent}: {error.strerror}"
                raise OSError(error.errno, message, path) from None
            exits.callback(shutil.rmtree, folder, ignore_errors=True)
            try:
                exits.enter_context(_locked(folder))
            except (BlockingIOError, FileNotFoundError):
                continue  # before it was locked, another writer took it for abandoned
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
            break
        yield folder


@contextmanager
def _locked(folder: str) -> Iterator[None]:
    """Hold a folder's lock, which ends with the process. Only its holder may remove another's folder."""
    path = os.path.join(folder, "lock")
    with open(path, "ab") as file:
        lock(file.fileno())
        if not os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
            raise BlockingIOError  # the last holder removed the file that was opened
        yield

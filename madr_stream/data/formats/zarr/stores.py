"""Where a Zarr store's objects are: in a folder, in a zip file or at a URL."""

import os
import posixpath
import shutil
import threading
import zipfile
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice, takewhile, tee
from typing import IO, Any

from ....system.identity import WatchedFile, changed
from ....system.resources import MB
from ....system.temporary import ScratchFolder, scratch_space
from ....system.urls import Url
from ..detection import ZARR_MARKERS, zarr_root
from ..zips import data_offset, zip_errors

WHOLE = slice(None)


class Store(ABC):
    """Objects by key, for any thread. A key that is absent raises `FileNotFoundError`."""

    name: str
    share = (0.0, 1.0)  # the fractions of each array that will be read here
    reads_ahead = 0  # objects

    @abstractmethod
    def read(self, key: str, part: slice = WHOLE) -> bytes: ...

    @abstractmethod
    def folders(self, prefix: str) -> Iterable[str] | None:
        """The names one level below a prefix, which is empty or ends in a slash. None if they are unknown."""

    @abstractmethod
    def keys(self, prefix: str, expected: Iterable[str]) -> Iterable[str]:
        """The keys at any depth, without the prefix. A store that cannot list them tries the `expected`."""

    def watched(self, key: str) -> tuple[WatchedFile, ...]:
        """The local files that hold an object."""
        return ()

    def expect(self, keys: Iterable[str]) -> None:  # noqa: B027
        """Start to fetch these objects, which will be read soon."""

    def get(self, key: str) -> bytes | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            return self.read(key)
        return None


def open_store(path: str, memory: int) -> Store:
    if isinstance(path, Url):
        return _AtUrl(path, memory)
    return _Folder(path) if os.path.isdir(path) else _Zip(path)


class _Folder(Store):
    def __init__(self, path: str):
        self.name, self._path = path, os.path.abspath(path)
        self._newest: dict[str, int] = {}  # the last change to each array's chunks, when they were listed

    def read(self, key: str, part: slice = WHOLE) -> bytes:
        with open(os.path.join(self._path, key), "rb") as file:
            data = _read_part(file, part)
            modified = os.fstat(file.fileno()).st_mtime_ns
        is_newer = any(
            modified > when and key.startswith(array) for array, when in list(self._newest.items())
        )
        if is_newer and not key.endswith((*ZARR_MARKERS, ".zattrs")):
            raise changed(self.name)
        return data

    def folders(self, prefix: str) -> list[str]:
        with os.scandir(os.path.join(self._path, prefix)) as entries:
            return [entry.name for entry in entries if entry.is_dir()]

    def keys(self, prefix: str, expected: Iterable[str]) -> Iterator[str]:
        newest, folders = 0, [""]
        while folders:
            folder = folders.pop()
            with os.scandir(os.path.join(self._path, prefix, folder)) as entries:
                for entry in entries:
                    if entry.is_dir():
                        folders.append(f"{folder}{entry.name}/")
                    else:
                        newest = max(newest, entry.stat().st_mtime_ns)
                        yield folder + entry.name
        self._newest[prefix] = newest

    def watched(self, key: str) -> tuple[WatchedFile, ...]:
        return (WatchedFile(os.path.join(self.name, key)),)


class _Listed(Store):
    """A store whose keys are all known."""

    _keys: Sequence[str] | None  # sorted

    def folders(self, prefix: str) -> Iterable[str] | None:
        names, keys, start = [], self._keys or (), prefix
        while (at := bisect_left(keys, start)) < len(keys) and keys[at].startswith(prefix):
            name, slash, _ = keys[at][len(prefix) :].partition("/")
            names += [name] if slash else []
            start = prefix + name + ("0" if slash else "\0")  # "0" follows "/"
        return names

    def keys(self, prefix: str, expected: Iterable[str]) -> Iterable[str]:
        keys = self._keys or ()
        following = (keys[at] for at in range(bisect_left(keys, prefix), len(keys)))
        return (key[len(prefix) :] for key in takewhile(lambda key: key.startswith(prefix), following))


class _Zip(_Listed):
    """Each read opens the file for itself, so threads do not wait for each other."""

    def __init__(self, path: str):
        self.name, self._file = str(path), WatchedFile(path)
        with zip_errors(self.name), zipfile.ZipFile(path) as archive:
            members = {each.filename: each for each in archive.infolist() if not each.is_dir()}
        root = zarr_root(members) or ""
        self._members = {name[len(root) :]: each for name, each in members.items() if name.startswith(root)}
        self._keys = sorted(self._members)
        self._folder: ScratchFolder | None = None
        self._extracted: dict[str, str] = {}
        self._lock = threading.Lock()

    def read(self, key: str, part: slice = WHOLE) -> bytes:
        if key not in self._members:
            raise FileNotFoundError(key)
        if part == WHOLE:
            with self._member(key) as member:
                return member.read()
        with open(self._extract(key), "rb") as file:
            return _read_part(file, part)

    def watched(self, key: str) -> tuple[WatchedFile, ...]:
        return (self._file,)

    def _extract(self, key: str) -> str:
        """Copy a member to a temporary file, for reading in parts: it can be inflated only from its start."""
        with self._lock:
            if key not in self._extracted:
                self._folder = self._folder or ScratchFolder()
                path = os.path.join(self._folder.path, str(len(self._extracted)))
                with self._member(key) as member, scratch_space(), open(path, "wb") as file:
                    shutil.copyfileobj(member, file, MB)
                self._extracted[key] = path
            return self._extracted[key]

    @contextmanager
    def _member(self, key: str) -> Iterator[IO[bytes]]:
        self._file.require_unchanged(by_name=True)
        member = self._members[key]
        with zip_errors(self.name), open(self._file.path, "rb") as file:
            file.seek(data_offset(file.fileno(), member))
            yield zipfile.ZipExtFile(file, "r", member)  # type: ignore[misc]


class _AtUrl(_Listed):
    """Objects are downloaded when they are first needed, and kept."""

    def __init__(self, url: Url, memory: int):
        from ....system.downloads import IN_FLIGHT, Download
        from ....system.remote import connect

        self.name, self.share, self.reads_ahead = str(url), url.share, 2 * IN_FLIGHT
        self._url, self._remote = url, connect(url)
        self._download: Any = lambda child: Download.of(child, memory)
        self._sizes = self._remote.sizes(url)
        self._keys = None if self._sizes is None else sorted(self._sizes)

    def read(self, key: str, part: slice = WHOLE) -> bytes:
        if self._sizes is not None and key not in self._sizes:
            raise FileNotFoundError(key)
        child = self._child(key)
        with open(self._download(child).result(child), "rb") as file:
            return _read_part(file, part)

    def get(self, key: str) -> bytes | None:
        try:
            return super().get(key)
        except PermissionError:  # how a bucket that may not be listed says that a key is absent
            if self._sizes is None and posixpath.basename(key) in (*ZARR_MARKERS, ".zattrs", ".zmetadata"):
                return None
            raise

    def expect(self, keys: Iterable[str]) -> None:
        for key in keys:
            if self._sizes is None or key in self._sizes:
                self._download(self._child(key))

    def folders(self, prefix: str) -> Iterable[str] | None:
        if self._sizes is not None:
            return super().folders(prefix)
        with suppress(FileNotFoundError, PermissionError):
            if members := self._remote.members(self._url.child(prefix)):
                return [name for name, member in members.items() if member.kind == "folder"]
        return None

    def keys(self, prefix: str, expected: Iterable[str]) -> Iterable[str]:
        if self._sizes is not None:
            return super().keys(prefix, expected)
        expected, ahead = tee(expected)
        self.expect(prefix + key for key in islice(ahead, self.reads_ahead))
        found = []
        for key in expected:
            self.expect(prefix + each for each in islice(ahead, 1))
            found += [key] * self._exists(prefix + key)
        return found

    def _exists(self, key: str) -> bool:
        with suppress(FileNotFoundError):
            return self.read(key, slice(0)) == b""
        return False

    def _child(self, key: str) -> Url:
        return self._url.child(key, "file", self._sizes[key] if self._sizes else None)


def _read_part(file: IO[bytes], part: slice) -> bytes:
    start, stop, _ = part.indices(os.fstat(file.fileno()).st_size)
    file.seek(start)
    return file.read(max(0, stop - start))

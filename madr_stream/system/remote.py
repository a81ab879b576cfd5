"""Requests to object stores, through fsspec. Errors name the URL without its secrets."""

import errno
import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, NamedTuple, TypeVar

from ..errors import DataError, extra
from .identity import changed
from .urls import Url

Result = TypeVar("Result")
Write = Callable[[int, bytes], None]  # at an offset
ATTEMPTS = 4
FIRST_PAUSE = 0.2  # seconds; it doubles


class FirstRange(NamedTuple):
    """What the first request for a file tells."""

    received: int  # bytes
    size: int  # of the whole file
    version: object  # such as an ETag: later ranges must have the same


def connect(url: Url) -> "Remote":
    """The connection of the URL's session, which is made on first use."""
    with url.session.lock:
        if url.session.remote is None:
            if not find_spec("fsspec") or (url.is_web and not find_spec("aiohttp")):
                raise ImportError(f"{url}: URLs need {extra('remote')}")
            from .web import Web

            url.session.remote = attempt(url, lambda: (Web if url.is_web else Remote)(url))
        remote: Remote = url.session.remote
        return remote


def attempt(url: Url, request: Callable[[], Result]) -> Result:
    """Make a request, again if the connection fails. The library's error is not chained: it holds the URL."""
    for number in range(ATTEMPTS):
        if number:
            time.sleep(FIRST_PAUSE * 2 ** (number - 1))
        try:
            return request()
        except DataError:
            raise
        except Exception as error:
            again, failure = isinstance(error, ConnectionError | TimeoutError), _failure(url, error)
        if not again:
            break
    raise failure


def _failure(url: Url, error: Exception) -> Exception:
    cause = url.scrubbed(getattr(error, "strerror", None) or str(error) or type(error).__name__)
    if isinstance(error, ImportError):
        return ImportError(f"{url}: {cause}")
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError(errno.ENOENT, "No such file or directory", str(url))
    if isinstance(error, PermissionError):
        return PermissionError(errno.EACCES, f"{cause}; check the credentials, and their expiry", str(url))
    return OSError(errno.EIO, cause, str(url))


class Remote:
    """Any of fsspec's file systems, with the credentials and the retries that it is configured with."""

    def __init__(self, url: Url):
        import fsspec

        self._fs = fsspec.core.url_to_fs(url.full)[0]
        self._fs.invalidate_cache()  # fsspec keeps listings for the life of the process

    def look_up(self, url: Url) -> None:
        """Set a URL's `kind` and `size`, as far as they can be known."""
        info = attempt(url, lambda: self._info(url))
        url.kind, url.size = ("folder", None) if info["type"] == "directory" else ("file", info["size"])

    def members(self, folder: Url) -> dict[str, Url]:
        """What a folder holds, by name."""
        path = self._path(folder).rstrip("/")
        found = attempt(folder, lambda: self._fs.ls(path, detail=True))
        return {
            name: folder.child(
                name, *(("folder",) if info["type"] == "directory" else ("file", info["size"]))
            )
            for info in found
            if (name := relative(info["name"], path))
        }

    def sizes(self, folder: Url) -> dict[str, int] | None:
        """The sizes of a folder's files at any depth, by relative path. None if it cannot be listed."""
        path = self._path(folder).rstrip("/")
        # Object stores list a prefix at once. fsspec's own walk would skip a folder that it fails to list.
        find = getattr(type(self._fs), "_find", type(self._fs).find)
        options = {"on_error": "raise"} if find.__module__ in ("fsspec.spec", "fsspec.asyn") else {}
        found = attempt(folder, lambda: self._fs.find(path, detail=True, **options))
        self._fs.invalidate_cache()  # its cached listing is far larger than the sizes
        return {relative(name, path): info["size"] for name, info in found.items()}

    def begin(self, url: Url, length: int, write: Write) -> FirstRange:
        """Fetch a file's first bytes: this many, or all of them."""
        size, version = url.size, None
        if size is None or size > length:
            size, version = self._state(url)
            if url.size not in (None, size):
                raise changed(url)
        if size is None:
            raise DataError(f"{url} has no known size, so a part of it could pass for the whole")
        first = FirstRange(min(size, length), size, version)
        if size:
            self.fetch(url, 0, first.received, first, write)
        return first

    def fetch(self, url: Url, start: int, stop: int, first: FirstRange, write: Write) -> None:
        # One byte past the end shows whether the file has grown.
        data = self._fs.cat_file(self._path(url), start=start, end=stop + (stop == first.size))
        if len(data) != stop - start and self._state(url)[0] != first.size:
            raise changed(url)
        require_length(len(data), stop - start)
        write(start, data)

    def finish(self, url: Url, first: FirstRange) -> None:
        """Check that the parts were those of one file."""
        if self._state(url) != (first.size, first.version):
            raise changed(url)

    def head(self, url: Url, length: int) -> bytes:
        """A file's first bytes, or none if it cannot be read."""
        try:
            return bytes(attempt(url, lambda: self._fs.cat_file(self._path(url), start=0, end=length)))
        except OSError:
            return b""

    def require_writable(self, url: Url) -> None:
        """Fail if the bucket or host is not there, or there are no credentials. Nothing is written."""
        if top := self._path(url).partition("/")[0]:
            try:
                attempt(url, lambda: self._fs.info(top))
            except PermissionError:  # credentials may allow writing but not listing
                return

    def store(self, url: Url, path: str) -> None:
        attempt(url, lambda: self._fs.put_file(path, self._path(url)))

    def _path(self, url: Url) -> str:
        return str(self._fs._strip_protocol(url.full))

    def _info(self, url: Url) -> dict[str, Any]:
        self._fs.invalidate_cache()
        return dict(self._fs.info(self._path(url)))

    def _state(self, url: Url) -> tuple[int | None, object]:
        info = self._info(url)
        return info["size"], [info.get(key) for key in ("ETag", "etag", "generation", "mtime")]


def require_length(received: int, expected: int) -> None:
    if received != expected:
        raise ConnectionError(f"the server sent {received:,} bytes in place of {expected:,}")


def relative(path: str, folder: str) -> str:
    """A path within a folder, or "" if it lies elsewhere."""
    path, folder = path.strip("/"), folder.strip("/")
    return path[len(folder) :].lstrip("/") if not folder or path.startswith(folder + "/") else ""

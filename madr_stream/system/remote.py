"""Requests to object stores and web servers, through fsspec. Errors name the URL without its secrets."""

import errno
import time
import warnings
from collections.abc import Callable
from functools import partial
from html.parser import HTMLParser
from importlib.util import find_spec
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote, urljoin, urlsplit

from ..errors import DataError, extra
from .identity import changed
from .urls import Url

Result = TypeVar("Result")
Write = Callable[[int, bytes], None]  # at an offset
ATTEMPTS = 4
FIRST_PAUSE = 0.2  # seconds; it doubles
_PATIENCE = 60  # seconds without a byte
_STATUSES = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 410: errno.ENOENT}
_BUSY = (408, 429, 500, 502, 503, 504)


class Begun(NamedTuple):
    """What the first request for a file tells."""

    received: int
    size: int
    version: object


def connect(url: Url) -> "Remote":
    with url.session.lock:
        if url.session.remote is None:
            if not find_spec("fsspec") or (url.is_web and not find_spec("aiohttp")):
                raise ImportError(f"{url}: URLs need {extra('remote')}")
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
            if (name := _relative(info["name"], path))
        }

    def sizes(self, folder: Url) -> dict[str, int] | None:
        """Of the files at any depth, by their paths within it. None if they cannot all be listed."""
        path = self._path(folder).rstrip("/")
        # Object stores list a prefix at once. fsspec's own walk would skip a folder that it fails to list.
        walks = getattr(type(self._fs), "_find", type(self._fs).find).__module__ in (
            "fsspec.spec",
            "fsspec.asyn",
        )
        options = {"on_error": "raise"} if walks else {}
        found = attempt(folder, lambda: self._fs.find(path, detail=True, **options))
        self._fs.invalidate_cache()  # or it would keep far more of each file than its size
        return {_relative(name, path): info["size"] for name, info in found.items()}

    def begin(self, url: Url, length: int, write: Write) -> Begun:
        """Fetch a file's first bytes: this many, or all of them."""
        size, version = url.size, None
        if size is None or size > length:
            size, version = self._state(url)
            if url.size not in (None, size):
                raise changed(url)
        if size is None:
            raise DataError(f"{url} has no known size, so a part of it could pass for the whole")
        begun = Begun(min(size, length), size, version)
        if size:
            self.fetch(url, 0, begun.received, begun, write)
        return begun

    def fetch(self, url: Url, start: int, stop: int, begun: Begun, write: Write) -> None:
        # One byte past the end shows whether the file has grown.
        data = self._fs.cat_file(self._path(url), start=start, end=stop + (stop == begun.size))
        if len(data) != stop - start and self._state(url)[0] != begun.size:
            raise changed(url)
        _require_length(len(data), stop - start)
        write(start, data)

    def finish(self, url: Url, begun: Begun) -> None:
        """Check that the parts were those of one file."""
        if self._state(url) != (begun.size, begun.version):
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
            except PermissionError:  # leave to write is not leave to look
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


class Web(Remote):
    """HTTP, on fsspec's session.

    Its own calls would hide a reply's status and headers, and these tell whether a range was honoured.
    """

    def __init__(self, url: Url):
        import fsspec

        self._fs = fsspec.filesystem(url.scheme[:-3].lower())

    def look_up(self, url: Url) -> None:
        async def kind(reply: Any) -> str:
            moved_to = urlsplit(reply.headers.get("Location", "")).path
            return "folder" if moved_to.endswith(f"/{url.rpartition('/')[2]}/") else "file"

        try:
            ask = partial(self._request, "HEAD", url, kind, accepted=range(300, 400), allow_redirects=False)
            url.kind = "folder" if url.endswith("/") else ask()
        except FileNotFoundError:
            url.kind = None
        except Exception:  # a signed URL is for GET alone, and GET will report any other fault
            url.kind = "file"

    def members(self, folder: Url) -> dict[str, Url]:
        """The links on its index page that lead one level down."""

        async def text(reply: Any) -> str:
            return str(await reply.text(errors="replace")) if reply.content_type == "text/html" else ""

        page, links, members = folder.child(""), _Links(), {}
        links.feed(attempt(folder, lambda: self._request("GET", page, text, auto_decompress=True)))
        here = urlsplit(page)
        for link in (urlsplit(urljoin(page, target)) for target in links.targets):
            name = _relative(unquote(link.path), unquote(here.path))
            if link.netloc == here.netloc and name and "/" not in name:
                members[name] = folder.child(name, "folder" if link.path.endswith("/") else "file")
        return members

    def sizes(self, folder: Url) -> None:
        return None

    def begin(self, url: Url, length: int, write: Write) -> Begun:
        async def receive(reply: Any) -> tuple[Begun, bool]:
            if reply.status == 416:  # no range of an empty file exists
                return Begun(0, 0, None), True
            if reply.status == 206:
                _, stop, size = _content_range(reply, 0)
                _require_length(await _copy(reply, 0, write), stop)
                return Begun(stop, size, _version(reply)), True
            size = await _copy(reply, 0, write)
            framed = reply.content_length is not None or "chunked" in reply.headers.get(
                "Transfer-Encoding", ""
            )
            return Begun(size, size, None), framed

        begun, framed = self._request("GET", url, receive, {"Range": f"bytes=0-{length - 1}"}, (416,))
        if not framed:
            self._check_unframed(url, begun.size)
        return begun

    def fetch(self, url: Url, start: int, stop: int, begun: Begun, write: Write) -> None:
        async def receive(reply: Any) -> int:
            if reply.status != 206 or (_content_range(reply, start)[2], _version(reply)) != begun[1:]:
                raise changed(url)
            return await _copy(reply, start, write)

        while start < stop:  # a server may cap the length of a range
            received = self._request("GET", url, receive, {"Range": f"bytes={start}-{stop - 1}"}, (416,))
            _require_length(received, max(1, min(received, stop - start)))
            start += received

    def finish(self, url: Url, begun: Begun) -> None:
        """Each reply has been checked."""

    def head(self, url: Url, length: int) -> bytes:
        async def receive(reply: Any) -> bytes:
            return bytes(await reply.content.read(length))

        try:
            return self._request("GET", url, receive, {"Range": f"bytes=0-{length - 1}"})
        except Exception:
            return b""

    def require_writable(self, url: Url) -> None:
        """Only a PUT would tell."""

    def store(self, url: Url, path: str) -> None:
        async def receive(reply: Any) -> None:
            if reply.method != "PUT":
                raise OSError("the server redirected the upload to a page")

        def put() -> None:
            with open(path, "rb") as file:
                # A signature may cover the content type, and then expects none.
                self._request("PUT", url, receive, data=file, skip_auto_headers=["Content-Type"])

        attempt(url, put)

    def _check_unframed(self, url: Url, received: int) -> None:
        """A reply that ends by closing the connection looks the same if it is cut off."""

        async def length(reply: Any) -> int | None:
            return reply.content_length if reply.ok else None

        if (size := self._request("HEAD", url, length, accepted=range(400, 600))) is None:
            message = f"{url} was sent without its length, so it may have been cut off; check the row count"
            warnings.warn(message, stacklevel=2)
        _require_length(received, received if size is None else size)

    def _request(
        self,
        method: str,
        url: Url,
        receive: Callable[[Any], Any],
        headers: dict[str, str] | None = None,
        accepted: Any = (),
        **options: Any,
    ) -> Any:
        """What the coroutine `receive` makes of the reply. A failure that may pass is a `ConnectionError`."""
        import aiohttp
        import yarl
        from fsspec.asyn import sync

        if "timeout" not in self._fs.client_kwargs:  # by default a whole download has five minutes
            options["timeout"] = aiohttp.ClientTimeout(sock_connect=_PATIENCE, sock_read=_PATIENCE)
        options = {"auto_decompress": False} | options | self._fs.kwargs
        options["headers"] = {"Accept-Encoding": "identity", **options.get("headers", {}), **(headers or {})}
        # Quoting a signed URL again would break its signature.
        address = yarl.URL(url.full, encoded=url.full.isascii() and " " not in url.full)

        async def request() -> Any:
            session = await self._fs.set_session()
            async with session.request(method, address, **options) as reply:
                if reply.status >= 300 and reply.status not in accepted:
                    cause = f"the server answered {reply.status} {reply.reason}"
                    busy = reply.status in _BUSY
                    raise (
                        ConnectionError(cause)
                        if busy
                        else OSError(_STATUSES.get(reply.status, errno.EIO), cause)
                    )
                return await receive(reply)

        try:
            return sync(self._fs.loop, request)
        except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError) as error:
            raise ConnectionError(f"the connection failed: {error}") from None


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.targets: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.targets += [value for name, value in attrs if (tag, name) == ("a", "href") and value]


async def _copy(reply: Any, start: int, write: Write) -> int:
    place = start
    async for piece in reply.content.iter_any():
        write(place, piece)
        place += len(piece)
    return place - start


def _content_range(reply: Any, start: int) -> tuple[int, int, int]:
    """The start, the stop and the file's size."""
    text = reply.headers.get("Content-Range", "")
    numbers = text.removeprefix("bytes ").replace("/", "-").split("-")
    if len(numbers) != 3 or not all(map(str.isdigit, numbers)) or int(numbers[0]) != start:
        raise OSError(f"the server sent the range {text!r} for one from byte {start}")
    return start, int(numbers[1]) + 1, int(numbers[2])


def _version(reply: Any) -> object:
    return reply.headers.get("ETag") or reply.headers.get("Last-Modified")


def _require_length(received: int, expected: int) -> None:
    if received != expected:
        raise ConnectionError(f"the server sent {received:,} bytes in place of {expected:,}")


def _relative(path: str, folder: str) -> str:
    """A path within a folder, or "" if it lies elsewhere."""
    path, folder = path.strip("/"), folder.strip("/")
    return path[len(folder) :].lstrip("/") if not folder or path.startswith(folder + "/") else ""

"""Requests to web servers, with ranges, versions and lengths checked."""

import errno
import warnings
from collections.abc import Callable
from functools import partial
from html.parser import HTMLParser
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

from .identity import changed
from .remote import FirstRange, Remote, Write, attempt, relative, require_length
from .urls import Url

_PATIENCE = 60  # seconds without a byte
_STATUSES = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 410: errno.ENOENT}
_BUSY = (408, 429, 500, 502, 503, 504)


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
        """The links on a folder's index page that lead one level down."""

        async def text(reply: Any) -> str:
            return str(await reply.text(errors="replace")) if reply.content_type == "text/html" else ""

        page, links, members = folder.child(""), _Links(), {}
        links.feed(attempt(folder, lambda: self._request("GET", page, text, auto_decompress=True)))
        here = urlsplit(page)
        for link in (urlsplit(urljoin(page, target)) for target in links.targets):
            name = relative(unquote(link.path), unquote(here.path))
            if link.netloc == here.netloc and name and "/" not in name:
                members[name] = folder.child(name, "folder" if link.path.endswith("/") else "file")
        return members

    def sizes(self, folder: Url) -> None:
        return None

    def begin(self, url: Url, length: int, write: Write) -> FirstRange:
        async def receive(reply: Any) -> tuple[FirstRange, bool]:
            if reply.status == 416:  # no range of an empty file exists
                return FirstRange(0, 0, None), True
            if reply.status == 206:
                _, stop, size = _content_range(reply, 0)
                require_length(await _copy(reply, 0, write), stop)
                return FirstRange(stop, size, _version(reply)), True
            size = await _copy(reply, 0, write)
            chunked = "chunked" in reply.headers.get("Transfer-Encoding", "")
            return FirstRange(size, size, None), chunked or reply.content_length is not None

        first, framed = self._request("GET", url, receive, {"Range": f"bytes=0-{length - 1}"}, (416,))
        if not framed:
            self._check_unframed(url, first.size)
        return first

    def fetch(self, url: Url, start: int, stop: int, first: FirstRange, write: Write) -> None:
        async def receive(reply: Any) -> int:
            if reply.status != 206 or (_content_range(reply, start)[2], _version(reply)) != first[1:]:
                raise changed(url)
            return await _copy(reply, start, write)

        while start < stop:  # a server may cap the length of a range
            received = self._request("GET", url, receive, {"Range": f"bytes={start}-{stop - 1}"}, (416,))
            require_length(received, max(1, min(received, stop - start)))
            start += received

    def finish(self, url: Url, first: FirstRange) -> None:
        """Nothing is left to check: `fetch` compares the size and the version in each reply."""

    def head(self, url: Url, length: int) -> bytes:
        async def receive(reply: Any) -> bytes:
            return bytes(await reply.content.read(length))

        try:
            return self._request("GET", url, receive, {"Range": f"bytes=0-{length - 1}"})
        except Exception:
            return b""

    def require_writable(self, url: Url) -> None:
        """Nothing is checked: HTTP has no test for this short of the upload itself."""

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
        require_length(received, received if size is None else size)

    def _request(
        self,
        method: str,
        url: Url,
        receive: Callable[[Any], Any],
        headers: dict[str, str] | None = None,
        accepted: Any = (),
        **options: Any,
    ) -> Any:
        """The result of the coroutine `receive` on the reply. A transient failure is a `ConnectionError`."""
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
                    if reply.status in _BUSY:
                        raise ConnectionError(cause)
                    raise OSError(_STATUSES.get(reply.status, errno.EIO), cause)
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

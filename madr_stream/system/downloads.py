"""Local copies of URLs. Each byte is fetched once, in ranges, with several requests in flight."""

import errno
import itertools
import os
import posixpath
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from functools import cache, partial
from queue import SimpleQueue
from typing import Any

from .calls import write_at
from .remote import Write, attempt, connect
from .resources import MB
from .temporary import ScratchFolder, scratch_space
from .urls import COPIES, LocalCopy, Url

IN_FLIGHT = 16
_NUMBERS = itertools.count()


@cache
def _waiting() -> "SimpleQueue[Callable[[], None]]":
    """The queue of requests. Its threads are daemons, so that a stalled server cannot hold up Ctrl-C."""
    queue: SimpleQueue[Callable[[], None]] = SimpleQueue()

    def serve() -> None:
        while True:
            queue.get()()

    for _ in range(IN_FLIGHT):
        threading.Thread(target=serve, name="madr-stream-request", daemon=True).start()
    return queue


os.register_at_fork(after_in_child=_waiting.cache_clear)


def _submit(request: Callable[..., Any], *arguments: Any) -> Future[Any]:
    def run() -> None:
        try:
            future.set_result(request(*arguments))
        except BaseException as error:
            future.set_exception(error)

    future: Future[Any] = Future()
    _waiting().put(run)
    return future


class Download:
    """One file's download, which begins at once. `memory` bounds the ranges that are in flight."""

    def __init__(self, url: Url, memory: int):
        self.cancelled, self._remote = False, connect(url)
        self._length = max(MB, min(8 * MB, memory // (8 * IN_FLIGHT)))
        folder = url.session.folder = url.session.folder or ScratchFolder()
        ending = re.sub(r"[^\w.]", "_", posixpath.basename(url)[-40:])  # which may tell the format
        self._path = LocalCopy(os.path.join(folder.path, f"{next(_NUMBERS)}-{ending}"))
        self._path.url, self._path.folder = str(url), folder
        COPIES[os.path.join(folder.path, os.path.basename(self._path))] = self._path
        with scratch_space():
            open(self._path, "xb").close()
        self._first: Any = None  # the first range; it stays None if there is no such file
        self._pending: Future[Any] | None = _submit(self._begin, url)

    @classmethod
    def of(cls, url: Url, memory: int) -> "Download":
        """The download that the URL's session already has, or a new one."""
        with url.session.lock:
            download: Download | None = url.session.downloads.get(url.path)
            if download is None or download.cancelled:
                download = url.session.downloads[url.path] = cls(url, memory)
            return download

    def result(self, url: Url) -> LocalCopy:
        """Wait for the whole file, and give its local copy."""
        if pending := self._pending:
            try:
                for other in (others := pending.result()):
                    other.result()
                if others:
                    attempt(url, partial(self._remote.finish, url, self._first))
            except BaseException:
                self.cancelled = True
                with url.session.lock:  # its errors refer to the session, and would keep the copies alive
                    url.session.downloads.pop(url.path, None)
                raise
            self._pending = None  # free the futures: a store may have a million downloads
        if self._first is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(url))
        return self._path

    def _begin(self, url: Url) -> list[Future[None]]:
        """Fetch the first range, and ask for the others."""
        try:
            first = self._first = self._receive(
                url, partial(self._remote.begin, url, self._length), os.O_TRUNC
            )
        except FileNotFoundError:
            return []
        parts = (
            partial(self._remote.fetch, url, start, min(first.size, start + self._length), first)
            for start in range(first.received, first.size, self._length)
        )
        return [_submit(self._receive, url, part) for part in parts]

    def _receive(self, url: Url, request: Callable[[Write], Any], flags: int = 0) -> Any:
        def write(descriptor: int, offset: int, data: bytes) -> None:
            if self.cancelled:
                raise CancelledError
            with scratch_space():
                write_at(descriptor, data, offset)

        def once() -> Any:
            if self.cancelled:
                raise CancelledError
            descriptor = os.open(self._path, os.O_WRONLY | flags)
            try:
                return request(partial(write, descriptor))
            finally:
                os.close(descriptor)

        return attempt(url, once)


def is_present(url: Url) -> bool:
    """Whether a small file can be read. It is then kept."""
    try:
        return bool(Download.of(url, 0).result(url))
    except (FileNotFoundError, PermissionError):
        return False


def local_copies(paths: Sequence[str], memory: int) -> list[str]:
    """The paths, with each URL of a file replaced by its download."""
    wanted = [path for path in paths if isinstance(path, Url) and path.kind != "store"]
    downloads: list[Download] = []
    try:
        downloads.extend(Download.of(url, memory) for url in wanted)
        copies = {url: download.result(url) for url, download in zip(wanted, downloads, strict=True)}
    except BaseException:
        for download in downloads:
            download.cancelled = True
        raise
    return [copies.get(path, path) if isinstance(path, Url) else path for path in paths]

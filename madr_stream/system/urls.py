"""URLs in place of paths. As text they have no secrets, so no message or file can hold one by mistake."""

import os
import re
import threading
import uuid
from collections.abc import Callable, Sequence
from typing import Any, Self
from urllib.parse import quote, unquote, urlsplit
from weakref import WeakValueDictionary

from ..errors import ParameterError

# A scheme of one letter would be a drive. The first group is fsspec's chaining, as in simplecache::s3://.
_SCHEME = r"(?:\w+::)*[A-Za-z][A-Za-z0-9+.-]+://"
_PARTS = re.compile(rf"\s*({_SCHEME})([^/?]*@|)(.*)", re.DOTALL)  # the scheme, any user info, and the rest
# In a:12/b@c/d, either a:12 is a host and its port, or 12/b is a password.
_AMBIGUOUS = re.compile(rf"\s*{_SCHEME}(?!\[)[^/?#]*:[^/?#]*[/?#].*@", re.DOTALL)
_WEB = ("http://", "https://")


class Session:
    """What a URL that the user gave shares with the files under it: a connection, and their downloads."""

    def __init__(self, token: str):
        self.token, self.lock = token, threading.RLock()
        self._holders = 0
        self.remote: Any = None
        self.folder: Any = None
        self.downloads: dict[str, Any] = {}

    def hold(self) -> Callable[[], None]:
        """Keep the copies until the function that this gives is called."""
        with self.lock:
            self._holders += 1
        return self._release

    def _release(self) -> None:
        """The last holder stops the downloads, and deletes the copies."""
        with self.lock:
            self._holders -= 1
            if self._holders:
                return
            for download in self.downloads.values():
                download.cancelled = True
            if self.folder:
                self.folder.remove()
            self.folder, self.downloads = None, {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _session, (self.token,)  # a worker's tasks then share their copies


_SESSIONS: WeakValueDictionary[str, Session] = WeakValueDictionary()


def _session(token: str) -> Session:
    return _SESSIONS.setdefault(token, Session(token))


class Url(str):
    """The text is the URL without its user info and query. Only `full` has them."""

    scheme: str
    user: str
    path: str  # from the host on
    query: str
    session: Session
    kind: str | None = None  # "file", "folder" or "store", once it is known
    size: int | None = None
    files: "list[Url] | None" = None  # of a folder or a pattern, once it is listed
    share = (0.0, 1.0)  # the fractions of its rows that this process will read

    @classmethod
    def of(cls, scheme: str, user: str, path: str, query: str, session: Session) -> Self:
        url = cls(scheme + path)
        url.scheme, url.user, url.path, url.query, url.session = scheme, user, path, query, session
        return url

    @property
    def full(self) -> str:
        return self.scheme + self.user + self.path + self.query

    @property
    def is_web(self) -> bool:
        return self.scheme.lower() in _WEB

    def at(self, path: str) -> "Url":
        """Another path, with the same secrets."""
        return Url.of(self.scheme, self.user, path, self.query, self.session)

    def child(self, name: str, kind: str | None = None, size: int | None = None) -> "Url":
        parent = self.path if self.path.endswith("/") or not self.path else self.path + "/"
        child = self.at(parent + (quote(name, "/=") if self.is_web else name))
        child.kind, child.size = kind, size
        return child

    def scrubbed(self, text: str) -> str:
        """A library's message about this URL, without its secrets."""
        values = (pair.rpartition("=")[2] or pair for pair in re.split("[?&#;]", self.query))
        secrets = {*re.split("[:/@]", self.user), *values}
        text = redacted(text)
        for secret in sorted({*secrets, *map(unquote, secrets)}, key=len, reverse=True):
            text = text.replace(secret, "***") if len(secret) > 2 else text
        return text

    def __eq__(self, other: object) -> bool:
        return self.full == other.full if isinstance(other, Url) else str(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return Url, (str(self),), vars(self)


class LocalCopy(str):
    """The path of a URL's download. It prints as the URL."""

    url: str
    folder: object  # keeps the scratch folder alive

    def __str__(self) -> str:
        return self.url

    def __format__(self, spec: str) -> str:
        return format(self.url, spec)

    def __repr__(self) -> str:
        return repr(self.url)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (self.url,)


COPIES: WeakValueDictionary[str, LocalCopy] = WeakValueDictionary()  # by their paths


def located(path: "str | os.PathLike[str]") -> str:
    """A path as it is, and a URL as a `Url`. A URL whose secrets cannot be told apart is refused."""
    text = os.fspath(path)
    if not isinstance(path, str) and not os.path.exists(text):  # pathlib makes one slash of two
        text = re.sub(r"^([a-z][a-z0-9]+:/)(?!/)", r"\1/", text)
    if isinstance(text, Url) or not (parts := _PARTS.fullmatch(text)):
        return text
    scheme, user, rest = parts.groups()
    if scheme.lower() == "file://":
        return unquote(urlsplit(text).path)
    is_web = scheme.lower() in _WEB
    if "::" in scheme or (not is_web and re.search(f"::{_SCHEME}", text)):
        raise ParameterError(f"{scheme}... is a chain of URLs; give the URL of the file itself")
    if _AMBIGUOUS.match(text):
        raise ParameterError(
            f"it is unclear where the password ends in {scheme}..., or whether it has one; in a password, "
            "write / as %2F, ? as %3F and # as %23, and write an @ after the host as "
            + ("%40" if is_web else "the wildcard ?")
        )
    path = _without_query(scheme, rest)
    return Url.of(scheme, user, path, rest[len(path) :], _session(uuid.uuid4().hex))


def _without_query(scheme: str, rest: str) -> str:
    # Elsewhere than on the web, a ? may be part of a pattern.
    return re.split(
        r"[?#]|;\w+=" if scheme.lower() in _WEB else rf"\?[^/?=]*=|::{_SCHEME}", rest, maxsplit=1
    )[0]


def _without_secrets(url: str) -> str:
    parts = _PARTS.fullmatch(url)
    assert parts
    return parts[1] + ("..." if _AMBIGUOUS.match(url) else _without_query(parts[1], parts[3]))


def shown(path: str) -> str:
    """How messages refer to a file, which may be a URL's download."""
    return str(COPIES.get(path, path))


def unescaped(path: str) -> str:
    """The path, with a web URL's percent escapes decoded."""
    return unquote(text) if (text := str(path)).lower().startswith(_WEB) else text


def redacted(text: str) -> str:
    """A message with the secrets of its URLs left out."""
    return re.sub(rf"(?!file:)\b{_SCHEME}[^\s]*[^\s'\",.;:)>]", lambda url: _without_secrets(url[0]), text)


def fetched(paths: Sequence[str], memory: int = 1 << 30) -> list[str]:
    """The paths, with each URL of a file replaced by its download."""
    if not any(isinstance(path, Url) for path in paths):
        return list(paths)
    from .downloads import local_copies

    return local_copies(paths, memory)

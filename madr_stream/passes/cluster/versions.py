"""Telling whether a worker's file is the one that the data set was opened with, or a copy of it."""

import os
import socket
import zlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ...system.calls import read_at
from ...system.identity import FileIdentity, changed

_SAMPLE_BYTES = 4096


class Version(NamedTuple):
    """A file as one machine sees it."""

    host: str
    inode: int
    size: int
    modified_ns: int
    checksum: int  # of its start, middle and end


def versions(paths: Iterable[str]) -> dict[str, Version]:
    """Of the files that can be read here."""
    found = {}
    for path in paths:
        if os.path.isfile(path) and os.access(path, os.R_OK):
            with open(path, "rb", buffering=0) as file:
                _, inode, size, modified_ns = FileIdentity.of(file.fileno())
                places = 0, size // 2, max(0, size - _SAMPLE_BYTES)
                sample = b"".join(read_at(file.fileno(), _SAMPLE_BYTES, place) for place in places)
            found[path] = Version(socket.gethostname(), inode, size, modified_ns, zlib.crc32(sample))
        elif os.path.isdir(path):
            found[path] = _of_store(path)
    return found


def _of_store(path: str) -> Version:
    """The checksum is of its files' names and sizes."""
    size = modified_ns = checksum = 0
    for folder, _, names in os.walk(path):
        for file in (os.path.join(folder, name) for name in names):
            identity = FileIdentity.of(file)
            size, modified_ns = size + identity.size, max(modified_ns, identity.modified_ns)
            checksum += zlib.crc32(os.fsencode(f"{file[len(path) :]} {identity.size}"))
    return Version(socket.gethostname(), os.stat(path).st_ino, size, modified_ns, checksum)


def require_unchanged(known: Mapping[str, frozenset[Version]]) -> None:
    """A machine that had a file must have the same one. On any other, only the inode may differ."""
    for path, now in versions(known).items():
        here = [each for each in known[path] if each.host == now.host]
        copies = here or [each._replace(host=now.host, inode=now.inode) for each in known[path]]
        if now not in copies:
            raise changed(path)

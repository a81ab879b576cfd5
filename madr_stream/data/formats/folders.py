"""Folders and patterns, on a disk or at a URL, as the files and Zarr stores that they hold."""

import glob
import os
import re
import warnings
from fnmatch import fnmatchcase
from typing import NamedTuple

from ...errors import DataError
from ...system.threads import in_order
from ...system.urls import Url
from ..source import listing
from .detection import ZARR_MARKERS, is_named_store, is_zarr_folder, named_format

_HIDDEN = (".", "_")  # as in _SUCCESS, _metadata and .part-0.crc
# These keep files that are no longer part of the table.
_LOGGED = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}
_LISTINGS_AT_ONCE = 16


class _Member(NamedTuple):
    path: str
    is_folder: bool


def files_of(path: str, format: str | None = None) -> list[str]:
    """The path itself, unless it is a folder or a pattern that matches something. A store is one file."""
    if isinstance(path, Url):
        if path.files is None and not _is_single(path, format):
            path.files = _data_files(path, _matches(path) if _is_pattern(path) else _within(path))  # type: ignore[assignment]
        return list(path.files or [path])
    if os.path.isdir(path):
        return [path] if is_zarr_folder(path) or format == "zarr" else _data_files(path, _within(path))
    if os.path.exists(path) or not (matches := sorted(glob.glob(path, recursive=True))):
        return [path]
    root = next(part for part in _parents(path) if glob.escape(part) == part)
    _require_no_log(root, _members(root))
    matches = [
        each for each in matches if not any(map(_is_marker, os.path.relpath(each, root).split(os.sep)))
    ]
    files = [file for match in matches for file in (_within(match) if os.path.isdir(match) else [match])]
    return _data_files(path, _outside_stores(list(dict.fromkeys(map(os.path.normpath, files)))))


def _parents(path: str) -> list[str]:
    parent = os.path.dirname(path)
    return [parent, *_parents(parent)] if parent not in ("", path) else [os.curdir]


def _outside_stores(paths: list[str]) -> list[str]:
    """The paths that are not inside a store, which ** also matches."""
    stores = set(filter(os.path.isdir, paths))
    return [path for path in paths if stores.isdisjoint(_parents(path))] if stores else paths


def _is_marker(name: str) -> bool:
    """Whether a name is hidden, like _SUCCESS. A partition such as _year=2020 is not."""
    return name.startswith("." if "=" in name else _HIDDEN) and name not in (os.curdir, os.pardir)


def _members(folder: str) -> dict[str, _Member]:
    if isinstance(folder, Url):
        from ...system.remote import connect

        found = connect(folder).members(folder)
        return {name: _Member(url, url.kind == "folder") for name, url in found.items()}
    with os.scandir(folder) as entries:
        return {entry.name: _Member(entry.path, entry.is_dir()) for entry in entries}


def _within(folder: str) -> list[str]:
    """All files at any depth, in the order in which PyArrow and pandas read them."""

    def members(folder: str) -> dict[str, _Member] | None:
        found = {} if is_named_store(folder) else _members(folder)
        return None if is_named_store(folder) or not found.keys().isdisjoint(ZARR_MARKERS) else found

    files, level = [], [folder]
    while level:
        folders, level = level, []
        threads = min(len(folders), _LISTINGS_AT_ONCE) if isinstance(folder, Url) else 1
        for each, found in zip(folders, in_order(members, folders, threads), strict=True):
            if found is None:
                files.append(_as_store(each))
                continue
            _require_no_log(each, found)
            for path, is_folder in (member for name, member in found.items() if not _is_marker(name)):
                (level if is_folder else files).append(path)
    return sorted(files)


def _require_no_log(folder: str, members: dict[str, _Member]) -> None:
    kinds = [kind for marker, kind in _LOGGED.items() if marker in members]
    if (log := members.get("metadata")) and log.is_folder:
        kinds += ["Iceberg" for name in _members(log.path) if name.endswith(".metadata.json")]
    if kinds:
        raise DataError(
            f"{folder} is a table of {kinds[0]}, whose log says which of its files count; "
            "open it with Polars or DuckDB, and pass that to fit"
        )


def _data_files(name: str, files: list[str]) -> list[str]:
    """The files that are named as data if there are any, and otherwise all but models."""
    files = [file for file in files if not _is_empty(file)] or files
    is_data = {file: bool(named_format(file) or is_store(file)) for file in files}
    named = [file for file in files if is_data[file]]
    others = [file for file in files if not is_data[file] and not file.endswith(".madr")]
    if not (named or others):
        raise DataError(f"{name} holds no data files")
    if named and others:
        warnings.warn(f"{name}: left out {listing(others, 3)}, as not named like data files", stacklevel=2)
    return named or others


def is_store(path: str) -> bool:
    """Whether one of `files_of` is a Zarr store that is not zipped."""
    return path.kind == "store" if isinstance(path, Url) else os.path.isdir(path)


def _is_empty(file: str) -> bool:
    return not is_store(file) and (file.size if isinstance(file, Url) else os.path.getsize(file)) == 0


def _as_store(folder: str) -> str:
    if isinstance(folder, Url):
        folder.kind = "store"
    return folder


def _is_pattern(url: Url) -> bool:
    return url.kind is None and bool(re.search(r"[*?\[]", url.path.partition("/")[2]))


def _is_single(url: Url, format: str | None) -> bool:
    """Whether a URL is one file or one store. This sets its `kind`, unless it is a pattern."""
    from ...system.downloads import is_present
    from ...system.remote import connect

    if url.kind is None and not _is_pattern(url):
        if is_named_store(url) or (format == "zarr" and not url.lower().endswith(".zip")):
            url.kind = "store"
        elif url.is_web and named_format(url):
            url.kind = "file"
        else:
            connect(url).look_up(url)
        # A web server need not list a folder, or even know of it.
        may_be_store = url.kind == "folder" or (url.kind is None and url.is_web)
        if may_be_store and any(is_present(url.child(name, "file")) for name in ZARR_MARKERS):
            url.kind = "store"
        url.kind = url.kind or "file"
    return url.kind in ("file", "store")


def _matches(pattern: Url) -> list[str]:
    """The files that a URL's pattern matches, as in `glob`. A listing that fails is an error."""
    parts = pattern.path.rstrip("/").split("/")
    fixed = next(at for at, part in enumerate(parts) if at and re.search(r"[*?\[]", part))

    def below(folder: str, parts: list[str]) -> list[str]:
        if not parts or (parts[0] == "**" and (parts == ["**"] or is_named_store(folder))):
            return _within(folder) if parts in ([], ["**"]) else []
        members = _members(folder)
        _require_no_log(folder, members)
        found = []
        for name, (path, is_folder) in sorted(members.items()):
            deep = parts[0] == "**"
            wanted, *rest = parts[deep:]
            if not _is_marker(name) and (fnmatchcase(name, wanted) or name == wanted):
                found += below(path, rest) if is_folder else [] if rest else [path]
            if not _is_marker(name) and deep and is_folder:
                found += below(path, parts)
        return found

    return list(dict.fromkeys(below(pattern.at("/".join(parts[:fixed]) + "/"), parts[fixed:])))

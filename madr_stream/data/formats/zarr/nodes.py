"""A store's groups and arrays, from their metadata."""

import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ....errors import DataError
from .codecs import Metadata, codec_names, parsed
from .stores import Store

_PARTS = ("data", "indices", "indptr", "values", "mask")  # of AnnData's matrices and nullable columns


class Node:
    """A group or an array, with as much of h5py's interface as `Hierarchy` needs."""

    def __init__(self, store: Store, path: str, key: str, metadata: Metadata, parent: "Node | None"):
        self.store, self.path, self.key, self.metadata, self.parent = store, path, key, metadata, parent
        self.prefix, self.format = path and path + "/", metadata["zarr_format"]
        self.label = f"{store.name}: {path}" if path else store.name
        self.is_group = "shape" not in metadata
        self.root: Node = parent.root if parent else self
        self.guesses: Sequence[str] = ()  # of the root: paths to try if the store cannot be listed
        self._children: dict[str, Node | None] = {}

    @classmethod
    def open(cls, store: Store, path: str = "", parent: "Node | None" = None) -> "Node | None":
        for key in _metadata_keys(path, parent.format if parent else None):
            if (metadata := _document(store, key)) is not None:
                if metadata.get("zarr_format") not in (2, 3):
                    raise DataError(f"{store.name}: {key} is not metadata of Zarr 2 or 3")
                return cls(store, path, key, metadata, parent)
        return None

    @cached_property
    def attrs(self) -> dict[str, Any]:
        own = (
            self.metadata.get("attributes")
            if self.format == 3
            else _document(self.store, f"{self.prefix}.zattrs")
        )
        return own or {}

    @cached_property
    def array(self) -> Any:
        """The array as the zarr library understands it."""
        if "pickle" in codec_names(self.metadata):
            raise DataError(f"{self.label} holds pickled Python objects, which are never loaded")
        try:
            return parsed(self.metadata)
        except Exception as error:  # of many kinds, and from any codec
            raise DataError(f"{self.label} has metadata that the zarr library cannot read: {error}") from None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.array.dtype

    def get(self, path: str, default: Any = None) -> Any:
        name, _, rest = path.partition("/")
        if name not in self._children:
            valid = (
                self.is_group
                and name not in ("", ".", "..")
                and (self._listed is None or name in self._listed)
            )
            self._children[name] = Node.open(self.store, self.prefix + name, self) if valid else None
        child = self._children[name]
        return default if child is None else child.get(rest, default) if rest else child

    def __getitem__(self, path: str) -> "Node":
        child: Node | None = self.get(path)
        if child is None:
            raise DataError(f"{self.label} lacks its `{path}`; copy or write the store again")
        return child

    def __contains__(self, path: str) -> bool:
        return self.get(path) is not None

    def names(self) -> Iterator[tuple[str, bool]]:
        """A group's possible members, and whether each is known to belong there."""
        known = {*(self._listed or ()), *self._below(self.root._consolidated), *self._columns()}
        guessed = {*self._below(self.root.guesses), *_PARTS * ("encoding-type" in self.attrs and not known)}
        names = sorted(known | guessed if self._listed is None else known)
        keys = (key for name in names for key in _metadata_keys(self.prefix + name, self.format))
        self.store.expect([*keys, *(f"{self.prefix}{name}/.zattrs" for name in known if self.format == 2)])
        return ((name, name in known) for name in names if not name.startswith("."))

    @cached_property
    def _listed(self) -> set[str] | None:
        names = self.store.folders(self.prefix)
        return None if names is None else set(names)

    @cached_property
    def _consolidated(self) -> list[str]:
        """The paths in the root's summary. The rest of it may be out of date, and is not used."""
        if self.format == 3:
            return list((self.metadata.get("consolidated_metadata") or {}).get("metadata", ()))
        keys = (_document(self.store, ".zmetadata") or {}).get("metadata", ())
        return [key.rpartition("/")[0] for key in keys if "/" in key]

    def _columns(self) -> list[str]:
        return [name for name in self.attrs.get("column-order", ()) if "/" not in name]

    def _below(self, paths: Sequence[str]) -> set[str]:
        return {path[len(self.prefix) :].partition("/")[0] for path in paths if path.startswith(self.prefix)}


def _metadata_keys(path: str, format: int | None) -> list[str]:
    names = ("zarr.json",) * (format != 2) + (".zarray", ".zgroup") * (format != 3)
    return [f"{path}/{name}".lstrip("/") for name in names]


def _document(store: Store, key: str) -> dict[str, Any] | None:
    if (text := store.get(key)) is None:
        return None
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError) as error:
        raise DataError(f"{store.name}: {key} is damaged: {error}; copy or write it again") from None

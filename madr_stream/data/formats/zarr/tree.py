"""What a Zarr store holds, by the conventions of AnnData and xarray."""

import base64
import posixpath
import struct
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ....errors import DataError
from ....system.identity import WatchedFile
from ....system.resources import Resources
from ...source import ReadOptions, Schema, Source
from ...storage.matrix import CsrArrays
from ...storage.stored import Stored, stored
from ...storage.tiles import BandCache
from ..catalog import USUAL_NAMES, Catalog
from ..conventions import unpacked
from ..detection import ZARR_MARKERS
from ..entries import Entry, refused
from ..hierarchy import Hierarchy, given_names
from .absent import check_dense, check_sparse
from .arrays import Chunked
from .codecs import codec_names
from .nodes import Node
from .stores import open_store

_UNSHOWN = ("bytes", "sharding_indexed")


def open_zarr(
    path: str,
    options: ReadOptions,
    model: Schema | None,
    resources: Resources,
    cache: BandCache,
    need_target: bool,
) -> Source:
    """The rows of a Zarr store. The stores of one data set share a `cache`."""
    tree = ZarrTree(path, resources, cache)
    remembered = given_names(ReadOptions(model.features, model.target, model.weights)) if model else []
    tree.root.guesses = [*USUAL_NAMES, "obs", "var", *given_names(options), *remembered]
    source = Catalog(path, tree.entries(options), options, model, need_target, tree.watched).source()
    source.layout = f"Zarr {tree.root.format}, {source.layout}"
    return source


class ZarrTree(Hierarchy):
    def __init__(self, path: str, resources: Resources, cache: BandCache | None = None):
        store = open_store(path, resources.memory)
        store.expect([*ZARR_MARKERS, ".zattrs", ".zmetadata"])
        root = Node.open(store)
        if root is None:
            raise DataError(f"{path} is not a Zarr store: no zarr.json, .zgroup or .zarray can be read in it")
        super().__init__(str(path), root, resources)
        self._cache = cache or BandCache(resources.memory // 4)
        self.watched: list[WatchedFile] = []  # the metadata of the arrays that have been opened

    def is_group(self, item: Any) -> bool:
        return isinstance(item, Node) and item.is_group

    def members(self, group: Node) -> Iterator[tuple[str, Any]]:
        for name, belongs in group.names():
            try:
                if child := group.get(name):
                    child.attrs, child.is_group or child.array  # noqa: B018  (parse them, to catch faults)
                    yield name, child
                elif belongs:
                    yield name, refused("is missing, or its metadata is; copy or write the store again")
            except DataError as error:
                cause = str(error).removeprefix(f"{self.name}: ").removeprefix(group.prefix + name + " ")
                yield name, refused(f"cannot be read: {cause}")

    def parent(self, item: Node) -> tuple[Node, str]:
        return item.parent or item, posixpath.basename(item.path)

    def label(self, item: Node) -> str:
        return item.label

    def attribute(self, item: Node, name: str) -> Any:
        value = item.attrs.get(name)
        if name != "_FillValue" or item.is_group:
            return value
        # xarray keeps it as the fill value in format 2, and a float in base 64 in format 3.
        if value is None and "_ARRAY_DIMENSIONS" in item.attrs:
            return item.array.fill_value
        if isinstance(value, str) and len(value) == 12 and value.endswith("="):
            return struct.unpack("<d", base64.b64decode(value))[0]
        return value

    def layout(self, array: Node) -> str:
        shards = f" in shards of {array.array.shards}" if array.array.shards else ""
        codecs = [name for name in dict.fromkeys(codec_names(array.metadata)) if name not in _UNSHOWN]
        return ", ".join([f"chunks of {array.array.chunks}{shards}", *codecs])

    def array_entry(self, array: Node, attributes: set[str]) -> Entry | None:
        entry = super().array_entry(array, attributes)
        axes = array.attrs.get("_ARRAY_DIMENSIONS") or array.metadata.get("dimension_names")
        is_coordinate = axes == [posixpath.basename(array.path)]
        return replace(entry, guessable=False) if entry and is_coordinate else entry

    def elements(self, array: Node) -> Stored:
        check_dense(chunked := self._chunked(array))
        return _unless_empty(chunked)

    def mask(self, array: Node) -> Stored:
        check_dense(chunked := self._chunked(array), often_zero=True)
        return _unless_empty(chunked)

    def numbers(self, array: Node, transposed: bool = False) -> Stored:
        values = self._unpacked(self.elements(array), array)
        return stored(values.view(0, values.shape[0]).T) if transposed else values  # a vector that is a row

    def sparse_arrays(self, group: Node, parts: tuple[str, ...]) -> CsrArrays:
        values, indices, offsets = arrays = [self._chunked(group[part]) for part in parts]
        if all(len(each.shape) == 1 and each.dtype.kind in "fiub" for each in arrays):  # or they are refused
            check_sparse(values, indices, offsets)
        return self._unpacked(_unless_empty(values), group[parts[0]]), _unless_empty(indices), offsets

    def texts(self, array: Node) -> Iterable[str] | None:
        field = array.dtype.names and array.dtype.names[0]
        if (array.dtype[field] if field else array.dtype).kind not in "SOUT":
            return None
        chunked = self._chunked(array)
        if not chunked.present.all():
            raise DataError(f"{array.label} lacks some of its chunks; copy or write it again")
        texts = [text for tile in chunked.tiles() for text in (tile[field] if field else tile).tolist()]
        return (
            each.decode(errors="replace") if isinstance(each, bytes) else each
            for each in texts[: array.shape[0]]
        )

    def require_no_lost_names(self, group: Node) -> None:
        if group.attrs.get("encoding-type") in ("anndata", "raw"):
            raise DataError(
                f"{group.label} lacks the index of `var`, which names its columns, or that may not be read; "
                "copy or write the store again"
            )

    def _chunked(self, node: Node) -> Chunked:
        chunked = Chunked(
            node.store, node.prefix, node.label, node.metadata, node.array, self._cache, self.resources
        )
        chunked.files = node.store.watched(node.key)
        self.watched += chunked.files
        return chunked

    def _unpacked(self, values: Stored, array: Node) -> Stored:
        return unpacked(values, array.label, partial(self.attribute, array))


def _unless_empty(array: Chunked) -> Stored:
    return array if all(array.shape) else stored(np.empty(array.shape, array.dtype))

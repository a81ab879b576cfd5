"""What a tree of groups and arrays holds, by the conventions that HDF5 files and Zarr stores share."""

import json
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable
from dataclasses import fields
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from ...errors import DataError
from ...system.resources import Resources
from ..source import MAX_FEATURES, ReadOptions, Schema
from ..storage.matrix import CsrArrays
from ..storage.stored import Field, Stored, stored
from .conventions import Masked
from .entries import CATEGORICAL, Entry, is_enumeration, record_columns, refused, text_entry

MOST_OBJECTS = 10_000
ORIGIN = "madr_stream_schema"  # the attribute in which `convert` keeps how its input was read
_CSR = ("data", "indices", "indptr")
# Attributes that would change what the entries of a sparse matrix, or its gaps, stand for.
_NEUTRAL = {"scale_factor": 1, "add_offset": 0, "fill_value": 0, "_FillValue": 0}
# AnnData's side data, which is used only when it is named.
_ASIDE = ("layers", "obsm", "obsp", "raw", "raw.X", "raw.var", "raw.varm", "uns", "var", "varm", "varp")


class Hierarchy(ABC):
    """Finds the entries of a tree whose objects behave as h5py's do.

    All have `attrs`. A group has `get`, `in` and `[]` for paths, and an array has `shape` and `dtype`.
    """

    def __init__(self, name: str, root: Any, resources: Resources):
        self.name, self.root, self.resources = name, root, resources

    @abstractmethod
    def is_group(self, item: Any) -> bool: ...

    @abstractmethod
    def members(self, group: Any) -> Iterable[tuple[str, Any]]:
        """Each member's name, and the member, or a refused `Entry` if it cannot be opened."""

    @abstractmethod
    def parent(self, item: Any) -> tuple[Any, str]:
        """The group that holds an object, and the object's name in it."""

    @abstractmethod
    def label(self, item: Any) -> str:
        """How errors refer to an object."""

    @abstractmethod
    def attribute(self, item: Any, name: str) -> Any:
        """An attribute, with text as `str`, or None."""

    @abstractmethod
    def layout(self, array: Any) -> str:
        """How an array is stored, in words."""

    @abstractmethod
    def elements(self, array: Any) -> Stored:
        """The elements as they are stored, whatever their type."""

    @abstractmethod
    def numbers(self, array: Any, transposed: bool = False) -> Stored:
        """The numbers that an array stands for, with NaN where they are missing."""

    @abstractmethod
    def texts(self, array: Any) -> Iterable[str] | None:
        """A vector's strings, or those of its first field. None if it holds something else."""

    def entries(self, options: ReadOptions) -> dict[str, Entry]:
        """Everything in the tree, breadth first and through links."""
        entries: dict[str, Entry] = {}
        queue = deque([("", self.root)])
        seen: set[Any] = set()
        while queue:
            name, item = queue.popleft()
            if len(entries) + len(seen) > MOST_OBJECTS:
                return self._wanted(options)
            if entry := item if isinstance(item, Entry) else self.entry(item):
                entries[name] = entry
            elif self.is_group(item) and item not in seen:
                seen.add(item)
                for key, child in self._in_order(item):
                    if not key.startswith(("#", "_i_", "__categories")):  # MATLAB's, PyTables', AnnData's own
                        queue.append((f"{name}/{key}".lstrip("/"), child))
        is_anndata = self.is_group(self.root) and "obs" in self.root and "var" in self.root
        return self._annotated(entries) if is_anndata else entries

    def entry(self, item: Any) -> Entry | None:
        """What an object is, or None if it is a plain group or of no interest."""
        attributes = set(item.attrs)
        encoding = self.attribute(item, "encoding-type") if "encoding-type" in attributes else None
        if encoding == "categorical" or "categories" in attributes:
            return refused(CATEGORICAL)
        if encoding == "nullable-string-array":  # its mask must not pass for a target
            return text_entry()
        if not self.is_group(item):
            return self.array_entry(item, attributes)
        if encoding in ("nullable-integer", "nullable-boolean"):
            values, mask = item["values"], item["mask"]
            return Entry(
                "array", values.shape, encoding, lambda *_: Masked(self.numbers(values), self.mask(mask))
            )
        return self.group_entry(item, attributes)

    def array_entry(self, array: Any, attributes: set[str]) -> Entry | None:
        if not array.shape:
            return None
        try:
            dtype = array.dtype
        except (TypeError, ValueError):
            return refused("has a type that NumPy lacks")
        if dtype.names and len(array.shape) == 1:
            shape, layout = (*array.shape, len(dtype.names)), f"table, {self.layout(array)}"
            return Entry("table", shape, layout, lambda: record_columns(self.elements(array)))
        shape, dtype = array.shape + dtype.shape, dtype.base
        if dtype.kind in "SOUT":
            return text_entry()
        if is_enumeration(dtype):
            return refused(CATEGORICAL)
        if dtype.kind not in "fiub":
            return refused(f"holds {dtype}, not real numbers")
        return Entry(
            "array",
            shape,
            f"dense {dtype.name}, {self.layout(array)}",
            partial(self.numbers, array),
            partial(self._feature_names, array),
            self.attribute(array, "column") if "column" in attributes else None,
            self._origin(array) if ORIGIN in attributes else {},
        )

    def group_entry(self, group: Any, attributes: set[str]) -> Entry | None:
        order = self.attribute(group, "encoding-type") if "encoding-type" in attributes else None
        if absent := next((part for part in _CSR if part not in group), None):
            is_sparse = order in ("csr_matrix", "csc_matrix")
            return refused(f"is a sparse matrix whose `{absent}` is missing") if is_sparse else None
        order = order or self.attribute(group, "h5sparse_format") or self.attribute(group, "format")
        shape = group.attrs.get("shape", group.attrs.get("h5sparse_shape", group.get("shape")))
        if (
            shape is None
            or np.shape(shape) != (2,)
            or np.asarray(shape).dtype.kind not in "iu"
            or min(shape) < 0
        ):
            return refused("is a sparse matrix without a shape; give it a `shape` attribute of two integers")
        n, d = map(int, shape)
        if "barcodes" in group:  # 10x: CSC of features by rows
            n, d, order = d, n, "csr"
        elif order is None:
            order = "csr" if group["indptr"].shape[:1] != (d + 1,) or n == d else "csc"
        if order[:3] not in ("csr", "csc"):
            return refused(f"is a sparse matrix in the format {order}, not CSR or CSC")
        return self.sparse_entry(group, _CSR, (n, d), order[:3])

    def sparse_entry(self, group: Any, parts: tuple[str, ...], shape: tuple[int, int], order: str) -> Entry:
        """`parts` names the values, the indices and the offsets."""
        if shape[1] > MAX_FEATURES:
            return refused(f"has {shape[1]:,} features, and the limit is {MAX_FEATURES:,}")

        def open_arrays() -> CsrArrays:
            arrays = self.sparse_arrays(group, parts)
            if order == "csr":
                return arrays
            from ..storage.transpose import csc_by_row

            return csc_by_row(arrays, shape, self.label(group), self.resources)

        values = group.get(parts[0], group[parts[2]])
        if values.dtype.kind not in "fiub":
            return refused(f"holds {values.dtype}, not real numbers")
        for name, neutral in _NEUTRAL.items():
            if np.any((value := group.attrs.get(name, neutral)) != neutral):
                return refused(f"is a sparse matrix with a {name} of {value}; store its true values instead")
        return Entry(
            "sparse",
            shape,
            f"{order.upper()} {values.dtype.name}, {self.layout(values)}",
            open_arrays,
            partial(self._feature_names, group),
            origin=self._origin(group),
        )

    def sparse_arrays(self, group: Any, parts: tuple[str, ...]) -> CsrArrays:
        # MATLAB leaves out the values and indices of a matrix of zeros.
        values, indices, indptr = (
            read(group[part]) if part in group else stored(np.empty(0, np.int32))
            for part, read in zip(parts, (self.numbers, self.elements, self.elements), strict=True)
        )
        return values, indices, indptr

    def mask(self, array: Any) -> Stored:
        """The flags that mark the gaps of a nullable column."""
        return self.elements(array)

    def require_no_lost_names(self, group: Any) -> None:  # noqa: B027
        """Raise if the names of the columns of this group's `X` were lost, rather than never written."""

    def _in_order(self, group: Any) -> list[tuple[str, Any]]:
        """A group's members. One of AnnData's data frames gives the order of its columns."""
        columns = np.ravel(group.attrs["column-order"]).tolist() if "column-order" in group.attrs else ()
        places = {name: place for place, name in enumerate(columns)}
        return sorted(islice(self.members(group), MOST_OBJECTS + 2), key=lambda each: places.get(each[0], -1))

    def _wanted(self, options: ReadOptions) -> dict[str, Entry]:
        """In a tree too large to list, only the usual names and those that were given are looked up."""
        wanted = ("X", "y", "sample_weight", *given_names(options))
        found = {name: self.entry(self.root[name]) for name in wanted if name in self.root}
        if not found:
            raise DataError(f"{self.name} holds over {MOST_OBJECTS:,} objects; name one with --features")
        return {name: entry for name, entry in found.items() if entry}

    def _annotated(self, entries: dict[str, Entry]) -> dict[str, Entry]:
        """The entries of an AnnData file, as AnnData understands them."""
        root = self.root
        for name in ("obs", "obsm"):  # before version 0.7, each was one table
            if name in entries and entries[name].kind == "table" and not self.is_group(root[name]):
                del entries[name]
                for field in root[name].dtype.names:
                    coded = name == "obs" and f"uns/{field}_categories" in root
                    entries[f"{name}/{field}"] = (
                        refused(CATEGORICAL) if coded else self._field(root[name], field)
                    )
        return with_side_data(entries)

    def _field(self, table: Any, name: str) -> Entry:
        """One field of an array of records, as an array."""
        dtype = table.dtype[name]
        if dtype.base.kind not in "fiub" or is_enumeration(dtype.base):
            return text_entry()
        layout = f"dense {dtype.base.name}, {self.layout(table)}"
        return Entry("array", table.shape + dtype.shape, layout, lambda *_: Field(self.elements(table), name))

    def _origin(self, matrix: Any) -> dict[str, Any]:
        """What `convert` kept of how its input was read."""
        kept = json.loads(self.attribute(matrix, ORIGIN) or "{}")
        if (zero_based := self.attribute(matrix, "libsvm_zero_based")) is not None:
            kept["zero_based"] = bool(zero_based)
        return {field.name: kept[field.name] for field in fields(Schema) if field.name in kept}

    def _feature_names(self, matrix: Any) -> tuple[str, ...] | None:
        """The names that `convert`, AnnData or 10x keep beside a matrix."""
        (parent, name), names = self.parent(matrix), None
        if self.is_group(matrix) and "barcodes" in matrix:
            names = matrix.get("features/id", matrix.get("genes"))
        elif name == "X" or self.parent(parent)[1] == "layers":
            parent = parent if name == "X" else self.parent(parent)[0]
            columns, names = parent.get("var"), parent.get("feature_names")
            if self.is_group(columns):
                names = self._index(columns)
            elif columns is not None and columns.dtype.names:  # the index is the first field
                names = columns
            if names is None:
                self.require_no_lost_names(parent)
        if names is None or self.is_group(names) or len(names.shape or ()) != 1:
            return None
        return column_names(self.texts(names))

    def _index(self, frame: Any) -> Any:
        """The row labels of one of AnnData's data frames."""
        index = frame.get(self.attribute(frame, "_index") or "_index")
        return index.get("values") if self.is_group(index) else index


def given_names(options: ReadOptions) -> list[str]:
    """The paths in a tree that the options may mean."""
    given = (options.features, options.target, options.weights)
    texts = [text for each in given for text in ((each,) if isinstance(each, str) else each or ())]
    return list(dict.fromkeys(name.strip("/") for text in texts for name in (text, *text.split(","))))


def with_side_data(entries: dict[str, Entry]) -> dict[str, Entry]:
    """Mark the entries that AnnData keeps aside."""
    for name, entry in entries.items():
        part = name.partition("/")[0]
        stands_for_x = "X" not in entries and part in ("layers", "obsm") and entry.length is None
        entry.guessable &= part not in _ASIDE or stands_for_x
    return entries


def column_names(labels: Iterable[Any] | None) -> tuple[str, ...] | None:
    """AnnData numbers the columns that were given no names."""
    names = () if labels is None else tuple(map(str, labels))
    return None if all(name == str(j) for j, name in enumerate(names)) else names

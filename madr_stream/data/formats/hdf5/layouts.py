"""What an HDF5 file holds, by the conventions of the program that wrote it."""

import json
import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import h5py

from ....errors import DataError
from ....system.urls import LocalCopy
from ...source import ReadOptions, Schema, Source
from ...storage.stored import Stored
from ..catalog import Catalog
from ..entries import Entry, refused, text_entry
from ..hierarchy import Hierarchy
from .arrays import Reader
from .objects import attribute, label, open_file, own_name
from .storage import layout, require_filters

_MATLAB_NUMBERS = ("double", "single", "logical", "int", "uint")


def open_hdf5(
    path: str, options: ReadOptions, model: Schema | None, reader: Reader, need_target: bool
) -> Source:
    """The rows of an HDF5 file. The files of one data set share a `reader`."""
    with open_file(path) as file:
        reader.watched = watched = list(filter(None, [reader.watch(file)]))
        n_files = len(reader.files)
        try:
            entries = Hdf5Tree(path, file, reader).entries(options)
            source = Catalog(path, entries, options, model, need_target, watched).source()
        except (OSError, RuntimeError, KeyError, TypeError, UnicodeError, json.JSONDecodeError) as error:
            if getattr(error, "errno", None):
                raise
            raise DataError(f"{path} is damaged, or holds what HDF5 cannot read: {error}") from error
        finally:
            for each in watched:
                each.require_unchanged()
    if isinstance(path, LocalCopy):
        # The other files would be looked for on this machine.
        if set(reader.files[n_files:]) - {path}:
            raise DataError(
                f"{path} keeps its data in other files; download them all, and give the local path"
            )
        del reader.files[n_files:]
    source.layout, source.on_close = f"HDF5, {source.layout}", reader.close
    return source


class Hdf5Tree(Hierarchy):
    """Adds links, and the conventions of MATLAB, netCDF and pandas."""

    def __init__(self, name: str, file: h5py.File, reader: Reader):
        super().__init__(name, file, reader.resources)
        self._reader = reader

    def is_group(self, item: Any) -> bool:
        return isinstance(item, h5py.Group)

    def members(self, group: h5py.Group) -> Iterator[tuple[str, Any]]:
        for key in (key for key in group if isinstance(key, str)):
            if (child := group.get(key)) is None:
                link = group.get(key, getlink=True)
                place = getattr(link, "filename", getattr(link, "path", None))
                child = refused(f"is a link to {place}, which is missing" if place else "is damaged")
            yield key, child

    def parent(self, item: h5py.HLObject) -> tuple[h5py.Group, str]:
        path, name = posixpath.split(own_name(item))
        return item.file[path], name

    def label(self, item: h5py.HLObject) -> str:
        return label(item)

    def attribute(self, item: h5py.HLObject, name: str) -> Any:
        return attribute(item, name)

    def layout(self, array: h5py.Dataset) -> str:
        return layout(array)

    def elements(self, array: h5py.Dataset) -> Stored:
        return self._reader.array(array)

    def numbers(self, array: h5py.Dataset, transposed: bool = False) -> Stored:
        return self._reader.numbers(array, transposed)

    def texts(self, array: h5py.Dataset) -> Iterable[str] | None:
        fields = array.dtype.names
        if not h5py.check_string_dtype(array.dtype[0] if fields else array.dtype):
            return None
        require_filters(array)
        return (text.decode(errors="replace") for text in array[fields[0] if fields else ()])

    def array_entry(self, array: Any, attributes: set[str]) -> Entry | None:
        if not isinstance(array, h5py.Dataset):
            return None
        dimension = "CLASS" in attributes and attribute(array, "CLASS") == "DIMENSION_SCALE"
        if dimension and "not a netCDF variable" in str(attribute(array, "NAME")):
            return None
        entry = super().array_entry(array, attributes)
        if entry and "MATLAB_class" in attributes:
            return _from_matlab(entry, array)
        return replace(entry, guessable=False) if entry and dimension else entry

    def group_entry(self, group: h5py.Group, attributes: set[str]) -> Entry | None:
        if "pandas_type" in attributes:
            return _pandas(group, self._reader)
        if "MATLAB_sparse" in attributes:
            shape = int(group.attrs["MATLAB_sparse"]), len(group["jc"]) - 1
            return self.sparse_entry(group, ("data", "ir", "jc"), shape, "csc")
        return super().group_entry(group, attributes)


def _from_matlab(entry: Entry, dataset: h5py.Dataset) -> Entry:
    """MATLAB stores by column, which HDF5 sees as the axes reversed."""
    kind = attribute(dataset, "MATLAB_class")
    if "MATLAB_empty" in dataset.attrs:
        return refused("is empty")
    if entry.kind == "refused":
        return entry
    if kind == "char":
        return text_entry()
    if entry.kind == "table" or not kind.startswith(_MATLAB_NUMBERS):
        return refused(f"holds {dataset.dtype.base}, not real numbers")
    return replace(
        entry,
        shape=entry.shape[::-1],
        layout=f"{entry.layout}, transposed (MATLAB)",
        open=lambda swap=False: entry.open(not swap),
    )


def _pandas(group: h5py.Group, reader: Reader) -> Entry:
    from .frames import frame_columns

    kind = attribute(group, "pandas_type")
    if (
        kind == "series"
        and group["values"].dtype.kind in "fiub"
        and "value_type" not in group["values"].attrs
    ):
        return Entry(
            "array", group["values"].shape, "pandas series", lambda *_: reader.numbers(group["values"])
        )
    rows = group.get("table", group.get("block0_values"))
    if kind not in ("frame", "frame_table", "series_table") or rows is None:
        return refused(f"is a pandas {kind}, not a data frame with columns")
    return Entry(
        "table", rows.shape[:1], f"pandas {kind}, {layout(rows)}", partial(frame_columns, group, reader)
    )

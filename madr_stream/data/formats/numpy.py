"""NumPy's .npy and .npz files, and the sparse matrices that SciPy saves as .npz."""

import io
import math
import shutil
import struct
import tempfile
import zipfile
from functools import partial
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from ...errors import DataError
from ...system.identity import WatchedFile
from ...system.resources import MB, Resources
from ...system.temporary import scratch_space
from ...system.threads import in_order
from ..chunk import Array
from ..source import ReadOptions, Schema, Source
from ..storage.matrix import CsrArrays
from ..storage.stored import map_file, stored
from .catalog import Catalog
from .entries import Entry, record_columns, refused
from .zips import data_offset, zip_errors

Header = tuple[tuple[int, ...], bool, np.dtype[Any]]
_LONGEST_HEADER = MB // 4  # NumPy's default of 10,000 bytes names only some 500 columns


def open_npy(path: str, options: ReadOptions, model: Schema | None, need_target: bool) -> Source:
    """The rows of a .npy file."""
    array = map_npy(path)
    entry = _entry(array.shape, array.dtype, ".npy", lambda: array)
    return Catalog(path, {"": entry}, options, model, need_target, stored(array).files).source()


def map_npy(path: str) -> Array:
    """A .npy file's array, mapped. A source made of it notices if the file changes."""
    with open(path, "rb") as file:
        whole = map_file(file.fileno(), WatchedFile(path, file.fileno()))
        return _view(_header(file, path), whole[file.tell() :], path)


def open_npz(
    path: str, options: ReadOptions, model: Schema | None, resources: Resources, need_target: bool
) -> Source:
    """The rows of a .npz file from `numpy.savez` or `scipy.sparse.save_npz`."""
    with zip_errors(path, ".npz"), open(path, "rb") as file:
        watched = WatchedFile(path, file.fileno())
        try:
            with zipfile.ZipFile(file) as archive:
                entries = _Archive(path, archive, file.fileno(), watched, resources).entries()
                return Catalog(path, entries, options, model, need_target, [watched]).source()
        finally:
            watched.require_unchanged()


class _Archive:
    def __init__(
        self, path: str, archive: zipfile.ZipFile, descriptor: int, file: WatchedFile, resources: Resources
    ):
        self._path, self._archive, self._resources = path, archive, resources
        self._whole = map_file(descriptor, file)
        self._members = {
            each.filename[:-4]: each for each in archive.infolist() if each.filename.endswith(".npy")
        }
        self._starts = {name: data_offset(descriptor, member) for name, member in self._members.items()}

    def entries(self) -> dict[str, Entry]:
        if {"format", "shape", "data"} <= set(self._members):
            return {"": self._sparse()}
        entries = {}
        for name, member in self._members.items():
            with self._archive.open(member) as file:
                shape, _, dtype = _header(file, f"{self._path}: {name}")
            entries[name] = _entry(shape, dtype, ".npz", partial(self._array, name))
        return entries

    def _sparse(self) -> Entry:
        order, shape = self._array("format").item(), tuple(self._array("shape").tolist())
        order = order.decode() if isinstance(order, bytes) else order
        parts = ("data", "row", "col") if order == "coo" else ("data", "indices", "indptr")
        if order not in ("csr", "csc", "coo") or len(shape) != 2 or not set(parts) <= set(self._members):
            return refused(f"is a sparse {order} array of shape {shape}; save a matrix with .tocsr()")

        def open_arrays() -> CsrArrays:
            values, first, second = map(stored, in_order(self._array, parts, self._resources.threads))
            if values.dtype.kind not in "fiub":
                raise DataError(f"{self._path} holds {values.dtype}, not real numbers")
            if order == "csr":
                return values, first, second
            from ..storage.transpose import coo_by_row, csc_by_row

            by_row = csc_by_row if order == "csc" else coo_by_row
            return by_row((values, first, second), shape, self._path, self._resources)

        return Entry("sparse", shape, f".npz, {order.upper()}", open_arrays)

    def _array(self, name: str) -> Array:
        """A member, mapped where it lies, or else inflated into a temporary file."""
        member, place = self._members[name], f"{self._path}: {name}"
        with self._archive.open(member) as file:
            header = _header(file, place)
            if member.compress_type == zipfile.ZIP_STORED:
                start = self._starts[name]
                return _view(header, self._whole[start + file.tell() : start + member.file_size], place)
            with scratch_space(), tempfile.TemporaryFile() as inflated:
                shutil.copyfileobj(file, inflated, MB // 4)
                inflated.flush()
                return _view(header, map_file(inflated.fileno()), place)


def _entry(shape: tuple[int, ...], dtype: np.dtype[Any], kind: str, array: Any) -> Entry:
    if dtype.names and len(shape) == 1:
        return Entry(
            "table", (*shape, len(dtype.names)), f"{kind}, table", lambda: record_columns(stored(array()))
        )
    if dtype.kind not in "fiub" or not shape:
        return refused(f"holds {dtype} of shape {shape}, not an array of real numbers")
    layout = f"{kind}, dense {dtype.name}"
    return Entry("array", shape, layout, lambda swap=False: stored(array().T if swap else array()))


def _header(file: IO[bytes], place: str) -> Header:
    try:
        major, _ = npy.read_magic(file)
        if major == 3:  # version 2 in UTF-8, for which NumPy has no public reader
            (size,) = struct.unpack("<I", file.read(4))
            text = file.read(min(size, _LONGEST_HEADER)).decode().encode("ascii", "backslashreplace")
            file = io.BytesIO(struct.pack("<I", len(text)) + text)
        read = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        return read(file, max_header_size=_LONGEST_HEADER)
    except (ValueError, SyntaxError, TokenError, struct.error) as error:
        raise DataError(f"{place} is not a NumPy array file: {error}") from None


def _view(header: Header, data: Array, place: str) -> Array:
    shape, by_column, dtype = header
    if dtype.hasobject:
        raise DataError(f"{place} holds pickled Python objects, which are never loaded; save it as floats")
    size = math.prod(shape) * dtype.itemsize
    if not 0 <= size <= len(data):
        raise DataError(f"{place} is truncated: it has {len(data):,} of its {size:,} bytes")
    return data[:size].view(dtype).reshape(shape, order="F" if by_column else "C")

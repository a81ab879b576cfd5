"""Dense arrays of any library, as stored arrays of numbers."""

import os
import sys
import threading
from collections.abc import Mapping, Sequence
from numbers import Integral, Number
from typing import Any

import numpy as np

from ....errors import DataError
from ....system.resources import MB, Resources
from ...chunk import Array
from ...storage.matrix import CsrArrays
from ...storage.stored import FLOAT64, Stored, float_type, stored

_TREES = (
    ("anndata", "AnnData"),
    ("anndata.abc", "CSRDataset"),
    ("anndata.abc", "CSCDataset"),
    ("zarr", "Group"),
)
_SLICING = threading.RLock()  # netCDF4 and PyTables are not thread-safe, even across files


class NotANumberError(DataError, TypeError):
    """An object that is neither a number nor text. scikit-learn expects a TypeError for it."""


def is_instance(thing: Any, module: str, kind: str) -> bool:
    """`isinstance`, without importing a module that the caller has not."""
    return isinstance(thing, getattr(sys.modules.get(module), kind, ()))


def is_sparse(X: Any) -> bool:
    return is_instance(X, "scipy.sparse", "sparray") or is_instance(X, "scipy.sparse", "spmatrix")


def is_row(X: Any) -> bool:
    """Whether this is a dict of cells. One of SciPy's sparse formats is a dict too."""
    return type(X) is dict or (isinstance(X, Mapping) and not is_sparse(X))


def is_tree(X: Any) -> bool:
    """Whether this holds named arrays, or is a sparse matrix that AnnData keeps as such."""
    return any(is_instance(X, *kind) for kind in _TREES)


def zarr_folder(node: Any) -> str | None:
    """Where one of the zarr library's groups or arrays is, if that is a folder."""
    if not is_instance(node.store, "zarr.storage", "LocalStore"):
        return None
    return os.path.normpath(os.path.join(node.store.root, node.path))


def csr_arrays(X: Any, name: str, resources: Resources) -> CsrArrays:
    if X.dtype.kind not in "fiub":
        raise not_numbers(name, X.dtype)
    if X.format == "csr":
        return stored(X.data), stored(X.indices), stored(X.indptr)
    from ...storage.transpose import sparse_by_row

    return sparse_by_row(X, name, resources)


def numbers(thing: Any, name: str, resources: Resources) -> Stored:
    """An array whose masked and null entries read as NaN."""
    if is_instance(thing, "h5py", "Dataset"):
        from ..hdf5.arrays import Reader

        return Reader(resources).numbers(thing)
    if (
        is_instance(thing, "zarr", "Array")
        and thing.shape
        and thing.dtype.kind in "fiub"
        and (folder := zarr_folder(thing))
    ):
        from ..zarr.tree import ZarrTree

        tree = ZarrTree(folder, resources)
        return tree.numbers(tree.root)
    array = rows_of(thing, name, resources)
    if array.dtype.kind not in "fiubO":
        raise not_numbers(name, array.dtype)
    return _Floats(array, name) if array.dtype.kind == "O" or isinstance(array, _Sliced | _Masked) else array


def rows_of(thing: Any, name: str, resources: Resources) -> Stored:
    """An array's rows as they are, masks included. Only what cannot be sliced is converted whole."""
    if type(thing) is not np.ndarray and is_instance(thing, "numpy.ma", "MaskedArray"):
        return _Masked(thing)
    if isinstance(thing, np.ndarray):
        return stored(thing)
    if is_instance(thing, "pandas", "Series"):
        if isinstance(thing.dtype, np.dtype):
            return stored(thing.to_numpy())
        if not is_numeric(thing.dtype):
            raise not_numbers(name, thing.dtype)
        return stored(thing.to_numpy(FLOAT64, na_value=np.nan))
    sliceable = hasattr(thing, "__getitem__") and isinstance(getattr(thing, "dtype", None), np.dtype)
    if sliceable and getattr(thing, "shape", None):
        return _Sliced(thing, name, resources)
    return stored(np.asarray(_as_array(thing, name)))


def floats(values: Any, name: str) -> Array:
    """Numbers in a plain array, with NaN for masked entries, None and pandas' NA."""
    if values.dtype.kind == "O":
        try:
            if "pandas" in sys.modules:
                values = np.ma.masked_where(sys.modules["pandas"].isna(values), values)
            return np.ma.filled(values, np.nan).astype(FLOAT64)
        except (ValueError, TypeError) as error:
            kind = NotANumberError if isinstance(error, TypeError) else DataError
            raise kind(f"{name} must hold numbers: {error}") from None
    if type(values) is not np.ndarray and np.ma.is_masked(values):
        return np.where(values.mask, np.nan, values.data)
    return np.asarray(values)


def is_numeric(dtype: Any) -> bool:
    """Whether a NumPy or pandas type may hold numbers. Python objects are checked as they are read."""
    if isinstance(dtype, np.dtype):
        return dtype.kind in "fiubO"
    return dtype.kind in "fiub" or (dtype.kind == "O" and issubclass(dtype.type, Number))  # decimals


def not_numbers(name: str, dtype: Any) -> DataError:
    if dtype.kind == "c":
        return DataError(f"Complex data not supported: {name} must hold real numbers")
    return DataError(f"{name} must hold numbers, but it holds {'strings' if dtype.kind in 'SUT' else dtype}")


def unreadable(thing: Any, name: str) -> DataError:
    kind = type(thing)
    remedy = {
        "dict": "make a data frame of it; only a model whose columns have names takes one as a row",
    }.get(kind.__name__, "pass an array, a SciPy sparse matrix, a data frame or a path")
    return DataError(f"{name} is of type {kind.__name__}, which cannot be read; {remedy}")


def _as_array(thing: Any, name: str) -> Array:
    if not hasattr(thing, "__array__") and not hasattr(thing, "__array_interface__"):
        # NumPy would index it item by item, which never ends if the items are of its own kind.
        try:
            first = thing if isinstance(thing, Number | Sequence) else thing[0]
        except Exception:
            first = None
        if isinstance(thing, Mapping) or not isinstance(first, Number | Sequence | np.ndarray):
            raise unreadable(thing, name)
    try:
        return np.asanyarray(thing)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(f"{name} is not a rectangular array of numbers: {error}") from None


class _Masked(Stored):
    def __init__(self, array: Any):
        self._array, self.shape, self.dtype = array, array.shape, array.dtype

    def view(self, start: int, stop: int) -> Array:
        return self._array[start:stop]


class _Sliced(Stored):
    """Another library's array, such as Zarr's. It is read in slabs, of whole chunks if memory allows."""

    def __init__(self, array: Any, name: str, resources: Resources):
        self._array, self._name, self.shape = array, name, tuple(map(int, array.shape))
        self._slabs: dict[int, Array] = {}  # by their first rows, oldest first
        with _SLICING:
            head = self._slice(0, 1)
            self.slow = not np.may_share_memory(head, self._slice(0, 1))
        self.dtype = head.dtype  # netCDF4 unpacks integers to floats
        self.access = "read in slices" if self.slow else "in memory"
        row_bytes = max(1, self.width * self.dtype.itemsize)
        chunks = getattr(array, "chunks", None)
        height: Any = chunks[0] if isinstance(chunks, tuple) else 1
        height = max(1, int(height if isinstance(height, Integral) else max(height)))  # Dask lists each
        most = max(1, resources.memory // (16 * row_bytes))
        self._step = min(most, height * max(1, 4 * MB // (height * row_bytes)))

    def view(self, start: int, stop: int) -> Array:
        tops = range(start - start % self._step, max(stop, start + 1), self._step)
        with _SLICING:
            parts = [self._slab(top)[max(0, start - top) : stop - top] for top in tops]
        if len(parts) == 1:
            return parts[0]
        return (np.ma if any(map(np.ma.isMaskedArray, parts)) else np).concatenate(parts)

    def release(self, start: int, stop: int) -> None:
        with _SLICING:
            self._slabs = {top: s for top, s in self._slabs.items() if not start < top + len(s) <= stop}

    def _slab(self, top: int) -> Array:
        if top not in self._slabs:
            self._slabs = dict(list(self._slabs.items())[-1:])  # another thread may be just behind
            self._slabs[top] = self._slice(top, top + self._step)
        return self._slabs[top]

    def _slice(self, start: int, stop: int) -> Array:
        rows = self._array[start : min(stop, self.shape[0])]
        rows = rows.compute() if is_instance(rows, "dask.array", "Array") else rows
        if is_sparse(rows):
            raise unreadable(self._array, self._name)
        return _as_array(rows, self._name)


class _Floats(Stored):
    """Rows that may hold Python objects or masks."""

    copied = True

    def __init__(self, rows: Stored, name: str):
        self._rows, self._name, self.shape = rows, name, rows.shape
        self.dtype = float_type(rows.dtype)
        self.slow, self.access = rows.slow, rows.access

    def view(self, start: int, stop: int) -> Array:
        return floats(self._rows.view(start, stop), self._name)

    def release(self, start: int, stop: int) -> None:
        self._rows.release(start, stop)

"""Sparse matrices stored in any other order, turned into CSR once and within the budget."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from ...errors import DataError
from ...system.resources import Resources
from ...system.temporary import scratch_space
from ..chunk import Array, Chunk
from ..source import Schema
from .matrix import CsrArrays, CsrSource
from .spool import Spool
from .stored import INT64, float_type, stored

# Row numbers, column numbers and values.
Entries = tuple[Array, Array, Array]
_ENTRY_BYTES = 64  # with the copies that sorting makes
_BINS_LOG2 = 18


def sparse_by_row(X: Any, name: str, resources: Resources) -> CsrArrays:
    """The CSR arrays of a SciPy matrix in another format."""
    if X.format == "csc":
        return csc_by_row((stored(X.data), stored(X.indices), stored(X.indptr)), X.shape, name, resources)
    X = X.tocoo(copy=False)
    return coo_by_row((stored(X.data), stored(X.row), stored(X.col)), X.shape, name, resources)


def coo_by_row(arrays: CsrArrays, shape: tuple[int, int], name: str, resources: Resources) -> CsrArrays:
    """The CSR arrays of a COO matrix, whose `arrays` are the values, their rows and their columns."""
    values, rows, columns = arrays
    count, dtype = values.shape[0], values.dtype
    if not values.shape == rows.shape == columns.shape == (count,):
        raise DataError(f"{name}: the values, rows and columns of a sparse matrix differ in length")

    def entries(step: int) -> Iterator[Entries]:
        for start in range(0, count, step):
            stop = min(count, start + step)
            yield rows.view(start, stop), columns.view(start, stop), values.view(start, stop)
            for part in arrays:
                part.release(start, stop)

    return _by_row(entries, shape, count, dtype, name, resources)


def csc_by_row(arrays: CsrArrays, shape: tuple[int, int], name: str, resources: Resources) -> CsrArrays:
    columns = _CscColumns(name, Schema(1), arrays, None, None)
    if columns.n_rows != shape[1]:
        raise DataError(f"{name} has {shape[1]} columns, but its sparse offsets are for {columns.n_rows}")
    return _by_row(columns.entries, shape, columns.n_values, columns.values.dtype, name, resources)


class _CscColumns(CsrSource):
    def locate(self, row: int) -> str:
        return f"{self.name}, column {row} (counting from 0)"

    def entries(self, step: int) -> Iterator[Entries]:
        for left, right in pairwise(self.cuts(sys.maxsize, step)):
            offsets = self.offsets(left, right)
            for start in range(offsets[0], offsets[-1], step):
                stop = min(start + step, int(offsets[-1]))
                first, last = offsets.searchsorted([start, stop - 1], "right") - 1
                lengths = np.diff(offsets[first : last + 2].clip(start, stop))
                yield (
                    self.indices.read(start, stop, INT64),
                    np.repeat(np.arange(left + first, left + last + 1, dtype=np.int32), lengths),
                    self.values.read(start, stop, self._dtype),
                )
                self.indices.release(start, stop)
                self.values.release(start, stop)
            self.indptr.release(left, right + 1)


def _by_row(
    entries: Callable[[int], Iterator[Entries]],
    shape: tuple[int, int],
    count: int,
    dtype: np.dtype[Any],
    name: str,
    resources: Resources,
) -> CsrArrays:
    """Deal the entries into buckets of whole rows, in a temporary file, then sort one bucket at a time."""
    step = min(1 << 21, resources.memory // (4 * _ENTRY_BYTES))
    dtype = dtype if dtype.kind == "b" else float_type(dtype)  # repeated bools sum to True
    record = np.dtype([("row", "i4" if shape[0] < 2**31 else "i8"), ("column", "i4"), ("value", dtype)])

    def blocks() -> Iterator[Array]:
        for rows, columns, values in entries(step):
            if min(rows.min(), columns.min()) < 0 or rows.max() >= shape[0] or columns.max() >= shape[1]:
                bad = np.argmax((rows < 0) | (rows >= shape[0]) | (columns < 0) | (columns >= shape[1]))
                raise DataError(
                    f"{name}: an entry at row {rows[bad]}, column {columns[bad]} (counting from 0) "
                    f"is out of range for the shape {shape}"
                )
            block = np.empty(len(rows), record)
            block["row"], block["column"], block["value"] = rows, columns, values
            yield block

    if count + shape[0] <= step:
        rows: Any = _sorted(np.concatenate([np.empty(0, record), *blocks()]), 0, *shape)
        return stored(rows.values), stored(rows.indices), stored(rows.indptr)

    shift = max(0, shape[0].bit_length() - _BINS_LOG2)
    sizes = np.zeros((shape[0] - 1 >> shift) + 1, np.int64)
    for block in blocks():
        sizes += np.bincount(block["row"] >> shift, minlength=len(sizes))
    _, first_bins, bucket_of = np.unique(
        np.cumsum(sizes + (1 << shift)) // step, return_index=True, return_inverse=True
    )
    bucket_of = bucket_of.astype(np.min_scalar_type(len(first_bins)))  # a narrow type gets a radix sort
    counts = np.add.reduceat(sizes, first_bins)
    ends = ((np.cumsum(counts) - counts) * record.itemsize).tolist()
    with scratch_space(), tempfile.TemporaryFile() as file, Spool() as spool:
        for block in blocks():
            buckets = bucket_of[block["row"] >> shift]
            block = block.take(buckets.argsort(kind="stable"))
            for bucket, part in enumerate(np.split(block, np.bincount(buckets).cumsum()[:-1])):
                file.seek(ends[bucket])
                ends[bucket] += file.write(part.view(np.uint8).data)
        file.seek(0)
        for size, (top, bottom) in zip(counts, pairwise([*first_bins << shift, shape[0]]), strict=True):
            block = np.frombuffer(file.read(size * record.itemsize), record)
            spool.append(_sorted(block, int(top), int(bottom), shape[1]))
        source: Any = spool.finish(name)
    return source.values, source.indices, source.indptr


def _sorted(block: Array, top: int, bottom: int, n_features: int) -> Chunk:
    from scipy.sparse import coo_array

    rows = coo_array((block["value"], (block["row"] - top, block["column"])), (bottom - top, n_features))
    rows = rows.tocsr()
    values = rows.data.astype(float_type(rows.dtype), copy=False)
    return Chunk(values, rows.indices, rows.indptr.astype(np.int64), n_features)

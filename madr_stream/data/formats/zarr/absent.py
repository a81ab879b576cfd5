"""Chunks that are not in the store.

Zarr leaves out a chunk that holds only the fill value, so one that was lost looks the same. An absent chunk
is an error where the rest shows that it was not left out, and otherwise gets a warning.
"""

import itertools
import warnings

import numpy as np

from ....errors import DataError
from ...storage.stored import INT64, Stored
from .arrays import Chunked

_FEWEST_TELLING = 64  # rows or entries; a shorter run of zeros is no surprise
_OFFSETS_AT_ONCE = 1 << 17
_REMEDY = "copy or write it again"
_KEEP_ZEROS = 'if zeros are meant, write it with config={"write_empty_chunks": True}'


def check_dense(array: Chunked, often_zero: bool = False) -> None:
    """An array that is `often_zero`, as a mask of gaps is, may lack all its chunks and yet be finished."""
    _watch_shards(array)
    if array.present.all():
        return
    if array.fill is None:
        raise _lacks(array, "has no fill value", _KEEP_ZEROS)
    written = np.flatnonzero(array.present.reshape(len(array.present), -1).any(axis=1))
    end = array.object_shape[0] * (int(written[-1]) + 1 if len(written) else 0)
    unfinished = array.shape[0] - end >= max(_FEWEST_TELLING, min(array.shape[0], array.object_shape[0]))
    if unfinished and array.fill == 0 and (array.width > 1 or not end) and not often_zero:
        raise DataError(
            f"{array.label}: rows {end} to {array.shape[0] - 1} (counting from 0) are not in the store. "
            f"Finish or shorten the array; {_KEEP_ZEROS}"
        )
    _warn(array)


def check_sparse(values: Chunked, indices: Chunked, offsets: Chunked) -> None:
    for start, stop in _absent_runs(values):
        if values.fill in (0, None) and stop - start >= _FEWEST_TELLING:
            raise _lacks(
                values, "a sparse matrix does not store zeros", "call eliminate_zeros() before writing"
            )
    # A run of equal indices must have a row for each, and one of equal offsets must be of the first rows.
    for start, stop in _absent_runs(indices):
        if _distinct_between(offsets, start, stop) < stop - start - 1:
            raise _lacks(indices, "its rows would repeat a column")
    for start, stop in _absent_runs(offsets):
        if values.shape[0] and (start or stop == offsets.shape[0]):
            raise _lacks(offsets, "offsets must rise")
    for array in (values, indices, offsets):
        _watch_shards(array)
        if not array.present.all():
            _warn(array)


def _absent_runs(vector: Chunked) -> list[tuple[int, int]]:
    edges = (
        np.flatnonzero(np.diff(vector.present.ravel(), prepend=True, append=True)) * vector.object_shape[0]
    )
    return [(start, stop) for start, stop in edges.clip(max=vector.shape[0]).reshape(-1, 2).tolist()]


def _distinct_between(offsets: Stored, low: int, high: int) -> int:
    count = 0
    for start in range(0, offsets.shape[0], _OFFSETS_AT_ONCE):
        part = offsets.read(start, min(offsets.shape[0], start + _OFFSETS_AT_ONCE), INT64)
        inside = np.unique(part[(low < part) & (part < high)])
        count, low = count + len(inside), int(inside.max(initial=low))
    return count


def _first(array: Chunked) -> str:
    return array.key(tuple(map(int, np.unravel_index(array.present.argmin(), array.present.shape))))


def _lacks(array: Chunked, reason: str, otherwise: str = "") -> DataError:
    remedy = f"{_REMEDY}, or {otherwise}" if otherwise else _REMEDY
    return DataError(f"{array.label} lacks its chunk {_first(array)}, and {reason}; {remedy}")


def _watch_shards(array: Chunked) -> None:
    """Warn of the first chunk that a shard lacks, which shows only once the shard's index is read."""
    label, fill, count = array.label, array.fill, itertools.count()

    def warn_once(key: str) -> None:
        if not next(count):
            warnings.warn(f"{label} lacks chunks in its shard {key}, {_meaning(fill)}", stacklevel=2)

    array.on_gap = warn_once


def _meaning(fill: object) -> str:
    value = 0 if fill is None else fill
    return f"which read as {value}. Zarr omits chunks of that value alone; if these held more, {_REMEDY}"


def _warn(array: Chunked) -> None:
    count = array.present.size - np.count_nonzero(array.present)
    place = f"{count:,} of its {array.present.size:,} chunks, first {_first(array)}"
    warnings.warn(f"{array.label} lacks {place}, {_meaning(array.fill)}", stacklevel=2)

"""Vectors as the lanes of a table, so that one cache line serves them all at a sparse row's non-zero."""

from collections.abc import Sequence

from .._core.layout import copy_columns
from ..data.chunk import Array
from ..system.aligned import LINE, aligned_zeros

CACHED_ROWS = 8192


def interleave(vectors: Sequence[Array]) -> Array:
    """Tables of 2, 4 or 8 lanes, in the shape (tables, length, lanes). Spare lanes are zero."""
    width = min(max(1 << (len(vectors) - 1).bit_length(), 2), LINE)
    tables = aligned_zeros((-(-len(vectors) // width), len(vectors[0]), width))
    for number, table in enumerate(tables):
        some = vectors[number * width :][:width]
        copy_columns(some, table[:, : len(some)])
    return tables


def separate(tables: Array, vectors: Sequence[Array]) -> None:
    """Copy the first lanes into these vectors."""
    for start in range(0, tables.shape[1], CACHED_ROWS):
        rows = slice(start, start + CACHED_ROWS)
        for vector, lane in zip(vectors, (lane for table in tables for lane in table[rows].T), strict=False):
            vector[rows] = lane

"""A run of one column's cells, in the narrowest type that holds them. Text is codes into its own words."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from ..._core.encoding import narrowest
from ..._core.layout import copy_columns
from ..chunk import Array
from ..storage.stored import FLOAT64, Stored
from .store import Place, Store

# What the cells are, as far as their source says. Times are seconds since 1970, in UTC if they have a zone.
NUMBERS, TIMES, LISTS = "numbers", "times", "lists"
TEXT = "text"  # with no type, as in a CSV file: it may spell numbers
OBJECTS = "objects"  # Python's strings, which pandas also makes of numbers that it could not read
STRINGS, LABELS = "strings", "labels"  # typed as text, and typed or named as categories
BYTE = np.dtype(np.uint8)


class Piece(NamedTuple):
    store: Store
    form: str
    n_rows: int
    dtype: np.dtype[Any]
    place: Place
    width: int = 1  # of a list
    zone: str | None = None
    words: tuple[Place, int] | None = None  # where its distinct texts are, and their bytes. "" is a gap

    @classmethod
    def of(cls, store: Store, form: str, values: Array, **others: Any) -> "Piece":
        values = narrowed(values)
        width = values.shape[1] if values.ndim == 2 else 1
        return cls(store, form, len(values), values.dtype, store.put(values), width, **others)

    def values(self, start: int = 0, stop: int | None = None) -> Array:
        stop = self.n_rows if stop is None else stop
        values = self.store.get(self.place, self.dtype, start * self.width, stop * self.width)
        return values.reshape(stop - start, self.width) if self.form == LISTS else values


def narrowed(values: Array) -> Array:
    if values.dtype.kind == "f":
        values = np.ascontiguousarray(values, FLOAT64)
        return values.astype(narrowest(values.reshape(-1)), copy=False)
    if values.itemsize == 1:
        return values.view(BYTE) if values.dtype == bool else values
    low, high = int(values.min(initial=0)), int(values.max(initial=0))
    if low >= 0 and high < 256:
        return values.astype(BYTE)
    size = max(-low, high)
    kind = "i2" if size < 2**15 else "f4" if size <= 2**24 else "i4" if size < 2**31 else values.dtype
    return values.astype(kind, copy=False)


def without_codes(values: Array, missing_values: Sequence[str]) -> Array:
    """The values, with NaN for the numbers that the user has named as missing."""
    for text in missing_values:
        with suppress(ValueError):
            if (found := values == float(text)).any():
                values = np.where(found, np.nan, values)
    return values


class Run:
    """A column's pieces, end to end."""

    def __init__(self, pieces: Sequence[Piece]):
        self.pieces = pieces
        self._starts = list(accumulate((piece.n_rows for piece in pieces), initial=0))

    def overlaps(self, start: int, stop: int) -> list[tuple[Piece, int, int]]:
        """The pieces that hold these rows, and which of their own rows those are."""
        found, number = [], bisect_right(self._starts, start) - 1
        while number < len(self.pieces) and (first := self._starts[number]) < stop:
            piece = self.pieces[number]
            found.append((piece, max(0, start - first), min(piece.n_rows, stop - first)))
            number += 1
        return found

    def values(self, start: int, stop: int) -> Array:
        parts = [piece.values(low, high) for piece, low, high in self.overlaps(start, stop)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


class PieceMatrix(Stored):
    """Columns of numeric pieces, side by side."""

    dtype = FLOAT64

    def __init__(self, columns: Sequence[Sequence[Piece]]):
        self.runs = list(map(Run, columns))
        self.shape = sum(piece.n_rows for piece in columns[0]), sum(pieces[0].width for pieces in columns)

    def parts(self, start: int, stop: int) -> list[Array]:
        return [run.values(start, stop) for run in self.runs]

    def view(self, start: int, stop: int) -> Array:
        return (
            side_by_side(self.parts(start, stop), stop - start)
            if start < stop
            else np.empty((0, self.shape[1]))
        )


def side_by_side(parts: Sequence[Array], n_rows: int) -> Array:
    out = np.empty((n_rows, sum(math.prod(part.shape[1:]) for part in parts)))
    copy_columns(parts, out)
    return out

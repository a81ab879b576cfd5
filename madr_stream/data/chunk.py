"""The one type in which rows travel."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(slots=True)
class Chunk:
    """Some rows, dense or CSR. Its arrays are C-contiguous, in native byte order, and never written to.

    Dense: `values` is (rows, n_features), and `indices` and `indptr` are None.
    CSR: `indptr` is int64 and runs from 0 to len(values). `indices` is int32 or int64, lies in
    [0, n_features), and repeats no column within a row. Compiled code relies on all of this.
    """

    values: Array  # float32 or float64
    indices: Array | None
    indptr: Array | None
    n_features: int
    y: Array | None = None  # float64; or for several targets (rows, targets), which may be float32
    weights: Array | None = None  # float64; None means all ones
    start: int = 0  # the first row's number in its data set
    dropped: Array | None = None  # bool: rows with missing values, which have finite ones here and no weight
    keys: Array | None = None  # int64: if set, selections go by these in place of the rows' numbers

    @classmethod
    def dense(cls, values: Array, y: Array | None = None, weights: Array | None = None) -> "Chunk":
        return cls(values, None, None, values.shape[1], y, weights)

    @property
    def n_rows(self) -> int:
        return len(self.values) if self.indptr is None else len(self.indptr) - 1

    @property
    def sparse(self) -> bool:
        return self.indptr is not None

    @property
    def n_targets(self) -> int:
        return 1 if self.y is None or self.y.ndim == 1 else self.y.shape[1]

    @property
    def nbytes(self) -> int:
        parts = (self.values, self.indices, self.indptr, self.y, self.weights)
        return sum(part.nbytes for part in parts if part is not None)

    def matrix(self) -> Any:
        """The rows as a NumPy array or a SciPy CSR array."""
        if not self.sparse:
            return self.values
        from scipy.sparse import csr_array

        return csr_array((self.values, self.indices, self.indptr), shape=(self.n_rows, self.n_features))

    def slice(self, start: int, stop: int) -> "Chunk":
        """A view of a run of rows."""
        rows = slice(start, stop)
        part = self._with_row_data(rows)
        part.start += start
        if self.indptr is None or self.indices is None:
            part.values = self.values[rows]
        else:
            indptr = self.indptr[start : stop + 1]
            stored = slice(indptr[0], indptr[-1])
            part.values = self.values[stored]
            part.indices = self.indices[stored]
            part.indptr = indptr - indptr[0]
        return part

    def head(self, most: int) -> "Chunk":
        """A view of the first rows."""
        return self.slice(0, min(most, self.n_rows))

    def blocks(self, most: int) -> Iterator["Chunk"]:
        """Views of all the rows, so many at a time."""
        return (self.slice(start, min(start + most, self.n_rows)) for start in range(0, self.n_rows, most))

    def take(self, rows: Array) -> "Chunk":
        """A copy of the rows with these numbers."""
        part = self._with_row_data(rows)
        if self.indptr is None or self.indices is None:
            part.values = self.values.take(rows, axis=0)
        else:
            lengths = self.indptr[rows + 1] - self.indptr[rows]
            part.indptr = _offsets(lengths)
            stored = np.repeat(self.indptr[rows] - part.indptr[:-1], lengths) + np.arange(part.indptr[-1])
            part.values, part.indices = self.values[stored], self.indices[stored]
        return part

    def with_targets(self, numbers: Sequence[int] | Array) -> "Chunk":
        """The same rows with these of their targets. One alone is a vector."""
        if self.y is None or self.y.ndim == 1:
            return self
        if len(numbers) == 1:
            return replace(self, y=self.y[:, numbers[0]].astype(float))
        return replace(self, y=self.y.take(numbers, axis=1))

    def copied(self, copy: Callable[[Array], Array] = np.ndarray.copy) -> "Chunk":
        """The same rows in other memory."""
        parts = self.indices, self.indptr, self.y, self.weights
        indices, indptr, y, weights = (None if part is None else copy(part) for part in parts)
        return Chunk(
            copy(self.values),
            indices,
            indptr,
            self.n_features,
            y,
            weights,
            self.start,
            self.dropped,
            self.keys,
        )

    def as_sparse(self) -> "Chunk":
        if self.sparse:
            return self
        stored = self.values != 0
        indices = np.nonzero(stored)[1].astype(np.int32)
        return replace(self, values=self.values[stored], indices=indices, indptr=_offsets(stored.sum(axis=1)))

    def row_keys(self) -> Array:
        return np.arange(self.start, self.start + self.n_rows) if self.keys is None else self.keys

    def row_weights(self) -> Array:
        return np.ones(self.n_rows) if self.weights is None else self.weights

    def count_missing(self) -> Counter[int | str]:
        """How many values are not finite, by feature number, "target" and "weights"."""
        bad = ~np.isfinite(self.values)
        columns, counts = np.unique(
            np.nonzero(bad)[1] if self.indices is None else self.indices[bad], return_counts=True
        )
        missing: Counter[int | str] = Counter(dict(zip(columns.tolist(), counts.tolist(), strict=True)))
        for role, vector in (("target", self.y), ("weights", self.weights)):
            if vector is not None:
                missing[role] = int(np.count_nonzero(in_all(~np.isfinite(vector))))
        return +missing

    def _with_row_data(self, rows: Any) -> "Chunk":
        parts = self.y, self.weights, self.dropped, self.keys
        y, weights, dropped, keys = (None if part is None else part[rows] for part in parts)
        return Chunk(
            self.values, self.indices, self.indptr, self.n_features, y, weights, self.start, dropped, keys
        )


def concatenate(chunks: Sequence[Chunk]) -> Chunk:
    """One chunk from one or more. It is CSR if any of them is."""
    if len(chunks) == 1:
        return chunks[0]
    first = chunks[0]
    y = None if first.y is None else np.concatenate([chunk.y for chunk in chunks])
    weighted = any(chunk.weights is not None for chunk in chunks)
    weights = np.concatenate([chunk.row_weights() for chunk in chunks]) if weighted else None
    keyed: list[Any] = [chunk.keys for chunk in chunks]
    keys = None if any(each is None for each in keyed) else np.concatenate(keyed)
    if not any(chunk.sparse for chunk in chunks):
        values = np.concatenate([chunk.values for chunk in chunks])
        return Chunk(values, None, None, first.n_features, y, weights, keys=keys)
    parts: list[Any] = [chunk.as_sparse() for chunk in chunks]
    values = np.concatenate([part.values for part in parts])
    indices = np.concatenate([part.indices for part in parts])
    indptr = _offsets(np.concatenate([np.diff(part.indptr) for part in parts]))
    return Chunk(values, indices, indptr, first.n_features, y, weights, keys=keys)


def densified(matrix: Any) -> Array:
    """A NumPy array as it is, and a SciPy sparse array as a new one."""
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def in_all(flags: Array) -> Array:
    """For each row, whether the flags of all its targets are set."""
    return flags if flags.ndim == 1 else np.asarray(flags.all(axis=1))


def _offsets(lengths: Array) -> Array:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets

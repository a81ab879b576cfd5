"""Sources made of stored arrays: a dense or CSR matrix, a target and weights."""

from collections.abc import Callable

import numpy as np

from .._core.checks import first_fall
from ..errors import DataError
from .chunk import Array, Chunk
from .source import MAX_FEATURES, Schema, Source
from .stored import FLOAT64, INT32, INT64, Stored, float_type

_OFFSETS_AT_ONCE = 1 << 17


class MatrixSource(Source):
    on_close: Callable[[], None] | None = None

    def __init__(
        self, name: str, schema: Schema, values: Stored, n_rows: int, y: Stored | None, weights: Stored | None
    ):
        if schema.n_features > MAX_FEATURES:
            raise DataError(f"{name} has {schema.n_features:,} features, and the limit is {MAX_FEATURES:,}")
        self.name, self.schema, self.n_rows = name, schema, n_rows
        self.values, self.y, self.weights = values, y, weights
        self.has_target, self.has_weights = y is not None, weights is not None
        self.access, self.slow = values.access, values.slow
        self._dtype = float_type(values.dtype)
        self._by_row: list[Stored] = []
        for role, vector in (("target", y), ("weights", weights)):
            if vector is None:
                continue
            if not vector.shape or vector.shape[0] != n_rows or vector.width != 1:
                raise DataError(
                    f"{name} has {n_rows} rows, but the shape of the {role} is {vector.shape}; "
                    "there must be one number for each row"
                )
            self._by_row.append(vector)
        self._row_bytes = 8 * len(self._by_row)

    def release(self, start: int, stop: int) -> None:
        for part in self._by_row:
            part.release(start, stop)

    def prefetch(self, start: int, stop: int) -> None:
        for part in self._by_row:
            part.prefetch(start, stop)

    def close(self) -> None:
        if self.on_close:
            self.on_close()

    def _chunk(self, start: int, stop: int, values: Array, *structure: Array | None) -> Chunk:
        y = None if self.y is None else self.y.read(start, stop, FLOAT64).ravel()
        weights = None if self.weights is None else self.weights.read(start, stop, FLOAT64).ravel()
        return Chunk(values, structure[0], structure[1], self.schema.n_features, y, weights, start)


class DenseSource(MatrixSource):
    sparse = False

    def __init__(self, name: str, schema: Schema, values: Stored, y: Stored | None, weights: Stored | None):
        super().__init__(name, schema, values, values.shape[0], y, weights)
        self._by_row.append(values)
        self._row_bytes += schema.n_features * self._dtype.itemsize
        self.n_values, self.nbytes = self.n_rows * schema.n_features, self.n_rows * self._row_bytes

    def read(self, start: int, stop: int) -> Chunk:
        values = self.values.read(start, stop, self._dtype)
        if values.ndim != 2:
            values = values.reshape(stop - start, self.schema.n_features)
        return self._chunk(start, stop, values, None, None)

    def cuts(self, max_bytes: int, max_rows: int) -> list[int]:
        step = max(1, min(max_rows, max_bytes // self._row_bytes))
        if step > self.values.block:
            step -= step % self.values.block
        return [*range(0, self.n_rows, step), self.n_rows]


class CsrSource(MatrixSource):
    sparse = True

    def __init__(
        self,
        name: str,
        schema: Schema,
        arrays: tuple[Stored, Stored, Stored],
        y: Stored | None,
        weights: Stored | None,
    ):
        values, self.indices, self.indptr = arrays
        if any(len(part.shape) != 1 for part in arrays) or not self.indptr.shape[0]:
            raise DataError(f"{name}: the values, indices and offsets of a sparse matrix must be vectors")
        if self.indices.dtype.kind not in "iu" or self.indptr.dtype.kind not in "iu":
            raise DataError(f"{name}: the indices and offsets of a sparse matrix must be integers")
        super().__init__(name, schema, values, self.indptr.shape[0] - 1, y, weights)
        first, self.n_values = self._offset(0), self._offset(self.n_rows)
        if first != 0 or not 0 <= self.n_values <= values.shape[0] == self.indices.shape[0]:
            raise DataError(
                f"{name}: the sparse offsets run from {first} to {self.n_values}, "
                f"but there are {values.shape[0]} values and {self.indices.shape[0]} indices"
            )
        self.indptr.release(0, self.n_rows + 1)
        self._index_type = INT32 if np.can_cast(self.indices.dtype, INT32) else INT64
        self._value_bytes = self._dtype.itemsize + self._index_type.itemsize
        self._row_bytes += 8
        self.nbytes = self.n_values * self._value_bytes + self.n_rows * self._row_bytes
        self.slow = any(part.slow for part in arrays)

    def read(self, start: int, stop: int) -> Chunk:
        offsets = self._offsets(start, stop)
        first, last = int(offsets[0]), int(offsets[-1])
        values = self.values.read(first, last, self._dtype)
        indices = self.indices.read(first, last, self._index_type)
        return self._chunk(start, stop, values, indices, offsets - first)

    def cuts(self, max_bytes: int, max_rows: int) -> list[int]:
        cuts = [0]
        while (start := cuts[-1]) < self.n_rows:
            count = min(self.n_rows - start, _OFFSETS_AT_ONCE)
            sizes = self._offsets(start, start + count) * self._value_bytes
            sizes += np.arange(8, 8 + (count + 1) * self._row_bytes, self._row_bytes)
            self.indptr.release(start, start + count + 1)
            row = 0
            while row < count:
                fits = int(sizes.searchsorted(min(int(sizes[row]) + max_bytes - 8, 2**62), "right")) - 1
                end = max(row + 1, min(fits, row + max_rows))
                if end == count and row and start + count < self.n_rows:
                    break
                cuts.append(start + end)
                row = end
        return cuts

    def release(self, start: int, stop: int) -> None:
        if self.values.block == 1:
            first, last = self._offset(start), self._offset(stop)
            self.values.release(first, last)
            self.indices.release(first, last)
        self.indptr.release(start, stop + 1)
        super().release(start, stop)

    def prefetch(self, start: int, stop: int) -> None:
        if self.values.block == 1:
            first, last = self._offset(start), self._offset(stop)
            if 0 <= first <= last <= self.n_values:
                self.values.prefetch(first, last)
                self.indices.prefetch(first, last)
        super().prefetch(start, stop)

    def _offset(self, row: int) -> int:
        return int(self.indptr.view(row, row + 1)[0])

    def _offsets(self, start: int, stop: int) -> Array:
        offsets = self.indptr.read(start, stop + 1, INT64)
        row = first_fall(offsets)
        if row < 0 and offsets[-1] > self.n_values:
            row = max(0, int(np.argmax(offsets > self.n_values)) - 1)
        if row >= 0:
            raise DataError(
                f"{self.locate(start + row)}: the sparse offsets go from {offsets[row]} to "
                f"{offsets[row + 1]}, but they must rise from 0 to {self.n_values}"
            )
        return offsets



"""Sources made of stored arrays: a dense or CSR matrix, a target and weights."""

import math
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ..._core.checks import check_indices, first_fall
from ...errors import DataError
from ...system.identity import WatchedFile
from ..chunk import Array, Chunk
from ..source import MAX_FEATURES, Schema, Source
from ..validation import sum_repeats
from .stored import FLOAT64, INT32, INT64, Columns, InMemory, Mapped, Pick, Stored, float_type, gather

CsrArrays = tuple[Stored, Stored, Stored]  # values, indices, offsets
_OFFSETS_AT_ONCE = 1 << 17


def require_one_for_each_row(name: str, n_rows: int, role: str, shape: tuple[int, ...]) -> None:
    """A row may have several targets."""
    several = role == "target" and len(shape) == 2 and shape[1] > 1
    if shape[:1] != (n_rows,) or not (several or math.prod(shape[1:]) == 1):
        raise DataError(
            f"{name} has {n_rows} rows, but the shape of the {role} is {shape}; "
            f"there must be one number for each row{', or one for each of its targets' * (role == 'target')}"
        )


def read_vector(vector: Stored, start: int, stop: int) -> Array:
    """These rows of the target or the weights, as a chunk holds them."""
    if vector.width == 1:
        return vector.read(start, stop, FLOAT64).ravel()
    return vector.read(start, stop, float_type(vector.dtype))


def _row_bytes(vector: Stored) -> int:
    return 8 if vector.width == 1 else vector.width * float_type(vector.dtype).itemsize


class MatrixSource(Source):
    def __init__(
        self, name: str, schema: Schema, values: Stored, n_rows: int, y: Stored | None, weights: Stored | None
    ):
        if schema.n_features > MAX_FEATURES:
            raise DataError(f"{name} has {schema.n_features:,} features, and the limit is {MAX_FEATURES:,}")
        self.name, self.schema, self.n_rows = name, schema, n_rows
        self.values, self._dtype = values, float_type(values.dtype)
        self.access, self.slow, self.convert_helps = values.access, values.slow, values.copied
        self._vectors: dict[str, Stored] = {}
        self._files = set(values.files)
        self.has_target = self.has_weights = False
        self.nbytes = self._row_bytes = 0
        if y is not None:
            self.attach("target", y)
        if weights is not None:
            self.attach("weights", weights)

    def attach(self, role: str, vector: Stored) -> None:
        """Set the "target" or the "weights"."""
        require_one_for_each_row(self.name, self.n_rows, role, vector.shape)
        self._add_row_bytes(
            _row_bytes(vector) - (_row_bytes(self._vectors[role]) if role in self._vectors else 0)
        )
        if role == "target":
            self.n_targets, self.target_size = vector.width, _row_bytes(vector) // vector.width
            # To decode them once, the features must be copied too.
            many = vector.width > 1 and 8 * math.prod(vector.shape) > math.prod(self.values.shape)
            self.slow |= many and vector.slow
        self._vectors[role] = vector
        self.watch(vector.files)
        self.has_target, self.has_weights = "target" in self._vectors, "weights" in self._vectors

    def watch(self, files: Iterable[WatchedFile]) -> None:
        """Refuse to be read once any of these files has changed."""
        self._files.update(files)

    def require_unchanged(self) -> None:
        for file in self._files:
            file.require_unchanged()

    def read(self, start: int, stop: int) -> Chunk:
        try:
            return self._read(start, stop)
        finally:  # a change is also the true cause of any error
            self.require_unchanged()

    def cuts(self, max_bytes: int, max_rows: int) -> list[int]:
        try:
            return self._cuts(max_bytes, max_rows)
        except DataError:
            self.require_unchanged()
            raise

    @abstractmethod
    def _read(self, start: int, stop: int) -> Chunk: ...

    @abstractmethod
    def _cuts(self, max_bytes: int, max_rows: int) -> list[int]: ...

    def release(self, start: int, stop: int) -> None:
        self.require_unchanged()  # mapped rows are used after `read` returns
        for part in self._vectors.values():
            part.release(start, stop)

    def prefetch(self, start: int, stop: int) -> None:
        for part in self._vectors.values():
            part.prefetch(start, stop)

    def vectors(self, start: int, stop: int) -> tuple[Array | None, Array | None]:
        """The target and the weights of these rows."""
        return self._vector("target", start, stop), self._vector("weights", start, stop)

    def _add_row_bytes(self, count: int) -> None:
        self._row_bytes += count
        self.nbytes += count * self.n_rows

    def _vector(self, role: str, start: int, stop: int) -> Array | None:
        vector = self._vectors.get(role)
        return None if vector is None else read_vector(vector, start, stop)


class DenseSource(MatrixSource):
    sparse = False

    def __init__(self, name: str, schema: Schema, values: Stored, y: Stored | None, weights: Stored | None):
        super().__init__(name, schema, values, values.shape[0], y, weights)
        self._add_row_bytes(schema.n_features * self._dtype.itemsize)
        self.n_values, self.copied = self.n_rows * schema.n_features, values.copied

    def _read(self, start: int, stop: int) -> Chunk:
        values = self.values.read(start, stop, self._dtype)
        if values.ndim != 2:
            values = values.reshape(stop - start, self.schema.n_features)
        y, weights = self.vectors(start, stop)
        return Chunk(values, None, None, self.schema.n_features, y, weights, start)

    def cells(self, start: int, stop: int) -> tuple[list[Array], list[Array]]:
        y = self._vector("target", start, stop)
        return self.values.parts(start, stop), [] if y is None else [y]

    def _cuts(self, max_bytes: int, max_rows: int) -> list[int]:
        self.values.prepare()
        step, block = max(1, min(max_rows, max_bytes // self._row_bytes)), self.values.block
        if step >= block:
            return [*range(0, self.n_rows, step - step % block), self.n_rows]
        step = -(-block // -(-block // step))  # equal parts of a block
        tops = range(0, self.n_rows, block)
        starts = (row for top in tops for row in range(top, min(top + block, self.n_rows), step))
        return [*starts, self.n_rows]

    def release(self, start: int, stop: int) -> None:
        self.values.release(start, stop)
        super().release(start, stop)

    def prefetch(self, start: int, stop: int) -> None:
        self.values.prefetch(start, stop)
        super().prefetch(start, stop)


class TableSource(DenseSource):
    """Features, target and weights that are columns of the same arrays, and so are read together."""

    def __init__(self, name: str, schema: Schema, features: list[Pick], y: list[Pick], weights: list[Pick]):
        vectors = [Columns(picks) if picks else None for picks in (y, weights)]
        self._groups = [Columns(features), *filter(None, vectors)]
        if len({part.shape[0] for group in self._groups for part in group.runs}) > 1:
            raise DataError(f"{name}: the columns differ in length")
        super().__init__(name, schema, self._groups[0], vectors[0], vectors[1])

    def _read(self, start: int, stop: int) -> Chunk:
        values, *vectors = gather(self._groups, start, stop)
        found = {
            role: read_vector(InMemory(rows), 0, len(rows))
            for role, rows in zip(self._vectors, vectors, strict=True)
        }
        return Chunk(values, None, None, values.shape[1], found.get("target"), found.get("weights"), start)


class CsrSource(MatrixSource):
    sparse = True

    def __init__(
        self,
        name: str,
        schema: Schema,
        arrays: CsrArrays,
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
        self._add_row_bytes(8)
        self.nbytes += self.n_values * self._value_bytes
        self.slow |= any(part.slow for part in arrays)
        self._mapped = isinstance(values, Mapped) or isinstance(self.indices, Mapped)

    def _read(self, start: int, stop: int) -> Chunk:
        offsets = self.offsets(start, stop)
        first, last = int(offsets[0]), int(offsets[-1])
        values = self.values.read(first, last, self._dtype)
        indices = self.indices.read(first, last, self._index_type)
        y, weights = self.vectors(start, stop)
        chunk = Chunk(values, indices, offsets - first, self.schema.n_features, y, weights, start)
        return _merge_repeated_bools(chunk) if self.values.dtype == bool else chunk

    def _cuts(self, max_bytes: int, max_rows: int) -> list[int]:
        def size(row: int) -> int:
            return int(offsets[row]) * self._value_bytes + row * self._row_bytes

        self.values.prepare()
        self.indices.prepare()
        cuts = [0]
        while (start := cuts[-1]) < self.n_rows:
            count = min(self.n_rows - start, _OFFSETS_AT_ONCE)
            offsets = self.offsets(start, start + count)
            row = 0
            while row < count:
                fits = bisect_right(range(count + 1), size(row) + max_bytes - 8, row, key=size) - 1
                end = max(row + 1, min(fits, row + max_rows))
                if end == count and row and start + count < self.n_rows:
                    break
                cuts.append(start + end)
                row = end
            self.indptr.release(start, start + count + 1)
        return cuts

    def release(self, start: int, stop: int) -> None:
        if run := self._mapped_values(start, stop):
            self.values.release(*run)
            self.indices.release(*run)
        self.indptr.release(start, stop + 1)
        super().release(start, stop)

    def prefetch(self, start: int, stop: int) -> None:
        if run := self._mapped_values(start, stop):
            self.values.prefetch(*run)
            self.indices.prefetch(*run)
        super().prefetch(start, stop)

    def _mapped_values(self, start: int, stop: int) -> tuple[int, int] | None:
        """Where these rows' values start and stop, if they are mapped and the offsets are in range."""
        if not self._mapped:
            return None
        first, last = self._offset(start), self._offset(stop)
        return (first, last) if 0 <= first <= last <= self.n_values else None

    def _offset(self, row: int) -> int:
        return int(self.indptr.view(row, row + 1)[0])

    def offsets(self, start: int, stop: int) -> Array:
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


def _merge_repeated_bools(chunk: Chunk) -> Chunk:
    """Repeated entries are summed, and in a matrix of bools True + True is True."""
    assert chunk.indices is not None and chunk.indptr is not None
    outside, repeats = check_indices(chunk.indices, chunk.indptr, chunk.n_features)
    if outside >= 0 or not repeats:  # `Dataset` reports an index that is out of range
        return chunk
    summed = sum_repeats(chunk)
    return replace(summed, values=summed.values.clip(max=1))

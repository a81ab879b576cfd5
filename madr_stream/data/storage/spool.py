"""Rows written once, to memory while there is room and then to temporary files, and read as a source."""

import tempfile
from contextlib import suppress
from typing import Any

import numpy as np

from ...system import calls
from ...system.resources import MB, Resources
from ...system.temporary import scratch_space
from ...system.threads import in_turn
from ..chunk import Array, Chunk
from ..source import Schema, Source
from .matrix import CsrSource, DenseSource, MatrixSource
from .stored import Stored, map_file, stored


class Spool:
    """Chunks appended in order, by one thread at a time. They may differ in layout and type."""

    def __init__(self, room: int = 0):
        """Rows that take at most `room` bytes stay in memory."""
        self.n_rows = self.n_values = self.n_features = 0
        self._room, self._n_targets = room, 1
        self._parts: dict[str, _InMemory | _OnDisk] = {}
        self._types: dict[str, np.dtype[Any]] = {}

    def __enter__(self) -> "Spool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def append(self, chunk: Chunk) -> None:
        """Write the rows. The caller may then reuse the chunk's arrays."""
        if not chunk.n_rows:
            return
        with scratch_space():
            self._make_room_for(chunk)
            self._write(chunk)

    def shift_indices(self, shift: int) -> None:
        """Add a number to every CSR index written so far."""
        if indices := self._parts.get("indices"):
            indices.add(shift, self._types["indices"])

    def finish(self, name: str, schema: Schema | None = None) -> MatrixSource:
        """The rows as a source, which needs the spool no longer. The schema sets the width."""
        schema = schema or Schema(self.n_features)
        with scratch_space():
            parts = {part: self._stored(part, schema.n_features) for part in self._parts}
        self.close()
        y, weights = parts.get("y"), parts.get("weights")
        source: MatrixSource
        if "indptr" in parts:
            source = CsrSource(name, schema, (parts["values"], parts["indices"], parts["indptr"]), y, weights)
        else:
            values = parts.get("values") or stored(np.empty((0, schema.n_features)))
            source = DenseSource(name, schema, values, y, weights)
        source.access = f"decoded once into {'memory' if self._room > 0 else 'a temporary file'}"
        return source

    def close(self) -> None:
        for part in self._parts.values():
            part.close()
        self._parts = {}

    def _make_room_for(self, chunk: Chunk) -> None:
        """Widen the stored types to hold this chunk. That rewrites the spool, but only a few times."""
        types = dict(self._types)
        for part in ("values", "indices", "indptr", "y", "weights"):
            if (array := getattr(chunk, part)) is not None and (part not in types or array.itemsize == 8):
                types[part] = array.dtype
        if types != self._types:
            written = self.finish("") if self.n_rows else None
            self.n_rows = self.n_values = 0
            self._types = types
            self._parts = {part: _InMemory(self._room) if self._room > 0 else _OnDisk() for part in types}
            if "indptr" in types:
                self._put("indptr", np.zeros(1))
            if written:
                for run in written.runs(MB):
                    self._write(written.read(*run))
                    written.release(*run)

    def _write(self, chunk: Chunk) -> None:
        if "indptr" in self._types:
            chunk = chunk.as_sparse()
        for part in self._types:
            array = chunk.row_weights() if part == "weights" else getattr(chunk, part)
            self._put(part, array[1:] + self.n_values if part == "indptr" else array)
        self.n_rows, self._n_targets = self.n_rows + chunk.n_rows, chunk.n_targets
        self.n_values += chunk.values.size
        self.n_features = max(self.n_features, chunk.n_features)

    def _put(self, part: str, array: Array) -> None:
        array = np.ascontiguousarray(array, self._types[part])
        if 0 < self._room <= array.nbytes:
            for name in self._types:
                held, self._parts[name] = self._parts[name], _OnDisk()
                self._parts[name].write(held.contents())
        self._room -= array.nbytes
        self._parts[part].write(array)

    def _stored(self, part: str, width: int) -> Stored:
        array = self._parts[part].contents().view(self._types[part])
        if part == "y" and self._n_targets > 1:
            return stored(array.reshape(self.n_rows, self._n_targets))
        dense = part == "values" and "indptr" not in self._types
        return stored(array.reshape(self.n_rows, width) if dense else array)


def spooled(source: Source, resources: Resources, in_memory: bool = False) -> Source:
    """A copy of a source that is quick to read again: in a temporary file, or in memory if there is room."""

    def keep(read: tuple[Chunk, tuple[int, int]]) -> None:
        spool.append(read[0])
        source.release(*read[1])

    with Spool(resources.room if in_memory else 0) as spool:
        runs = source.runs(min(4 * MB, resources.chunk_bytes))
        in_turn(lambda run: (source.read(*run), run), keep, runs, resources.threads)
        return spool.finish(source.name, source.schema)


class _InMemory:
    """Bytes in a private mapping, which grows without being copied, and in huge pages once it is large."""

    def __init__(self, largest: int):
        self._size, self._largest, self._mapping = 0, largest, calls.private_memory(MB)

    def write(self, array: Array) -> None:
        start, self._size = self._size, self._size + array.nbytes
        if self._size > len(self._mapping):
            self._mapping = calls.enlarged(
                self._mapping, -(-3 * self._size // (4 * MB)) * 2 * MB, self._largest
            )
        self.contents()[start:] = array.reshape(-1).view(np.uint8)

    def add(self, number: int, dtype: np.dtype[Any]) -> None:
        self.contents().view(dtype)[:] += number

    def contents(self) -> Array:
        return np.frombuffer(self._mapping, np.uint8, self._size)

    def close(self) -> None:
        """The mapping lasts as long as any view of it."""


class _OnDisk:
    """Bytes in a file with no name, so that nothing outlives the process, however it ends."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=1 << 16)  # noqa: SIM115

    def write(self, array: Array) -> None:
        self._file.write(array.data)

    def add(self, number: int, dtype: np.dtype[Any]) -> None:
        block = np.empty(MB // 4, dtype)
        self._file.seek(0)
        while size := self._file.readinto(block):  # type: ignore[attr-defined]
            block += number
            self._file.seek(-size, 1)
            self.write(block[: size // block.itemsize])

    def contents(self) -> Array:
        self._file.flush()
        return map_file(self._file.fileno())

    def close(self) -> None:
        with suppress(OSError):  # a full disk has been reported already
            self._file.close()

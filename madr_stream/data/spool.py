"""Rows written once to temporary files, then read as a mapped source."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import numpy as np

from ..resources import MB
from .chunk import Array, Chunk
from .matrix import CsrSource, DenseSource, MatrixSource
from .source import Schema
from .stored import Stored, map_file, stored


class Spool:
    """Chunks appended in order, by one thread at a time. They may differ in layout and type.

    The files have no names, so nothing outlives the process, however it ends.
    """

    def __init__(self) -> None:
        self.n_rows = self.n_values = self.n_features = 0
        self._files: dict[str, IO[bytes]] = {}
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
        if file := self._files.get("indices"):
            block = np.empty(MB // 4, self._types["indices"])
            file.seek(0)
            while size := file.readinto(block):  # type: ignore[attr-defined]
                block += shift
                file.seek(-size, 1)
                file.write(block[: size // block.itemsize].data)

    def finish(self, name: str, schema: Schema | None = None) -> MatrixSource:
        """The rows as a source, which needs the spool no longer. The schema has the last word on width."""
        schema = schema or Schema(self.n_features)
        with scratch_space():
            parts = {part: self._map(part, schema.n_features) for part in self._files}
        self.close()
        y, weights = parts.get("y"), parts.get("weights")
        source: MatrixSource
        if "indptr" in parts:
            source = CsrSource(name, schema, (parts["values"], parts["indices"], parts["indptr"]), y, weights)
        else:
            values = parts.get("values") or stored(np.empty((0, schema.n_features)))
            source = DenseSource(name, schema, values, y, weights)
        source.access = "decoded once into a temporary file"
        return source

    def close(self) -> None:
        for file in self._files.values():
            with suppress(OSError):  # a full disk has been reported already
                file.close()
        self._files = {}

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
            self._files = {part: tempfile.TemporaryFile(buffering=1 << 16) for part in types}  # noqa: SIM115
            if "indptr" in types:
                self._files["indptr"].write(bytes(8))
            cuts = written.cuts(MB, MB) if written else []
            for start, stop in zip(cuts, cuts[1:], strict=False):
                assert written
                self._write(written.read(start, stop))
                written.release(start, stop)

    def _write(self, chunk: Chunk) -> None:
        if "indptr" in self._types:
            chunk = chunk.as_sparse()
        for part, file in self._files.items():
            array = chunk.row_weights() if part == "weights" else getattr(chunk, part)
            if part == "indptr":
                array = array[1:] + self.n_values
            file.write(np.ascontiguousarray(array, self._types[part]).data)
        self.n_rows += chunk.n_rows
        self.n_values += chunk.values.size
        self.n_features = max(self.n_features, chunk.n_features)

    def _map(self, part: str, width: int) -> Stored:
        self._files[part].flush()
        array: Array = map_file(self._files[part].fileno()).view(self._types[part])
        dense = part == "values" and "indptr" not in self._types
        return stored(array.reshape(self.n_rows, width) if dense else array)


@contextmanager
def scratch_space() -> Iterator[None]:
    """Say where temporary files go when one cannot be written."""
    try:
        yield
    except OSError as error:
        raise OSError(
            error.errno,
            f"cannot write a temporary file in {tempfile.gettempdir()}: {error.strerror}; "
            "set TMPDIR to a folder with more room",
        ) from error

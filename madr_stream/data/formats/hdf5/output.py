"""Writing an HDF5 file of contiguous arrays whose sizes are known beforehand."""

import io
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import h5py
import numpy as np
from numpy.typing import DTypeLike

from ....system.calls import reserve
from ...chunk import Array

Shapes = Mapping[str, tuple[tuple[int, ...], DTypeLike]]


@contextmanager
def array_writer(
    path: str, shapes: Shapes, annotate: Callable[[h5py.File], None] | None = None
) -> Iterator[Callable[[str, Array], None]]:
    """Give a function that appends rows to a named array. `annotate` adds attributes and small datasets."""
    metadata = _SparseFile()
    places = _lay_out(metadata, shapes, annotate)
    with open(path, "wb") as file:
        reserve(file.fileno(), metadata.size)
        for place, data in metadata.writes:
            file.seek(place)
            file.write(data)

        def append(name: str, rows: Array) -> None:
            if rows.size:
                file.seek(places[name])
                places[name] += file.write(np.ascontiguousarray(rows, shapes[name][1]).data)

        yield append


def _lay_out(
    image: "_SparseFile", shapes: Shapes, annotate: Callable[[h5py.File], None] | None
) -> dict[str, int]:
    """Write the metadata, leaving room for the arrays, and return where each one starts."""
    places = {}
    with h5py.File(image, "w", alignment_threshold=1024, alignment_interval=4096) as file:
        for name, (shape, dtype) in shapes.items():
            layout = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
            layout.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
            array = file.create_dataset(name, shape, dtype, dcpl=layout, fill_time="never")
            places[name] = array.id.get_offset()
        if annotate:
            annotate(file)
    return places


class _SparseFile(io.RawIOBase):
    """A file in memory that holds only what was written. HDF5 can crash after a failed write to disk."""

    def __init__(self) -> None:
        self.writes: list[tuple[int, bytes]] = []
        self.size = self._position = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def write(self, data: Any) -> int:
        self.writes.append((self._position, bytes(data)))
        self.size = max(self.size, self.seek(len(data), os.SEEK_CUR))
        return len(data)

    def readinto(self, buffer: Any) -> int:
        start, out = self._position, np.frombuffer(buffer, np.uint8)
        out[:] = 0
        for place, data in self.writes:
            low, high = max(start, place), min(start + len(out), place + len(data))
            if low < high:
                out[low - start : high - start] = np.frombuffer(data, np.uint8, high - low, low - place)
        self._position += len(out)
        return len(out)

    def truncate(self, size: Any = None) -> int:
        self.size = size
        return self.size

"""Arrays that are stored in chunks, decoded once a pass and on all threads.

The chunks of HDF5 and Zarr are called tiles here. A band is the tiles that share a run of rows.
"""

import math
import tempfile
import threading
import weakref
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import IO, Any

import numpy as np

from ...system.calls import read_at
from ...system.resources import Resources
from ...system.temporary import scratch_space
from ...system.threads import in_order
from ..chunk import Array
from .stored import Stored, copy_into

Corner = tuple[int, ...]


@dataclass
class _Band:
    size: int
    lock: threading.Lock = field(default_factory=threading.Lock)
    rows: Array | None = None
    served: int = 0


class BandCache:
    """Bands that are partly read. One cache serves all the files of a data set."""

    def __init__(self, capacity: int):
        self.capacity, self._size = capacity, 0
        self._bands: dict[object, _Band] = {}
        self._lock = threading.Lock()

    def get(self, key: object, size: int) -> _Band:
        with self._lock:
            if (band := self._bands.pop(key, None)) is None:
                band = _Band(size + 1024)  # with its bookkeeping
                self._size += band.size
            while self._size > self.capacity and self._bands:
                self._size -= self._bands.pop(next(iter(self._bands))).size
            self._bands[key] = band
            return band

    def discard(self, key: object) -> None:
        with self._lock:
            if band := self._bands.pop(key, None):
                self._size -= band.size


class Tiled(Stored):
    """Rows from tiles. `label` names the array and its tiles, for the error if they are too large."""

    slow = True

    def __init__(
        self,
        label: str,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        tile_shape: tuple[int, ...],
        cache: BandCache,
        resources: Resources,
        decoder: str = "on all threads",
    ):
        self.shape, self.dtype, self.block = shape, dtype, tile_shape[0]
        self._tile_shape, self._cache, self._threads = tile_shape, cache, resources.threads
        self._tile_bytes = math.prod(tile_shape) * dtype.itemsize
        resources.require(3 * self._tile_bytes, label)
        self._band_bytes = min(self.block, self.shape[0]) * self.width * self.dtype.itemsize
        self._in_cache = max(self._band_bytes, self._tile_bytes) * (self._threads + 2) <= cache.capacity
        self._threads = max(1, min(self._threads, resources.memory // (6 * self._tile_bytes)))
        self._recent: tuple[int, ...] = ()  # the bands last decoded
        self._unpacked: IO[bytes] | None = None
        self._lock, self._key = threading.Lock(), object()
        self.access = f"decoded {decoder}"
        if not self._in_cache:
            self.access += ", once, into a temporary file"

    @abstractmethod
    def _tile(self, corner: Corner) -> Array:
        """A tile. One at an edge may be cut to the array's shape, or not."""

    def view(self, start: int, stop: int) -> Array:
        if not self._in_cache:
            return self._from_unpacked(start, stop)
        if start < stop and start // self.block == (stop - 1) // self.block:
            return self._part_of_band(start, stop)
        # Whole bands are decoded in place. The others are shared with the neighbouring reads.
        low = min(stop, start + -start % self.block)
        high = max(low, stop if stop == self.shape[0] else stop - stop % self.block)
        out = np.empty((stop - start, *self.shape[1:]), self.dtype)
        if high < stop:
            out[high - start :] = self._part_of_band(high, stop)
        self._decode(low, out[low - start : high - start])
        if start < low:
            out[: low - start] = self._part_of_band(start, low)
        return out

    def tiles(self) -> Iterator[Array]:
        """All the tiles, in row order."""
        return map(self._tile, self._corners(0, self.shape[0]))

    def prepare(self) -> None:
        with self._lock:
            if not self._in_cache and self._unpacked is None:
                self._unpacked = self._unpack()

    def _part_of_band(self, start: int, stop: int) -> Array:
        top = start - start % self.block
        band = self._cache.get((self._key, top), self._band_bytes)
        # Rather than wait for another thread, decode one of the bands that come next.
        for ahead in range(top, self.shape[0], self.block)[1 : self._threads]:
            if band.rows is not None or not band.lock.locked() or stop - start > self.block // 2:
                break
            later = self._cache.get((self._key, ahead), self._band_bytes)
            if not later.lock.locked() and ahead not in self._recent:
                self._fill(later, ahead)
        rows = self._fill(band, top)
        band.served += stop - start
        if band.served >= len(rows):
            self._cache.discard((self._key, top))
        return rows[start - top : stop - top]

    def _fill(self, band: _Band, top: int) -> Array:
        with band.lock:
            if band.rows is None:
                self._recent = (*self._recent[-2 * self._threads :], top)
                band.rows = self._band(top)
            return band.rows

    def _band(self, top: int) -> Array:
        shape = (min(self.block, self.shape[0] - top), *self.shape[1:])
        if self._tile_shape[1:] == shape[1:]:  # one tile, which needs no copy
            return self._tile((top, *[0] * len(shape[1:])))[: shape[0]]
        rows = np.empty(shape, self.dtype)
        self._decode(top, rows)
        return rows

    def _decode(self, top: int, out: Array) -> None:
        # Narrow tiles are gathered by column, then transposed in one go.
        narrow = out.ndim == 2 and self._tile_shape[1] * out.itemsize < min(32, out.strides[0])
        columns = np.empty((out.shape[1], min(self.block, len(out))), self.dtype).T if narrow else None
        for row in range(0, len(out), self.block):
            band = out[row : row + self.block]
            gathered = band if columns is None else columns[: len(band)]
            for corner in self._corners(top + row, top + row + 1):
                _place(gathered, self._tile(corner), corner)
            if columns is not None:
                copy_into(band, gathered)

    def _corners(self, start: int, stop: int) -> Iterator[Corner]:
        across = (range(0, size, step) for size, step in zip(self.shape, self._tile_shape, strict=True))
        return product(range(start - start % self.block, stop, self.block), *list(across)[1:])

    def _from_unpacked(self, start: int, stop: int) -> Array:
        self.prepare()
        assert self._unpacked
        narrow = len(self.shape) == 2 and self._tile_shape[1] * self.dtype.itemsize < 32
        out = np.empty((stop - start, *self.shape[1:]), self.dtype, order="F" if narrow else "C")
        row_bytes = self._tile_bytes // self.block
        for corner in self._corners(start, stop):
            low, high = max(start, corner[0]), min(stop, corner[0] + self.block)
            place = self._place_in_file(corner) + (low - corner[0]) * row_bytes
            data = read_at(self._unpacked.fileno(), (high - low) * row_bytes, place)
            rows = np.frombuffer(data, self.dtype).reshape(high - low, *self._tile_shape[1:])
            _place(out[low - start : high - start], rows, corner)
        return out

    def _unpack(self) -> IO[bytes]:
        """Decode every tile into a temporary file, for bands that are too large to hold."""

        def whole_tile(corner: Corner) -> tuple[Corner, Array]:
            tile = self._tile(corner)
            if tile.shape[1:] != self._tile_shape[1:]:
                tile, part = np.zeros((len(tile), *self._tile_shape[1:]), self.dtype), tile
                tile[tuple(map(slice, part.shape))] = part
            return corner, np.ascontiguousarray(tile)

        with scratch_space():
            file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, file.close)
            for corner, tile in in_order(whole_tile, self._corners(0, self.shape[0]), self._threads):
                file.seek(self._place_in_file(corner))
                file.write(tile.reshape(-1).view(np.uint8).data)
                del tile
            file.flush()
        return file

    def _place_in_file(self, corner: Corner) -> int:
        number = 0
        for at, size, step in zip(corner, self.shape, self._tile_shape, strict=True):
            number = number * -(-size // step) + at // step
        return number * self._tile_bytes


def require_whole_blosc(data: Any) -> None:
    """Check the size in a Blosc header, which the decoder would trust and read past the end."""
    if not 16 <= int.from_bytes(data[12:16], "little") <= len(data):
        raise ValueError("a Blosc block is cut off")


def _place(band: Array, tile: Array, corner: Corner) -> None:
    part = band[(slice(None), *(slice(at, at + n) for at, n in zip(corner[1:], tile.shape[1:], strict=True)))]
    copy_into(part, tile[tuple(map(slice, part.shape))])

"""HDF5 datasets that cannot be mapped. Their usual filters are undone here, outside HDF5's lock."""

import math
import zlib
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import h5py
import numpy as np
from h5py import h5z

from ...._core.checks import fletcher32
from ...._core.layout import unshuffle
from ....errors import DataError
from ....system.resources import Resources
from ...chunk import Array
from ...storage.stored import Stored, copy_into
from ...storage.tiles import BandCache, Corner, Tiled, require_whole_blosc
from .objects import Handle, element_type, read_selection
from .storage import filters

_OUR_FILTERS = {h5z.FILTER_DEFLATE, h5z.FILTER_SHUFFLE, h5z.FILTER_FLETCHER32}
_BLOSC = 32001
_CODECS = {_BLOSC: "blosc", 32015: "zstd"}  # in numcodecs, which unlike HDF5 decodes outside any lock
_SMALL_TILE = 4096  # bytes; below this HDF5's own loop is faster than ours


class Sliced(Stored):
    """A dataset that HDF5 reads for us, one thread at a time."""

    access, slow = "read through HDF5", True

    def __init__(self, dataset: h5py.Dataset, handle: Handle, name: str, transposed: bool):
        self._handle, self._name, self._transposed = handle, name, transposed
        self._order = slice(None, None, -1 if transposed else 1)
        self.shape, self.dtype = dataset.shape[self._order], element_type(dataset)

    def view(self, start: int, stop: int) -> Array:
        return self._box((start, *[0] * len(self.shape[1:])), (stop - start, *self.shape[1:]))

    def _box(self, corner: Corner, size: tuple[int, ...]) -> Array:
        """The elements from a corner on, up to this size or the dataset's edge."""
        dataset = self._handle()
        size = tuple(min(n, end - at) for at, n, end in zip(corner, size, self.shape, strict=True))
        part, selection = np.zeros(size[self._order], self.dtype), dataset.id.get_space()
        selection.select_hyperslab(corner[self._order], part.shape)
        try:
            read_selection(dataset, selection, part)
        except OSError as error:
            if _uses_snappy(dataset):
                raise DataError(
                    f"{self._name} cannot be decoded: it needs Snappy, which the Blosc filter in use may "
                    "lack; import hdf5plugin before netCDF4, and unset HDF5_PLUGIN_PATH"
                ) from None
            raise self._damaged(corner[0], error) from None
        return part.T if self._transposed else part

    def _damaged(self, row: int, cause: object) -> DataError:
        return DataError(f"{self._name} is damaged at or after element {row} of its first axis: {cause}")


class Chunked(Tiled, Sliced):
    """A chunked dataset. `standard` says that its decoded bytes are those of a NumPy array."""

    def __init__(
        self,
        dataset: h5py.Dataset,
        handle: Handle,
        name: str,
        transposed: bool,
        standard: bool,
        cache: BandCache,
        resources: Resources,
    ):
        Sliced.__init__(self, dataset, handle, name, transposed)
        ours = (
            standard
            and math.prod(dataset.chunks) * self.dtype.itemsize >= _SMALL_TILE
            and _can_decode(dataset)
        )
        label = f"{name}, whose HDF5 chunks are {dataset.chunks},"
        decoder = "on all threads" if ours else "by HDF5"
        super().__init__(
            label, self.shape, self.dtype, dataset.chunks[self._order], cache, resources, decoder
        )
        self._filters = filters(dataset) if ours else None
        self._codecs = {
            code: import_module(f"numcodecs.{_CODECS[code]}")
            for code in self._filters or ()
            if code in _CODECS
        }

    def _decode(self, top: int, out: Array) -> None:
        if self._filters is not None:
            return super()._decode(top, out)
        # HDF5 keeps a record of several kilobytes for each tile of a selection.
        step = self.block * max(1, 1024 * self._tile_bytes // self._band_bytes)
        for row in range(0, len(out), step):
            copy_into(out[row : row + step], Sliced.view(self, top + row, top + min(len(out), row + step)))

    def _tile(self, corner: Corner) -> Array:
        if self._filters is None:
            return self._box(corner, self._tile_shape)
        dataset = self._handle()
        try:
            skipped, data = dataset.id.read_direct_chunk(corner[self._order])
        except (OSError, RuntimeError, ValueError, MemoryError):
            # Never written: HDF5 supplies the fill value, or reports the damage.
            return self._box(corner, self._tile_shape)
        at_edge = any(at + n > end for at, n, end in zip(corner, self._tile_shape, self.shape, strict=True))
        if self._filters and at_edge and len(data) == self._tile_bytes:
            # A writer may leave these unfiltered, which their mask does not show.
            return self._box(corner, self._tile_shape)
        try:
            tile = self._unfilter(data, skipped).reshape(self._tile_shape[self._order])
        except (zlib.error, ValueError, RuntimeError) as error:
            raise self._damaged(corner[0], error) from None
        return tile.T if self._transposed else tile

    def _unfilter(self, data: Any, skipped: int) -> Array:
        for position, code in reversed(list(enumerate(self._filters or ()))):
            if skipped >> position & 1:
                continue
            if code == h5z.FILTER_DEFLATE:
                data = zlib.decompress(data, bufsize=self._tile_bytes + 8)
            elif code == h5z.FILTER_SHUFFLE:
                planes, data = np.frombuffer(data, np.uint8), np.empty(len(data), np.uint8)
                whole = len(data) - len(data) % self.dtype.itemsize
                unshuffle(planes[:whole], data[:whole], self.dtype.itemsize)
                data[whole:] = planes[whole:]
            elif code in self._codecs:
                if code == _BLOSC:
                    require_whole_blosc(data)
                data = self._codecs[code].decompress(data)
            else:
                data, checksum = memoryview(data)[:-4], bytes(data[-4:])
                if fletcher32(data) != int.from_bytes(checksum, "little"):
                    raise ValueError("a checksum does not match")
        return np.frombuffer(data, self.dtype)


def _can_decode(dataset: h5py.Dataset) -> bool:
    """Whether we can undo all its filters without HDF5."""
    others = set(filters(dataset)) - _OUR_FILTERS
    return not others or (
        others <= set(_CODECS) and not _uses_snappy(dataset) and bool(find_spec("numcodecs"))
    )


def _uses_snappy(dataset: h5py.Dataset) -> bool:
    """Whether Blosc's seventh setting, its compressor, is Snappy. Many builds lack it, as numcodecs' does."""
    settings = dataset.id.get_create_plist().get_filter_by_id(_BLOSC)[1] if _BLOSC in filters(dataset) else ()
    return settings[6:7] == (3,)

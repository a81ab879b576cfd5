"""One Zarr array as a stored array. A chunk is an object of the store, or a part of a shard that is one."""

import math
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np

from ....errors import DataError
from ....system.identity import changed
from ....system.resources import Resources
from ...chunk import Array
from ...storage.tiles import BandCache, Corner, Tiled
from .codecs import Decode, Metadata, decoder, one_chunk
from .stores import WHOLE, Store

_NO_CHUNK = 2**64 - 1  # in a shard's index
_CHECKSUM_BYTES = 4


class Chunked(Tiled):
    """A Zarr array whose keys begin with `prefix`. `array` is the zarr library's view of its metadata."""

    def __init__(
        self,
        store: Store,
        prefix: str,
        label: str,
        metadata: Metadata,
        array: Any,
        cache: BandCache,
        resources: Resources,
    ):
        self._store, self._prefix, self.label = store, prefix, label
        self._encode_key, self.fill = array.metadata.encode_chunk_key, array.fill_value
        self.object_shape = tile_shape = tuple(array.shards or array.chunks)
        changes, self._sharded = {}, False
        if sharding := _sharding(metadata):
            tile_shape, changes, self._sharded = tuple(array.chunks), {"codecs": sharding["codecs"]}, True
            self._prepare_indexes(metadata, sharding, 2 * resources.threads)
        self._decode_chunk, direct = decoder(one_chunk(metadata, tile_shape, **changes))
        super().__init__(
            f"{label}, whose Zarr chunks are {tile_shape},",
            array.shape,
            array.dtype,
            tile_shape,
            cache,
            resources,
            "on all threads" if direct else "by the zarr library",
        )
        self.present = self._list()
        self.on_gap: Callable[[str], None] = lambda key: None  # is told of a shard that lacks a chunk
        self._requested = 0  # the objects before this one, in row order, have been asked for

    def key(self, place: Corner) -> str:
        """The key of the object at this place in the grid."""
        return f"{self._prefix}{self._encode_key(place)}"

    def _list(self) -> Array:
        """For each place in the grid, whether the store has its object."""
        grid = tuple(-(-size // step) for size, step in zip(self.shape, self.object_shape, strict=True))
        present = np.zeros(grid, bool)
        for key in self._store.keys(self._prefix, map(self._encode_key, product(*map(range, grid)))):
            place = tuple(map(int, re.findall(r"\d+", key)))
            if (
                len(place) == len(grid)
                and self._encode_key(place) == key
                and all(map(int.__lt__, place, grid))
            ):
                present[place] = True
        return present

    def _prepare_indexes(self, metadata: Metadata, sharding: dict[str, Any], least_kept: int) -> None:
        counts = tuple(a // b for a, b in zip(self.object_shape, sharding["chunk_shape"], strict=True))
        codecs = sharding["index_codecs"]
        decode, _ = decoder(
            one_chunk(metadata, (*counts, 2), codecs=codecs, data_type="uint64", fill_value=0)
        )
        size = 16 * math.prod(counts) + _CHECKSUM_BYTES * sum(each["name"] == "crc32c" for each in codecs)
        part = slice(size) if sharding.get("index_location") == "start" else slice(-size, None)
        across = math.prod(
            -(-a // b) for a, b in zip(metadata["shape"][1:], self.object_shape[1:], strict=True)
        )
        store, label = self._store, self.label  # and not self, which would then outlive its use
        self._index = lru_cache(2 * across + least_kept)(
            lambda key: _decoded(store, key, part, decode, label)
        )

    def _tile(self, corner: Corner) -> Array:
        place = tuple(at // step for at, step in zip(corner, self.object_shape, strict=True))
        if not self.present[place]:
            return self._filled()
        if self._store.reads_ahead:
            self._store.expect(self._next_keys(place))
        key, part = self.key(place), WHOLE
        if self._sharded:
            within = zip(corner, self.object_shape, self._tile_shape, strict=True)
            start, length = self._index(key)[
                tuple(at % outer // inner for at, outer, inner in within)
            ].tolist()
            if start == length == _NO_CHUNK:
                self.on_gap(key)
                return self._filled()
            part = slice(start, start + length)
        return _decoded(self._store, key, part, self._decode_chunk, self.label)

    def _filled(self) -> Array:
        return np.broadcast_to(np.zeros((), self.dtype) if self.fill is None else self.fill, self._tile_shape)

    def _next_keys(self, place: Corner) -> Iterator[str]:
        """The keys to prefetch: those that follow in row order, within this process's share of the rows."""
        grid = self.present.shape
        here = int(np.ravel_multi_index(place, grid))
        start, end = (round(each * grid[0]) * math.prod(grid[1:]) for each in self._store.share)
        end = max(end if here >= start else 0, (place[0] + 1) * math.prod(grid[1:]))
        stop = min(end, here + 1 + self._store.reads_ahead)
        first = self._requested if here < self._requested <= stop else here
        self._requested = stop
        return (self.key(tuple(map(int, np.unravel_index(number, grid)))) for number in range(first, stop))


def _sharding(metadata: Metadata) -> dict[str, Any] | None:
    """The settings of shards whose chunks can be read one by one."""
    codecs = metadata.get("codecs", ())
    if len(codecs) != 1 or not isinstance(codecs[0], dict) or codecs[0]["name"] != "sharding_indexed":
        return None
    return dict(codecs[0]["configuration"])


def _decoded(store: Store, key: str, part: slice, decode: Decode, label: str) -> Array:
    try:
        data = store.read(key, part)
    except FileNotFoundError:
        raise changed(store.name) from None
    try:
        if part.start is not None and part.stop is not None and len(data) != part.stop - part.start:
            raise ValueError("it is cut off")
        return decode(data)
    except Exception as error:  # each codec has errors of its own
        cause = str(error) or type(error).__name__
        raise DataError(f"{label} is damaged in its chunk {key}: {cause}; copy or write it again") from None

"""Arrays that are written once, in any order: to memory while there is room, and then to a temporary file."""

import tempfile
import threading
import weakref
from typing import Any

import numpy as np

from ...system.calls import read_into, write_at
from ...system.resources import Resources
from ...system.temporary import scratch_space
from ..chunk import Array

ROOM_SHARE = 0.25  # of the rows' room; a solver may fill the rest with expanded rows

Place = Array | int  # the bytes themselves, or their offset in the file


class Store:
    """Any thread may put and get. The file has no name, and is deleted with this object."""

    def __init__(self, room: float):
        self._room, self._size, self._lock = room, 0, threading.Lock()
        self._file: Any = None

    @classmethod
    def within(cls, resources: Resources) -> "Store":
        return cls(ROOM_SHARE * resources.room)

    @property
    def access(self) -> str:
        return f"decoded once into {'a temporary file' if self._file else 'memory'}"

    def put(self, array: Array) -> Place:
        """Copy an array in, and say where it is."""
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        with self._lock, scratch_space():
            if fits := data.size <= self._room:
                self._room -= data.size
            else:
                offset, self._size = self._size, self._size + data.size
                if self._file is None:
                    self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                    weakref.finalize(self, self._file.close)
        if fits:
            return data.copy()
        with scratch_space():
            write_at(self._file.fileno(), data, offset)
        return offset

    def get(self, place: Place, dtype: np.dtype[Any], start: int, stop: int) -> Array:
        """These elements of an array that was put."""
        if not isinstance(place, int):
            return place.view(dtype)[start:stop]
        out = np.empty(stop - start, dtype)
        read_into(self._file.fileno(), out.view(np.uint8), place + start * dtype.itemsize)
        return out

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self.get(0, np.dtype(np.uint8), 0, self._size) if self._size else None,)


def _restored(contents: Array | None) -> Store:
    store = Store(0)
    if contents is not None:
        store.put(contents)
    return store

"""Work on its way to the shards. Each `Broadcast` in it is a number, and travels once by itself."""

import io
import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

from ..jobs import Broadcast

LARGEST_COPIED = 1 << 16  # bytes; a larger array goes beside the pickle, as it lies in memory
ALIGNMENT = 8  # that compiled loops assume, and a network buffer may lack


class Message:
    """Later messages have higher numbers. Dask sends its arrays without copying them."""

    def __init__(self, number: int, work: Any, number_of: Callable[[Broadcast], int]):
        arrays = []

        def is_copied(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes <= LARGEST_COPIED:
                return True
            arrays.append(np.frombuffer(buffer.raw(), np.uint8))
            return False

        _Pickler(file := io.BytesIO(), number_of, is_copied).dump(work)
        self.number, self._pickled, self._arrays = number, file.getvalue(), arrays
        self.nbytes = len(self._pickled) + sum(array.nbytes for array in arrays)

    def work(self, kept: Callable[[int], Any]) -> Any:
        """Its large arrays may be shared, as they are among threads."""
        arrays = [
            each if each.flags.writeable and not each.ctypes.data % ALIGNMENT else each.copy()
            for each in self._arrays
        ]
        return _Unpickler(io.BytesIO(self._pickled), kept, arrays).load()


class _Pickler(cloudpickle.Pickler):
    def __init__(
        self, file: io.BytesIO, number_of: Callable[[Broadcast], int], is_copied: Callable[..., bool]
    ):
        super().__init__(file, 5, is_copied)
        self._number_of = number_of

    def persistent_id(self, thing: Any) -> int | None:
        return self._number_of(thing) if isinstance(thing, Broadcast) else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, kept: Callable[[int], Any], arrays: list[Any]):
        super().__init__(file, buffers=arrays)
        self._kept = kept

    def persistent_load(self, number: int) -> Any:
        return self._kept(number)

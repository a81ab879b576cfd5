"""State for each row: in memory if it fits, and otherwise in a temporary file."""

import math
import mmap
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from itertools import accumulate
from typing import Any

import numpy as np

from ...system.calls import mapped, read_into, unmap_pages, write_at
from ...system.resources import MB
from ...system.temporary import scratch_space
from ..chunk import Array


class RowState:
    """An array with a last axis for the rows. Any file has no name, and is deleted with this object.

    It begins as zeros, or as the flat array `start`, which it may take over.
    """

    def __init__(
        self, shape: tuple[int, int], dtype: np.dtype[Any], memory: float, start: Array | None = None
    ):
        size = math.prod(shape) * dtype.itemsize
        self._file: FileIO | None = None
        if start is not None and start.flags.writeable and size <= memory:
            self.array = start.reshape(shape)
            return
        self.array = np.zeros(shape, dtype) if size <= memory else np.ndarray(shape, dtype, self._map(size))
        if start is not None:
            copy_in_parts(start, self.array.reshape(-1))

    def _map(self, size: int) -> mmap.mmap:
        with scratch_space():
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            # Claim the blocks now: a full disk behind a mapping would kill the process.
            while (left := size - self._file.tell()) > 0:
                self._file.write(bytes(min(MB, left)))
        return mapped(self._file.fileno(), writable=True)

    @contextmanager
    def window(self, starts: list[int], counts: list[int]) -> Iterator[tuple[Array, list[int]]]:
        """An array in memory that holds these runs of rows, and where each begins in it. Changes are kept.

        From a file they are copied: a mapping would bring in whole huge pages around each run.
        """
        if self._file is None:
            yield self.array, starts
            return
        *places, total = accumulate(counts, initial=0)
        held, (stride, size) = np.empty((len(self.array), total), self.array.dtype), self.array.strides
        runs = [
            (held[number, place : place + count].view(np.uint8), number * stride + start * size)
            for number in range(len(held))
            for start, place, count in zip(starts, places, counts, strict=True)
        ]
        for run in runs:
            read_into(self._file.fileno(), *run)
        yield held, places
        with scratch_space():
            for run in runs:
                write_at(self._file.fileno(), *run)


def release(array: Any) -> None:
    """Unmap the pages of a scratch array that is in a file. They keep their contents."""
    while isinstance(array, np.ndarray):
        array = array.base
    if isinstance(array, mmap.mmap):
        unmap_pages(array)


def copy_in_parts(source: Any, target: Any) -> None:
    """Copy between arrays of any size, in little memory."""
    step = max(4 * MB * len(source) // max(source.nbytes, 1), 1)
    for start in range(0, len(source), step):
        target[start : start + step] = source[start : start + step]
        release(source)
        release(target)

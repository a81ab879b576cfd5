"""Arrays that are read a run of rows at a time, wherever and however they are stored."""

import math
import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._core.layout import copy_columns
from ..._core.pages import Mapping, drop_pages, fetch_pages
from ...system import calls
from ...system.identity import WatchedFile
from ...system.resources import MB
from ..chunk import Array

FLOAT32, FLOAT64, INT32, INT64 = map(np.dtype, ("f4", "f8", "i4", "i8"))
# One touch can map a whole huge page of the file, so pages are dropped in these units.
_HUGE_PAGE = 2 * MB


class Stored(ABC):
    """An array whose first axis counts rows."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    access = "in memory"
    block = 1  # rows that are best read together
    slow = False
    copied = False  # `read` must change its type or layout
    files: tuple[WatchedFile, ...] = ()  # to be checked after its rows are used

    @abstractmethod
    def view(self, start: int, stop: int) -> Array:
        """These rows, in any type and layout."""

    def read(self, start: int, stop: int, dtype: np.dtype[Any]) -> Array:
        """These rows, aligned and in C order. They are copied only if they have to be."""
        rows = self.view(start, stop)
        if rows.dtype == dtype and rows.flags.c_contiguous and rows.flags.aligned:
            return rows
        out = np.empty(rows.shape, dtype)
        copy_into(out, rows)
        return out

    def parts(self, start: int, stop: int) -> list[Array]:
        """The values of these rows, in any arrays."""
        return [self.view(start, stop)]

    def prepare(self) -> None:  # noqa: B027
        """Do any long work that the first read would, in the calling thread, where Ctrl-C can stop it."""

    def release(self, start: int, stop: int) -> None:  # noqa: B027
        pass

    def prefetch(self, start: int, stop: int) -> None:  # noqa: B027
        pass

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])


class InMemory(Stored):
    def __init__(self, array: Array):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        self.copied = not is_plain(array)

    def view(self, start: int, stop: int) -> Array:
        return self.array[start:stop]


class Mapped(InMemory):
    """A view of a shared mapping, whose pages can be dropped at any time without loss."""

    def __init__(self, array: Array, mapping: Any):
        super().__init__(array)
        whole = np.frombuffer(mapping, np.uint8)
        self._low, self._high = _address(whole), _address(whole) + whole.size
        self._first, self._step = _address(array), array.strides[0]
        self._huge = getattr(mapping, "huge", False)  # asking for small pages would undo that
        self.files = (mapping.file,) if isinstance(mapping, Mapping) and mapping.file else ()
        self._reach = _reach(array[:1])
        self._by_column = array.ndim > 1 and self._reach[1] - self._reach[0] > abs(self._step) > 0
        self.slow = self._by_column or not array.dtype.isnative or array.dtype == np.float16
        self.access = "memory-mapped"
        if self.copied:
            self.access += ", transposed in blocks" if self._by_column else ", converted in blocks"

    def read(self, start: int, stop: int, dtype: np.dtype[Any]) -> Array:
        step = max(1, 4 * MB // max(1, abs(self._step)))
        if not self._by_column and (self.array.flags.c_contiguous or stop - start <= step):
            return super().read(start, stop, dtype)
        if not self._by_column:  # rows far apart map more than they hold
            out = np.empty((stop - start, *self.shape[1:]), dtype)
            for top in range(start, stop, step):
                copy_into(out[top - start : top - start + step], self.array[top : min(stop, top + step)])
                self.release(top, min(stop, top + step))
            return out
        # Each column maps pages of its own, so they are dropped after every few columns.
        rows = self.array[start:stop]
        out = np.empty(rows.shape, dtype)
        step = max(4, 4 * MB // max(1, abs(rows.strides[-1])))
        for left in range(0, rows.shape[-1], step):
            part = rows[..., left : left + step]
            copy_into(out[..., left : left + step], part)
            self._drop(*(_address(part) + end for end in _reach(part)))
        return out

    def release(self, start: int, stop: int) -> None:
        if start < stop and not self._by_column:
            self._drop(*self._addresses(start, stop))

    def prefetch(self, start: int, stop: int) -> None:
        if start < stop and not self._by_column and not self._huge:
            low, high = self._addresses(start, stop)
            low -= low % calls.PAGE
            fetch_pages(low, (high - 1 - low) // calls.PAGE * calls.PAGE)

    def _addresses(self, start: int, stop: int) -> tuple[int, int]:
        first, last = self._first + start * self._step, self._first + (stop - 1) * self._step
        return min(first, last) + self._reach[0], max(first, last) + self._reach[1]

    def _drop(self, low: int, high: int) -> None:
        low, high = max(self._low, low - low % _HUGE_PAGE), min(self._high, high + -high % _HUGE_PAGE)
        drop_pages(low, high - low)


class Field(Stored):
    """One field of an array of records. If the field is itself an array, it gives further axes."""

    def __init__(self, records: Stored, name: str):
        self._records, self._name, element = records, name, records.dtype[name]
        self.shape, self.dtype = records.shape + element.shape, element.base
        self.access, self.block, self.slow = records.access, records.block, records.slow
        self.files = records.files

    def prepare(self) -> None:
        self._records.prepare()

    def view(self, start: int, stop: int) -> Array:
        return self._records.view(start, stop)[self._name]

    def release(self, start: int, stop: int) -> None:
        self._records.release(start, stop)


# An array and one of its columns: a number, or a record's field and a position within it.
Pick = tuple[Stored, int | tuple[str, int]]


class Columns(Stored):
    """Columns picked from several arrays, side by side."""

    def __init__(self, picks: Sequence[Pick]):
        self.runs: dict[Stored, dict[str | None, tuple[list[int], list[int]]]] = {}
        for position, (part, column) in enumerate(picks):
            field, number = column if isinstance(column, tuple) else (None, column)
            numbers, positions = self.runs.setdefault(part, {}).setdefault(field, ([], []))
            numbers.append(number)
            positions.append(position)
        types = {part.dtype[f].base if f else part.dtype for part, runs in self.runs.items() for f in runs}
        self.shape, self.dtype = (picks[0][0].shape[0], len(picks)), np.result_type(*map(float_type, types))
        self.block = max(part.block for part in self.runs)
        self.access, self.slow = f"{picks[0][0].access}, columns gathered", True

    def view(self, start: int, stop: int) -> Array:
        return gather([self], start, stop)[0]

    def prepare(self) -> None:
        for part in self.runs:
            part.prepare()


def gather(groups: Sequence[Columns], start: int, stop: int) -> list[Array]:
    """The same rows of several groups of columns, reading each array once."""
    outs = [np.empty((stop - start, group.shape[1]), group.dtype) for group in groups]
    for part in dict.fromkeys(part for group in groups for part in group.runs):
        # Small steps stay in the cache, and bound the memory when a few columns are picked from many.
        step = max(1, MB // (part.width * part.dtype.itemsize))
        step -= step % part.block if step > part.block else 0
        for top in range(start, stop, step):
            bottom = min(stop, top + step)
            rows = part.read(top, bottom, part.dtype)
            for group, out in zip(groups, outs, strict=True):
                for field, (numbers, positions) in group.runs.get(part, {}).items():
                    columns = (rows[field] if field else rows).reshape(bottom - top, -1)
                    out[top - start : bottom - start, _as_slice(positions)] = columns[:, _as_slice(numbers)]
            part.release(top, bottom)
    return outs


def stored(array: Array) -> Stored:
    """Wrap an array, noting whether it is a view of a file's pages."""
    base: Any = array
    shared = False
    while isinstance(base, np.ndarray | memoryview):
        shared = shared or (isinstance(base, np.memmap) and base.mode in ("r", "r+", "w+"))
        base = base.obj if isinstance(base, memoryview) else base.base
    if array.size and isinstance(base, Mapping | mmap.mmap) and (shared or memoryview(base).readonly):
        return Mapped(np.asarray(array), base)
    return InMemory(np.asarray(array))


def map_file(descriptor: int, file: WatchedFile | None = None) -> Array:
    """A file's bytes. The mapping lasts as long as any view of it, even if the file is closed.

    If a watched `file` is cut short, the bytes turn to zeros: call its `require_unchanged` after using them.
    """
    size = os.fstat(descriptor).st_size
    # Huge pages are quicker to map, but waste reads on a file that cannot stay in the page cache.
    huge = _HUGE_PAGE < size < calls.machine_memory(calls.ROOT) // 4
    mapping: Any = Mapping(descriptor, size, huge, file) if size else b""
    return np.frombuffer(mapping, np.uint8)


def float_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The narrower of float32 and float64 that holds this type's values."""
    return FLOAT32 if dtype.itemsize <= (4 if dtype.kind == "f" else 2) else FLOAT64


def is_plain(array: Array) -> bool:
    """Whether compiled code can read it as it is."""
    return array.dtype in (FLOAT64, FLOAT32) and array.flags.c_contiguous and array.flags.aligned


def copy_into(out: Array, rows: Array) -> None:
    by_column = rows.ndim == 2 and rows.shape[1] > 1 and abs(rows.strides[0]) < abs(rows.strides[1])
    if by_column and out.dtype in (FLOAT32, FLOAT64) and out.strides[1] == out.itemsize:
        copy_columns([rows], out)
    else:
        np.copyto(out, rows, casting="unsafe")


def _as_slice(numbers: list[int]) -> Any:
    run = range(numbers[0], numbers[0] + len(numbers))
    return slice(run.start, run.stop) if numbers == list(run) else numbers


def _address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def _reach(array: Array) -> tuple[int, int]:
    """The bytes that an array covers, counted from its first element."""
    ends = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
    return sum(min(0, end) for end in ends), sum(max(0, end) for end in ends) + array.itemsize

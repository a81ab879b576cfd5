"""Stored numbers that stand for others: the CF conventions' packing and markers, and AnnData's masks."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...errors import DataError
from ..chunk import Array
from ..storage.stored import FLOAT64, Stored, float_type


class Masked(Stored):
    """Values with a mask that is true where they are missing."""

    def __init__(self, values: Stored, mask: Stored):
        self._values, self._mask, self.shape, self.dtype = values, mask, values.shape, FLOAT64

    def view(self, start: int, stop: int) -> Array:
        return np.where(self._mask.view(start, stop), np.nan, self._values.read(start, stop, FLOAT64))

    def release(self, start: int, stop: int) -> None:
        self._values.release(start, stop)
        self._mask.release(start, stop)


def unpacked(
    array: Stored,
    label: str,
    attribute: Callable[[str], Any],
    default_fill: Sequence[Any] = (),
    markers: Sequence[Any] = (),
) -> Stored:
    """The numbers that an array stands for, with NaN where they are missing.

    `attribute` gives one of the array's, or None. `default_fill` stands in for `_FillValue`.
    """
    if array.dtype.kind == "b":
        return array
    packed = _Packed(array, label, attribute, list(default_fill), list(markers))
    return array if packed.is_identity else packed


class _Packed(Stored):
    """value = stored * scale_factor + add_offset, unless `stored` is a marker or outside the valid range."""

    def __init__(
        self, packed: Stored, label: str, attribute: Callable[[str], Any], fill: list[Any], markers: list[Any]
    ):
        self._packed, self._type = packed, packed.dtype
        if str(attribute("_Unsigned")).lower() == "true":
            self._type = np.dtype(packed.dtype.str.replace("i", "u"))

        def given(name: str, size: int | None = None) -> list[Any]:
            return _numbers(label, name, attribute(name), size)

        def as_stored(name: str, size: int | None = None) -> list[Any]:
            return self._as_stored(given(name, size))

        self._scale, self._offset = given("scale_factor", 1), given("add_offset", 1)
        valid = as_stored("valid_range", 2)
        self._low, self._high = valid[:1] or as_stored("valid_min", 1), valid[1:] or as_stored("valid_max", 1)
        markers += (as_stored("_FillValue") or self._as_stored(fill)) + as_stored("missing_value")
        self._markers = [marker for marker in markers if not np.isnan(marker)]
        scaled = self._scale or self._offset
        self.is_identity = self._type == packed.dtype and not (
            scaled or self._low or self._high or self._markers
        )
        self.shape, self.dtype = packed.shape, FLOAT64 if scaled else float_type(packed.dtype)
        self.access, self.block, self.slow = packed.access + ", unpacked", packed.block, True
        self.files = packed.files

    def prepare(self) -> None:
        self._packed.prepare()

    def view(self, start: int, stop: int) -> Array:
        raw = self._packed.read(start, stop, self._packed.dtype).view(self._type)
        values = raw.astype(self.dtype)
        for scale in self._scale:
            values *= scale
        for offset in self._offset:
            values += offset
        for compare, limits in ((np.equal, self._markers), (np.less, self._low), (np.greater, self._high)):
            for limit in limits:
                values[compare(raw, limit)] = np.nan
        self._packed.release(start, stop)
        return values

    def _as_stored(self, numbers: list[Any]) -> list[Any]:
        """Numbers in the stored type.

        As in the netCDF4 library, none applies to integers unless all fit: a valid range that does not
        is in unpacked units.
        """
        for dtype in (self._packed.dtype, self._type):
            if dtype.kind == "f":
                with np.errstate(over="ignore"):
                    return list(np.array(numbers).astype(dtype))
            if all(np.iinfo(dtype).min <= n <= np.iinfo(dtype).max and n == int(n) for n in numbers):
                return list(np.array(numbers, dtype).view(self._type))
        return []


def _numbers(label: str, name: str, value: Any, size: int | None) -> list[Any]:
    """An attribute's numbers, which some writers store as text. A marker such as "none" has no numbers."""
    if value is None:
        return []
    try:
        items = np.ravel(value).tolist()
        numbers = [item if isinstance(item, int) else float(item) for item in items]
        if size in (None, len(numbers)):
            return numbers if size is None or not np.isnan(numbers).all() else []
    except (TypeError, ValueError):
        if size is None and not re.search(r"\d", str(items)):
            return []
    raise DataError(
        f"{label}: its attribute {name} is {value!r}, but must be "
        f"{ {1: 'a number', 2: 'two numbers', None: 'numbers'}[size] }; correct or delete it"
    )

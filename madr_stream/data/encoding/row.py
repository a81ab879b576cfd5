"""One row from a dict, in microseconds. What is unusual about a row is left to the general path."""

import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, date, datetime, tzinfo
from typing import Any

import numpy as np

from ..._core.encoding import code_cells
from ..chunk import Chunk
from ..raw.levels import answers_among, level_of
from ..source import Schema
from .decision import encoder_of
from .encoder import CATEGORY, FIRST_LEVEL, GAP, LIST, NUMBER, OTHER, TIME, Column
from .expansion import TermExpansion

_EPOCH = datetime(1970, 1, 1)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d($|[T ]\d\d:)")
_NUMBERS = frozenset({int, float, bool, np.float64, np.float32, np.int64, np.int32, np.bool_})


class _Unusual(Exception):
    pass


class RowReader:
    """Reads one row, given as a dict, for a model whose columns have names."""

    def __init__(self, model: Schema):
        encoder = encoder_of(model)
        self._expansion = None if model.encoder is None else TermExpansion(encoder)
        self._cells = [(each.name, *_coder(each), each.kind == NUMBER) for each in encoder.used]
        self._width = encoder.places[-1]
        self._codes: set[object] = set(map(level_of, model.missing_values))
        for text in model.missing_values:
            with suppress(ValueError):
                self._codes.add(float(text))
        self._codes_times = False
        if model.missing_values and any(column.kind == TIME for column in encoder.used):
            from ..raw.dates import times_among

            self._codes_times = bool(len(times_among(model.missing_values)))
        self._fills = np.array(model.fills or math.nan)

    def __call__(self, row: Mapping[Any, Any]) -> Chunk | None:
        """The row's features, or None if it needs the general path, which also reports any error."""
        try:
            if self._codes and any(self._is_code(row[name]) for name, *_ in self._cells):
                return None
            code_cells(row, self._cells, coded := np.empty((1, self._width)))
        except (_Unusual, KeyError, ValueError, OverflowError):
            return None
        if self._expansion:
            return self._expansion(coded)
        return Chunk.dense(
            np.where(coded == coded, coded, self._fills) if math.isnan(np.vdot(coded, coded)) else coded
        )

    def _is_code(self, value: Any) -> bool:
        if isinstance(value, list | tuple | np.ndarray):
            return not self._codes.isdisjoint(value)
        if isinstance(value, date):  # the general path compares it with the codes that are times
            return self._codes_times
        return (level_of(value) if isinstance(value, str) else value) in self._codes


def _coder(column: Column) -> tuple[Callable[[Any], Any], dict[Any, float]]:
    """The function that codes a cell, and the codes that need no call of it."""
    if column.kind == CATEGORY:
        codes = {"": GAP} | {level: code for code, level in enumerate(column.levels, FIRST_LEVEL)}
        codes |= {truth: FIRST_LEVEL + k for truth, k in answers_among(column.levels).items()}
        return _level_coder(codes), {**codes, None: GAP}
    if column.kind == LIST:
        return _list_coder(column.width), {}
    return _number if column.kind == NUMBER else _time_coder(column), {None: math.nan}


def _number(value: Any) -> float:
    if type(value) in _NUMBERS:
        return value
    if value is None:
        return math.nan
    raise _Unusual


def _level_coder(codes: dict[str, int]) -> Callable[[Any], int]:
    def code(value: Any) -> int:
        if isinstance(value, str):
            return codes.get(level_of(value), OTHER)
        if math.isnan(_number(value)):
            return GAP
        if "e" in (text := level_of(str(value))) and not text.isalpha():
            raise _Unusual
        return codes.get(text, OTHER)

    return code


def _list_coder(width: int) -> Callable[[Any], Any]:
    def code(value: Any) -> Any:
        values = np.full(width, math.nan) if value is None else np.asarray(value)
        if values.shape != (width,) or values.dtype.kind not in "fiub":
            raise _Unusual
        return values.tolist()

    return code


def _time_coder(column: Column) -> Callable[[Any], float]:
    name, placeholders = column.zone, frozenset(column.placeholders)
    zone = _zone(name) if name else None

    def code(value: Any) -> float:
        seconds = on_clock(value)
        return math.nan if seconds // 86400 in placeholders else seconds

    def on_clock(value: Any) -> float:
        if value is None:
            return math.nan
        if isinstance(value, str) and _ISO_DATE.match(value):
            value = datetime.fromisoformat(value)
        elif type(value) is date:
            value = datetime(value.year, value.month, value.day)
        if not isinstance(value, datetime) or value != value or (name and not zone):
            raise _Unusual
        if (offset := value.utcoffset()) is None:
            return (datetime.__sub__(value, _EPOCH)).total_seconds()
        instant = value.timestamp()
        offset = datetime.fromtimestamp(instant, zone).utcoffset() if zone else offset
        return instant + (offset.total_seconds() if offset else 0)

    return code


def _zone(name: str) -> tzinfo | None:
    from zoneinfo import ZoneInfo

    with suppress(KeyError, ValueError, OSError):
        if name[0] in "+-":
            return datetime.strptime(name, "%z").tzinfo
        return UTC if name == "UTC" else ZoneInfo(name)
    return None

"""Arrow's arrays as pieces, and back."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute as pc
from pyarrow import types

from ..._core.encoding import count_codes
from ..chunk import Array
from .arrow_types import floats, is_list, is_number, is_text, plain_type
from .dates import on_clock, times_among
from .pieces import BYTE, LABELS, LISTS, NUMBERS, STRINGS, TIMES, Piece, Run, without_codes
from .store import Place, Store
from .words import levels_of

_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


class BadCell(Exception):
    """A row of the array, and what is wrong with it."""


def piece_of(store: Store, array: Any, missing_values: Sequence[str] = (), form: str | None = None) -> Piece:
    """An Arrow array as a piece. Text gets this `form`; with LABELS, cells of any type become text."""
    array = whole(array)
    array = getattr(array, "storage", array)
    kind = plain_type(array.type)
    if is_list(kind):
        return Piece.of(store, LISTS, without_codes(_matrix(array), missing_values))
    if form == LABELS or is_text(kind):
        codes, words = coded_words(array)
        return Piece.of(store, form or STRINGS, codes, words=_put(store, _blanked(words, missing_values)))
    array = array.dictionary_decode() if types.is_dictionary(array.type) else array
    if is_number(kind):
        return Piece.of(store, NUMBERS, without_codes(_numbers(array), missing_values))
    if types.is_duration(kind):
        return Piece.of(store, NUMBERS, seconds(array))
    zone = getattr(kind, "tz", None)
    return Piece.of(store, TIMES, _without_times(seconds(array), zone, missing_values), zone=zone)


def with_gaps(piece: Piece, missing_values: Sequence[str]) -> Piece:
    """The piece, with gaps in place of these codes."""
    if piece.words:
        return piece._replace(words=_put(piece.store, _blanked(words_of(piece), missing_values)))
    values = piece.values()
    if piece.form == TIMES:
        changed = _without_times(values, piece.zone, missing_values)
    else:
        changed = without_codes(values, missing_values)
    return piece if changed is values else Piece.of(piece.store, piece.form, changed, zone=piece.zone)


def _without_times(times: Array, zone: str | None, missing_values: Sequence[str]) -> Array:
    if not missing_values or not len(codes := times_among(missing_values)):
        return times
    return np.where(np.isin(on_clock(times, zone) if zone else times, codes), np.nan, times)


def _blanked(words: Any, missing_values: Sequence[str]) -> Any:
    if not missing_values:
        return words
    return pc.if_else(pc.is_in(levels_of(words), levels_of(pa.array(missing_values))), "", words)


def whole(array: Any) -> Any:
    if not isinstance(array, pa.ChunkedArray):
        return array
    return array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()


def seconds(array: Any) -> Array:
    """Dates, times or durations in seconds, with NaN for nulls."""
    kind = array.type
    ticks = _numbers(array.view(pa.int32() if kind.bit_width == 32 else pa.int64()))
    if kind == pa.date32():
        return ticks * 86400.0
    per_second = _PER_SECOND[getattr(kind, "unit", "ms")]
    if per_second < 10**9 or ticks.dtype.kind == "f":
        return ticks / per_second
    return ticks // 1000 / 1e6  # nanoseconds do not fit a double, which could cost a time its hour


def coded_words(array: Any) -> tuple[Array, Any]:
    """Codes, and the texts that they stand for, all of which occur. A null or NaN is ""."""
    if not types.is_dictionary(array.type):
        plain = array.type == pa.string_view() or types.is_null(array.type)
        array = (array.cast(pa.large_string()) if plain else array).dictionary_encode()
    words, indices = array.dictionary, array.indices.cast(pa.int32())
    codes = (indices.fill_null(len(words)) if indices.null_count else indices).to_numpy()
    count_codes(codes, None, counts := np.zeros(len(words) + 1, np.int64))
    used = np.flatnonzero(counts[:-1])
    if len(used) < len(words):  # a dictionary may be that of a whole file
        words, codes = words.take(used), (np.cumsum(counts > 0, dtype=np.int32) - 1)[codes]
    words = _as_text(words).fill_null("")
    return codes, pa.concat_arrays([words, pa.array([""] * bool(counts[-1]), words.type)])


def words_of(piece: Piece) -> Any:
    assert piece.words is not None
    return _get(piece.store, *piece.words, pa.large_string())


def side_piece(store: Store, array: Any) -> Piece:
    """A piece of cells that are kept unchanged, for `Source.side`."""
    array = whole(array).cast(side_type(array.type))
    place, size = _put(store, array)
    return Piece(store, "", len(array), BYTE, place, size)


def side_type(kind: Any) -> Any:
    kind = kind.value_type if types.is_dictionary(kind) else kind
    return pa.string() if is_text(kind) else kind


def side_cells(run: Run, kind: Any, start: int, stop: int) -> Any:
    overlaps = run.overlaps(start, stop)
    parts = [_get(each.store, each.place, each.width, kind)[low:high] for each, low, high in overlaps]
    return pa.chunked_array(parts, kind)


def _put(store: Store, array: Any) -> tuple[Place, int]:
    data = np.frombuffer(pa.record_batch([array], [""]).serialize(), BYTE)
    return store.put(data), data.size


def _get(store: Store, place: Place, size: int, kind: Any) -> Any:
    data = pa.py_buffer(store.get(place, BYTE, 0, size))
    return pa.ipc.read_record_batch(data, pa.schema([("", kind)])).column(0)


def _numbers(array: Any) -> Array:
    exact = types.is_integer(array.type) and not array.null_count
    return (array if exact else floats(array)).to_numpy(zero_copy_only=False)


def _as_text(words: Any) -> Any:
    if types.is_floating(words.type):  # Arrow would write 1e+15, and NaN
        texts = [np.format_float_positional(x, trim="-") for x in words.to_numpy(zero_copy_only=False)]
        return pa.array([text * (text != "nan") for text in texts], pa.large_string())
    return words.cast(pa.large_string())


def _matrix(array: Any) -> Array:
    """A row for each list, which is NaN for a null or empty one. With no other lists, it has no columns."""
    lengths = pc.list_value_length(array).fill_null(0).to_numpy()
    filled = lengths > 0
    width = int(lengths[filled.argmax()]) if len(lengths) else 0
    if (odd := filled & (lengths != width)).any():
        row = int(odd.argmax())
        raise BadCell(row, f"is a list of {lengths[row]}, but others have {width} elements")
    values = _numbers(array.flatten()).reshape(np.count_nonzero(filled), width)
    if filled.all():
        return values
    matrix = np.full((len(array), width), np.nan)
    matrix[filled] = values
    return matrix

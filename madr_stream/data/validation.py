"""Checks of a chunk's values, with errors that name the place."""

from dataclasses import replace

import numpy as np

from .._core.checks import check_indices, first_not_finite
from ..errors import DataError
from .chunk import Array, Chunk, in_all
from .source import Source


def checked(chunk: Chunk, source: Source, start: int, drop_missing: bool = False) -> Chunk:
    """The chunk itself if it is sound, or a repaired copy. `start` is its first row in the source."""
    if chunk.indices is not None and chunk.indptr is not None and not source.trusted:
        outside, repeats = check_indices(chunk.indices, chunk.indptr, chunk.n_features)
        if outside >= 0:
            raise DataError(
                f"{source.locate(start + _row_of(chunk, outside))}: the column index "
                f"{chunk.indices[outside]} is out of range for {chunk.n_features} features"
            )
        if repeats:
            chunk = sum_repeats(chunk)
    if drop_missing:
        chunk = _drop_missing(chunk)
    elif source.has_empty_rows:
        chunk = _drop_empty(chunk)
    if chunk.y is not None and first_not_finite(chunk.y.ravel()) >= 0:
        chunk = _with_gaps_in_targets(chunk, source, start, drop_missing)
    if chunk.weights is not None and (row := first_not_finite(chunk.weights)) >= 0:
        word = _word(chunk.weights[row])
        raise DataError(f"{source.locate(start + row)}: the weight is {word}; {source.missing_remedy}")
    if chunk.weights is not None and chunk.weights.min(initial=0) < 0:
        row = int(np.argmax(chunk.weights < 0))
        raise DataError(f"{source.locate(start + row)}: the weight is negative ({chunk.weights[row]:g})")
    return chunk


def _with_gaps_in_targets(chunk: Chunk, source: Source, start: int, drop_missing: bool) -> Chunk:
    """A row that lacks all its targets is dropped. One that has some keeps NaN for the others."""
    assert chunk.y is not None
    gaps = ~np.isfinite(chunk.y) if drop_missing else np.isnan(chunk.y) & source.lacks_targets
    if (bad := ~(gaps | np.isfinite(chunk.y))).any():
        row, number = divmod(position := int(bad.argmax()), chunk.n_targets)
        names = source.schema.targets
        which = repr(names[number]) if len(names) == chunk.n_targets else f"y[:, {number}]"
        raise DataError(
            f"{source.locate(start + row)}: the target {'y' if chunk.y.ndim == 1 else which} is "
            f"{_word(chunk.y.flat[position])}; {source.missing_remedy}"
        )
    return without(replace(chunk, y=np.where(gaps, np.nan, chunk.y)), in_all(gaps))


def require_finite(chunk: Chunk, source: Source, start: int) -> None:
    """Raise an error that names the first NaN or infinity among the features."""
    values = chunk.values.ravel()
    if (position := first_not_finite(values)) < 0:
        return
    column = position % chunk.n_features if chunk.indices is None else int(chunk.indices[position])
    names = source.schema.feature_names
    raise DataError(
        f"{source.locate(start + _row_of(chunk, position))}, column "
        f"{repr(names[column]) if names else column}: "
        f"the value is {_word(values[position])}; {source.missing_remedy}"
    )


def has_nan(array: Array) -> bool:
    return array.dtype.kind == "f" and array.size > 0 and bool(np.isnan(array.min()))


def _word(value: float) -> str:
    return "NaN" if np.isnan(value) else "infinity"


def _row_of(chunk: Chunk, position: int) -> int:
    if chunk.indptr is None:
        return position // chunk.n_features
    return int(chunk.indptr.searchsorted(position, "right")) - 1


def sum_repeats(chunk: Chunk) -> Chunk:
    """A copy of a sparse chunk, with each row's repeated indices summed."""
    matrix = chunk.matrix().copy()
    matrix.sum_duplicates()
    return replace(chunk, values=matrix.data, indices=matrix.indices, indptr=matrix.indptr.astype(np.int64))


def _drop_missing(chunk: Chunk) -> Chunk:
    vectors = [vector for vector in (chunk.y, chunk.weights) if vector is not None]
    if all(first_not_finite(part.ravel()) < 0 for part in (chunk.values, *vectors)):
        return chunk
    bad = ~np.isfinite(chunk.values)
    dropped: Array
    if chunk.indptr is None:
        dropped = np.asarray(bad.any(axis=1))
    else:
        dropped = np.zeros(chunk.n_rows, bool)
        dropped[chunk.indptr.searchsorted(np.flatnonzero(bad), "right") - 1] = True
    for vector in vectors:
        dropped |= in_all(~np.isfinite(vector))
    return _zeroed(chunk, dropped)


def _drop_empty(chunk: Chunk) -> Chunk:
    empty = np.asarray(np.isnan(chunk.values).all(axis=1))
    for vector in (chunk.y, chunk.weights):
        if vector is not None:
            empty &= in_all(np.isnan(vector))
    return _zeroed(chunk, empty) if empty.any() else chunk


def _zeroed(chunk: Chunk, dropped: Array) -> Chunk:
    """A copy in which these rows are zero and have no weight."""
    values = chunk.values.copy()
    values[dropped if chunk.indptr is None else np.repeat(dropped, np.diff(chunk.indptr))] = 0
    return without(replace(chunk, values=values), dropped)


def without(chunk: Chunk, dropped: Array) -> Chunk:
    """The same features, with no target and no weight for these rows."""
    dropped = dropped if chunk.dropped is None else dropped | chunk.dropped
    y = (
        None
        if chunk.y is None
        else np.where(dropped if chunk.y.ndim == 1 else dropped[:, None], 0.0, chunk.y)
    )
    weights = np.where(dropped, 0.0, chunk.row_weights())
    return replace(chunk, y=y, weights=weights, dropped=dropped)

"""A model's predictions for any input. With `interval` they are rows of (lower, upper)."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ..data import as_chunk
from ..data.chunk import Array
from ..data.encoding.decision import FEWEST_JUDGED, require_familiar, warn_of_unfamiliar
from ..data.formats.memory import NotPlain
from ..data.formats.memory.arrays import is_row, is_sparse
from ..data.formats.memory.frames import is_frame
from ..data.objects import is_empty, is_stream
from ..errors import DataError
from ..model.model import Model
from ..passes.cluster import open_data, open_passes
from ..passes.jobs import NotFinite
from ..passes.local import Passes
from ..plan.costs import SHORTEST_SHARE_NS
from ..system.resources import Resources


@contextmanager
def passes_for(
    model: Model,
    resources: Resources,
    X: Any,
    y: Any = None,
    weights: Any = None,
    need_target: bool = False,
    client: Any = None,
) -> Iterator[Passes]:
    with (
        open_data(X, y, weights, resources, client, model.schema, need_target) as dataset,
        open_passes(dataset, resources) as passes,
    ):
        require_familiar(dataset, model.schema)
        warn_of_unfamiliar(dataset, model.schema)
        yield passes


def predict_few(model: Model, X: Any, interval: bool) -> Array | None:
    """The predictions, if X is in memory and too small for threads to help."""
    schema = model.schema
    if is_row(X):
        try:
            row = model.read_row(X)
            return None if row is None else _shaped(model.predict_chunk(row, interval), interval)
        except NotFinite:
            return None
    if isinstance(X, list) and 0 < len(X) < 64 and isinstance(X[0], list) and not is_stream(X):
        n_rows, n_values = len(X), len(X) * len(X[0])
    elif (type(X) is np.ndarray or is_sparse(X)) and X.ndim == 2:
        n_rows, n_values = X.shape[0], X.size
    elif is_frame(X):
        n_rows, n_values = len(X), len(X) * schema.raw.n_features
    else:
        return None
    if n_rows and n_values + n_rows * (4 + model.row_cost) < 2 * SHORTEST_SHARE_NS:
        with suppress(NotFinite, NotPlain):  # the full pass then reports on the rows
            chunk = as_chunk(X, schema=schema, only_plain=n_rows >= FEWEST_JUDGED)[0]
            return _shaped(model.predict_chunk(chunk, interval), interval)
    return None


def predict_all(model: Model, resources: Resources, X: Any, interval: bool, client: Any = None) -> Array:
    if model.schema.fills and not model.schema.encoder and is_frame(X):
        # A search for gaps would cost half as much as the predictions, which meet any gap themselves.
        with suppress(DataError):
            strict = replace(model, schema=replace(model.schema, fills=None))
            return predict_all(strict, resources, X, interval, client)
    with passes_for(model, resources, X, client=client) as passes:
        result, start = _room(model, passes.n_rows, interval), 0
        for part in model.predict_chunks(passes, interval):
            rows, start = result[start : start + len(part)], start + len(part)
            if interval:  # by column, since NumPy is slow to copy rows of length 2
                rows[..., 0], rows[..., 1] = part[..., 1], part[..., 2]
            else:
                rows[:] = part
    return result


def predict_lazily(
    model: Model, resources: Resources, X: Any, interval: bool, client: Any
) -> Iterator[Array]:
    if client or not is_stream(X):
        with passes_for(model, resources, X, client=client) as passes:
            yield from (_shaped(part, interval) for part in model.predict_chunks(passes, interval))
        return
    for number, item in enumerate(X() if callable(X) else X):
        rows = item[0] if isinstance(item, tuple | list) and is_stream(item) else item
        try:
            if is_empty(rows):
                result = _room(model, 0, interval)
            elif (few := predict_few(model, rows, interval)) is not None:
                result = few
            else:
                result = predict_all(model, resources, rows, interval)
        except DataError as error:
            raise DataError(f"chunk {number}: {error}") from None
        yield result


def _shaped(predictions: Array, interval: bool) -> Array:
    return predictions[..., 1:] if interval else predictions


def _room(model: Model, n_rows: int, interval: bool) -> Array:
    return np.empty((n_rows, *np.shape(model.prediction.intercept), *[2] * interval))

"""The rows of one call of `partial_fit`, into the estimator's stream."""

from contextlib import AbstractContextManager
from dataclasses import replace
from operator import is_
from typing import Any

import numpy as np

from ..data import Chunk, Dataset, Schema, as_chunk
from ..data.chunk import concatenate
from ..data.encoding.encoder import OTHER
from ..data.encoding.expansion import CodedRows
from ..features.variables import variables_of
from ..model.targets import require_one_target
from ..online.growth import can_grow, grown_schema, with_new_levels
from ..online.stream import Stream, check_magnitudes
from ..passes.cluster import open_data
from .base import Estimator
from .first_rows import FirstRows


def stream_with(estimator: Estimator, X: Any, y: Any, weights: Any) -> Stream | FirstRows | None:
    """The estimator's stream, or a new one, with these rows. None if none has any weight."""
    stream: Stream | FirstRows | None = estimator._stream
    fitted = vars(estimator).get("model_")
    known = stream or fitted
    chunk, schema = as_chunk(X, y, weights, known and known.schema)
    require_one_target(max(chunk.n_targets, fitted.n_targets if fitted else 1), "partial_fit", "use fit")

    def opened() -> AbstractContextManager[Dataset]:
        return open_data(X, y, weights, estimator._resources(), None, schema)

    def encoded(new: Schema) -> tuple[Chunk, Schema]:
        return (chunk, schema) if new is schema else as_chunk(X, y, weights, new)

    if stream:
        given = dict(stream.settings.parameters)
        given.pop("random_state", None)  # a stream keeps its first seed
        if not all(map(is_, given.values(), map(vars(estimator).get, given))):
            stream.configure(estimator._settings(), estimator._resources())
    else:
        settings, resources = estimator._settings(), estimator._resources()
        if fitted and chunk.n_rows and can_grow(fitted):
            with opened() as dataset:
                fitted = with_new_levels(fitted, dataset, resources)
            chunk, schema = encoded(fitted.schema)
        elif not fitted and (encoder := schema.encoder) and estimator.kernel not in ("linear", "auto"):
            encoder = encoder.compact() if settings.features.has_landmarks else encoder.keyed()
            chunk, schema = encoded(schema.with_encoder(encoder))
        if fitted or estimator.kernel not in ("spline", "auto"):
            stream = Stream.start(schema, settings, resources, fitted)
        else:
            stream = FirstRows.start(schema, settings, resources)
    if not (chunk.n_rows and (chunk.weights is None or chunk.weights.any())):
        return None
    if isinstance(stream, FirstRows):
        stream.check(chunk)
        if schema.encoder:
            with opened() as dataset:
                schema = grown_schema(schema, dataset, stream.resources)
            with opened() as dataset:
                chunk = _coded_rows(dataset)
        stream.add(chunk, schema)
        return stream.settled or stream
    if stream is estimator._stream and stream.chosen and stream.chosen.fitted.splines:
        check_magnitudes(chunk)
        if _has_new_keys(chunk, schema):
            with opened() as dataset:
                chunk, schema = encoded(grown_schema(schema, dataset, stream.resources))
        stream.grow(chunk, schema)
    stream.add(chunk)
    return stream


def _coded_rows(dataset: Dataset) -> Chunk:
    assert dataset.schema.encoder is not None
    rows = concatenate(list(dataset.viewed(CodedRows(dataset.schema.encoder)).chunks()))
    return replace(rows.take(np.flatnonzero(rows.row_weights())), dropped=None)


def _has_new_keys(chunk: Chunk, schema: Schema) -> bool:
    """Whether enough rows have an unknown level or date for one to be learned."""
    keyed = [each for each in variables_of(schema) if not each.is_ordered] if schema.encoder else []
    unknown = (chunk.values[:, each.number] == (OTHER if each.is_ranked else each.n_keys) for each in keyed)
    return any(np.count_nonzero(each) > 1 for each in unknown)

"""A fitted model with further features for new rows: their levels and dates, and knots where they lie.

It predicts as before: a new level starts with the coefficient of the rare ones.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ..data import Chunk, Dataset, Schema
from ..data.encoding.encoder import OTHER, Encoder
from ..data.encoding.growth import grown
from ..features.spline_growth import Embedding, extents, grown_splines
from ..features.variables import variables_of
from ..model.model import Linear, Model
from ..plan.shape import Shape
from ..plan.splines import plan_splines
from ..system.resources import Resources


def can_grow(model: Model) -> bool:
    """A kernel's landmarks fix its features, and so does the compact form."""
    encoder = model.schema.encoder
    return bool(model.splines or (encoder and not model.features.kernel and not encoder.is_compact))


def with_new_levels(model: Model, dataset: Dataset, resources: Resources) -> Model:
    if not can_grow(model):
        return model
    schema = grown_schema(model.schema, dataset, resources)
    if model.splines:
        return with_new_knots(model, schema, dataset.chunks(), resources)[0]
    old, new = model.schema.encoder, schema.encoder
    if old is None or new is None or new == old:
        return model
    firsts = np.cumsum([0, *(term.count for term in old.terms)])
    rare = {
        t.column: k for t, k in zip(old.terms, firsts, strict=False) if (t.part, t.first) == ("level", OTHER)
    }
    added, places = new.terms[len(old.terms) :], np.arange(old.n_features)
    origins = [rare.get(t.column, -1) if t.part == "level" else -1 for t in added for _ in range(t.count)]
    return replace(embedded(model, Embedding(places, np.append(places, origins).astype(int))), schema=schema)


def grown_schema(schema: Schema, dataset: Dataset, resources: Resources) -> Schema:
    """With the levels and dates that these rows add. The variables of splines gain only keys."""
    if (old := schema.encoder) is None or (new := grown(old, dataset, resources)) == old:
        return schema
    return schema.with_encoder(Encoder(new.columns, old.terms) if old.is_compact else new)


def with_new_knots(
    model: Model, schema: Schema, chunks: Iterable[Chunk], resources: Resources
) -> tuple[Model, Embedding | None]:
    """A spline model for these rows of its variables, and the keys of `schema`, while the memory has room."""
    old, coef = model.splines, np.asarray(model.prediction.coef)
    assert old is not None
    variables = list(zip(variables_of(model.schema), variables_of(schema), strict=True))
    new, embedding = grown_splines(old, coef, variables, extents(old, chunks))
    if new.n_features > 2 * plan_splines(Shape(1, 1, 1, 1), resources).most_features:
        new, embedding = grown_splines(old, coef, variables, {})
    if new == old and schema == model.schema:
        return model, None
    return replace(embedded(model, embedding), schema=schema, splines=new), embedding


def embedded(model: Model, embedding: Embedding) -> Model:
    """Its coefficients and statistics, for the new features."""

    def copied(function: Linear) -> Linear:
        coef = function.coef
        return function if coef is None else replace(function, coef=embedding.coefficients(coef))

    band, extras = model.band, dict(model.extras)
    band = replace(band, half_gap=copied(band.half_gap), below=copied(band.below), above=copied(band.above))
    if "columns" in extras:
        extras["columns"] = embedding.padded(extras["columns"])
    if "correlation" in extras:
        extras["correlation"] = embedding.padded(embedding.padded(extras["correlation"]).T)
        np.fill_diagonal(extras["correlation"], 1)
    return replace(model, prediction=copied(model.prediction), band=band, extras=extras)

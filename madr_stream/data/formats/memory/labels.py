"""What a frame's labels mean: its column names, and which columns are features, target and weights."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from ....errors import DataError
from ...columns.matching import (
    ColumnFinder,
    column_order,
    require_same_columns,
    require_same_targets,
    split_names,
)
from ...columns.roles import named_targets, require_not_features, with_labels
from ...columns.selection import reordered
from ...source import ReadOptions, Schema, Source


class Chosen(NamedTuple):
    features: list[int] | None  # None for all the columns, in order
    targets: list[int]
    weights: int | None
    schema: Schema


def choose_columns(
    name: str, labels: list[Any], options: ReadOptions, model: Schema | None, unused: Sequence[int] = ()
) -> Chosen:
    """The roles of a frame's columns. There is no default target, and `unused` ones must be asked for."""
    names = tuple(map(str, labels))
    features: list[int] | None = None
    targets: list[int] = []
    weights = None
    if unused or options.features or options.drop or options.target or options.weights:
        finder = ColumnFinder(name, names)
        targets = named_targets(name, names, options, model)
        weights = None if options.weights is None else finder.one(options.weights)
        left_out = finder.dropped(options.drop)
        if asked := finder.several(split_names(options.features, finder)):
            require_not_features(name, [names[j] for j in asked if j in (*targets, weights)])
        else:
            left_out.update(j for j in (*targets, weights, *unused) if j is not None)
        features = [j for j in asked or range(len(names)) if j not in left_out]
        labels = [labels[j] for j in features]
    target_names, weights_name = [names[j] for j in targets], None if weights is None else names[weights]
    if features is not None:
        names = tuple(names[j] for j in features)
    if model is None:
        # The labels 0, 1, 2... are pandas' way of giving no names.
        unnamed = labels == list(range(len(labels)))
        schema = Schema(
            len(names), None if unnamed else names, weights=weights_name, integer_labels=unnamed
        ).with_targets(target_names)
        return Chosen(features, targets, weights, with_labels(name, schema, options))
    if order := _order(name, names, model):
        features = order if features is None else [features[j] for j in order]
    return Chosen(features, targets, weights, model)


def for_model(source: Source, model: Schema) -> Source:
    """A source that is already open, with a model's columns."""
    names = _names(source.schema)
    model = (
        model.raw
        if names or source.schema.n_features != model.raw_columns().n_features
        else model.raw_columns()
    )
    order = _order(source.name, names, model) if names else column_order(source.name, source.schema, model)
    return reordered(source, model, order) if order else source


def like_first(source: Source, first: Schema) -> Source:
    """A later chunk, which must have the first one's columns and no others."""
    found = source.schema
    require_same_targets(source.name, found, "the first chunk", first)
    if found.feature_names and first.feature_names:
        require_same_columns(source.name, found.feature_names, "the first chunk", first.feature_names)
    elif found.n_features != first.n_features:
        raise DataError(
            f"{source.name} has {found.n_features} features, but the first chunk has {first.n_features}"
        )
    return for_model(source, first)


def _names(schema: Schema) -> tuple[str, ...] | None:
    return tuple(map(str, range(schema.n_features))) if schema.integer_labels else schema.feature_names


@lru_cache(4)  # a service predicts from one layout again and again
def _order(name: str, names: tuple[str, ...], model: Schema) -> list[int] | None:
    """`column_order`, but by position if one side is labelled by rising numbers that the other lacks."""
    wanted = _names(model)
    if wanted == names:
        return None
    if wanted and (model.integer_labels or _rising_numbers(names)) and set(names).isdisjoint(wanted):
        wanted = None
    return column_order(name, Schema(len(names), names), Schema(model.n_features, wanted))


def _rising_numbers(names: tuple[str, ...]) -> bool:
    return all(map(str.isdecimal, names)) and sorted(names, key=int) == list(names)

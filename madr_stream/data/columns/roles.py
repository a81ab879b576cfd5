"""Which of a table's columns are the features, the target and the weights."""

import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...errors import DataError
from ..source import ReadOptions, Schema, listing
from .matching import ColumnFinder, drop_option, split_names, target_order
from .positions import Positions, by_position, column_names, column_roles

_INDEX_NAME = re.compile(r"__index_level_\d+__|__null_dask_index__|Unnamed: 0(\.\d+)*")


class Roles(NamedTuple):
    """Column numbers, and the schema that they make."""

    features: list[int]
    targets: list[int]
    weights: int | None
    schema: Schema

    @property
    def used(self) -> list[int]:
        return [j for j in (*self.features, *self.targets, self.weights) if j is not None]


def is_index_name(name: str) -> bool:
    """Whether pandas or Dask made up this name for a frame's index."""
    return bool(_INDEX_NAME.fullmatch(name))


def index_columns(names: Sequence[str], pandas_metadata: Mapping[str, Any] | None) -> list[int]:
    """The columns of an Arrow table that were a frame's index."""
    index = (pandas_metadata or {}).get("index_columns", [])
    return [j for j, name in enumerate(names) if name in index or is_index_name(name)]


def choose_roles(
    name: str,
    names: Sequence[str],
    options: ReadOptions,
    model: Schema | None,
    row_labels: Sequence[int] = (),
    text_columns: Container[int] = (),
    has_header: bool = True,
    n_partitions: int = 0,
) -> Roles:
    """The roles that the options, or else the model, or else the defaults give a table's columns.

    Parameters
    ----------
    name : str
        How errors refer to the table.
    names : sequence of str
        The column names. Without `has_header`, they are column1, column2, ...
    row_labels : sequence of int
        Columns, such as a data frame's index, that are used only if asked for.
    text_columns : container of int
        Columns that cannot be a model's target.
    n_partitions : int
        How many of the last columns come from folder names. They are never the default target.
    """
    finder = ColumnFinder(name, names)
    targets = named_targets(name, names, options, model)
    weights = None if options.weights is None else finder.one(options.weights)
    if model:
        remembered = model.targets or tuple(filter(None, [model.target]))
        targets = targets or ([] if finder.absent(remembered) else finder.several(remembered))
        weights = finder.optional(model.weights) if weights is None else weights
    dropped = finder.dropped(options.drop, required=not model)
    if model and model.feature_names and has_header:
        features = finder.several(model.feature_names)
    else:
        features = [j for j in finder.several(split_names(options.features, finder)) if j not in dropped]
    if model and not model.feature_names:  # a number that the model remembers may now be a feature's
        targets = [] if set(targets) & set(features) and options.target is None else targets
        weights = None if weights in features and options.weights is None else weights
    n_own, partitions = len(names) - n_partitions, model.partitions if model else options.partitions
    labels = {*row_labels, *(j for j, text in enumerate(names) if is_index_name(text))}
    labels |= {j for j in range(n_own, len(names)) if names[j] not in partitions}
    taken = {*targets, weights}
    columns = [j for j in range(len(names)) if j not in labels or j in features or j in taken]
    rest = [j for j in columns if j not in dropped and j not in taken]
    own = [j for j in rest if j < n_own]
    if features:
        others = sorted(set(own) - set(features))
        # A model's target is never guessed from among other named columns.
        if not targets and others and (not model or (others == own[-1:] and not model.target)):
            targets = others[-1:]
        require_not_features(name, [names[j] for j in features if j in taken])
    elif not model:
        targets = targets or own[-1:]
        features = [j for j in rest if [j] != targets]
    else:
        if not has_header and not model.feature_names:
            finder.require(finder.absent(model.partitions))
        as_trained = options.target in (None, model.target, model.targets)
        as_trained &= options.weights in (None, model.weights)
        named = Positions(rest, targets, weights)
        features, targets, weights = by_position(name, columns, named, model, as_trained and not dropped)
    if not any(j < n_own for j in features):
        raise DataError(f"{name} has no feature columns beside the target; it has {listing(names)}")
    if model:
        if options.target is None and all(j in text_columns for j in targets):
            targets = []
        return Roles(features, targets, weights, model)
    feature_names = tuple(names[j] for j in features)
    finder.several(feature_names)  # refuses a repeated name, which prediction could not match
    schema = Schema(len(features), feature_names, weights=None if weights is None else names[weights])
    schema = schema.with_targets([names[j] for j in targets])
    schema = replace(schema, partitions=tuple(names[j] for j in features if j >= n_own))
    if not has_header:
        roles = column_roles(columns, Positions(features, targets, weights))
        schema = replace(schema, feature_names=None, column_roles=roles)
    return Roles(features, targets, weights, schema)


def named_targets(name: str, names: Sequence[str], options: ReadOptions, model: Schema | None) -> list[int]:
    """The columns of --target, in a model's order if they have its targets' names."""
    finder = ColumnFinder(name, names)
    targets = finder.several(split_names(options.target, finder))
    found = [names[j] for j in targets]
    order = model and target_order(f"{name}, among its targets,", found, model.targets, listed=True)
    return [targets[k] for k in order] if order else targets


def require_not_features(name: str, both: Sequence[str]) -> None:
    """`both` are the targets and weights that were also asked for as features."""
    if both:
        raise DataError(f"{name}: the target or weights, {both[0]!r}, cannot also be a feature")


def with_labels(name: str, schema: Schema, options: ReadOptions) -> Schema:
    """The schema of training data, with the options that a model must remember."""
    if not (options.categorical or options.missing_values):
        return schema
    finder = ColumnFinder(f"{name}, among its features,", column_names(schema))
    categorical = tuple(finder.several(split_names(options.categorical, finder)))
    return replace(schema, categorical=categorical, missing_values=options.missing_values)


def needs_raw_columns(schema: Schema, options: ReadOptions) -> bool:
    """Whether even a table of numbers cannot be read straight into a matrix."""
    return bool(schema.categorical or schema.missing_values or options.missing_values or options.keep)


def require_numbers(
    name: str, names: Sequence[str], roles: Roles, holds: Mapping[int, object], model: Schema | None = None
) -> None:
    """Refuse, in one error, every used column that `holds` something other than numbers."""
    if not (bad := sorted(holds.keys() & roles.used)):
        return
    labels = [names[j] for j in bad]
    columns = f"column {labels[0]!r} holds" if len(bad) == 1 else f"columns {listing(labels)} hold"
    kinds = listing(dict.fromkeys(str(holds[j]) for j in bad), 3, str)
    remedy = f"leave {'it' if len(bad) == 1 else 'them'} out with {drop_option(labels)}"
    if model:
        remedy = "the model needs numbers there"
    elif set(roles.targets) & set(bad):
        remedy = f"write the target as plain numbers like 1234.5, or {remedy} and name another with --target"
    raise DataError(f"{name}: the {columns} {kinds}, not numbers; {remedy}")

"""Which data gets an encoder, and what a gap in it means. Numbers without gaps are read as they are."""

import copy
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ...errors import DataError, ParameterError, TooLittleToLearn, UnfamiliarDataWarning
from ...system.resources import Resources
from ..chunk import Array
from ..columns.positions import column_names
from ..columns.roles import with_labels
from ..source import ReadOptions, Schema, Source, listing
from ..validation import has_nan
from .encoder import UNUSED, Column, Encoder

if TYPE_CHECKING:
    from .learning import Survey

Rows = Callable[[Array], Array]  # a subset of the rows, as a test of their numbers

FEWEST_JUDGED = 50  # rows
# By how much a column's share of affected cells must pass that in training, to be refused or to be warned of.
REFUSED_EXCESS, WARNED_EXCESS = 0.25, 0.1


def gap_rule(options: ReadOptions, is_table: bool, model: Schema | None) -> str:
    """What a gap gets: "error", "drop" or "fill"."""
    can_fill = model is None or bool(model.encoder or model.fills)
    if options.missing == "fill" and not can_fill:
        raise ParameterError(
            "this model has no values to fill gaps with, since it was trained on a matrix or by an earlier "
            "release; train it again with --missing fill, or use --missing drop"
        )
    fills = can_fill and (is_table or bool(model and model.encoder))
    return options.missing or ("fill" if fills else "error")


def examined(source: Source, options: ReadOptions, resources: Resources, model: Schema | None) -> Source:
    """The source as a raw table if the options need that, with `has_gaps` and `lacks_targets` settled."""
    if not source.n_rows:
        return source
    if not model:
        source.schema = with_labels(source.name, source.schema, options)
    missing_values = (*(model or source.schema).missing_values, *options.missing_values)
    if missing_values or source.schema.categorical:
        from ..raw.store import Store
        from ..raw.table import as_raw

        source = as_raw(source, Store.within(resources), resources, missing_values)
    if options.keep and source.side_schema is None:
        option = "--groups" if options.groups else "--time" if options.time else "--keep"
        raise ParameterError(f"{option} needs a table with named columns, and {source.name} is not one")
    if gap_rule(options, source.is_table, model) != "fill":
        source.has_gaps = source.lacks_targets = False
    elif source.sparse:
        raise ParameterError(f"{source.name} is sparse, so its gaps cannot be filled; use --missing drop")
    elif source.has_gaps is None:
        source.has_gaps, source.lacks_targets = _find_gaps(source, resources)
    return source


def _find_gaps(source: Source, resources: Resources) -> tuple[bool, bool]:
    """Whether any feature is NaN, and whether any target is."""

    def has_gaps(start: int, stop: int) -> list[bool]:
        return [any(map(has_nan, arrays)) for arrays in source.cells(start, stop)]

    features, target = np.any(list(source.scan(has_gaps, resources)), axis=0)
    return bool(features), bool(target)


def needs_encoder(sources: Sequence[Source], model: Schema | None) -> bool:
    return bool(model and model.encoder) or any(each.is_raw or each.has_gaps for each in sources)


def encoder_of(model: Schema) -> Encoder:
    """A model's encoder. One of plain numbers gets an encoder that only fills gaps."""
    return model.encoder or Encoder.of_numbers(column_names(model), model.fills or (0.0,) * model.n_features)


def settled(
    sources: Sequence[Source],
    options: ReadOptions,
    resources: Resources,
    model: Schema | None,
    survey: "Survey",
    more: bool = False,
) -> tuple[Schema, Encoder | None]:
    """The schema of the features of `examined` sources, and any encoder: the model's, or a learned one."""
    first = sources[0]
    if model:
        return model, encoder_of(model) if needs_encoder(sources, model) else None
    plain = replace(first.schema, fills=()) if first.is_table or options.missing == "fill" else first.schema
    if not needs_encoder(sources, None):
        return plain, None
    from .learning import learn

    encoder = learn(first.name, first.schema, survey, resources, more)
    return plain if encoder.is_plain else first.schema.with_encoder(encoder), encoder


def on_rows(job: Callable[..., Any], rows: Rows | None, first: int = 0) -> Callable[..., Any]:
    """Restrict a job of a `Survey` to these rows. Its sources begin at row `first`."""
    return job if rows is None else partial(_on_rows, job, rows, first)


def _on_rows(
    job: Callable[..., Any], rows: Rows, first: int, sources: Sequence[Source], resources: Resources
) -> Any:
    from ..raw.store import Store
    from ..raw.table import as_raw

    store = Store(0)
    tables = [copy.copy(as_raw(source, store, resources)) for source in sources]
    for table in tables:
        table.training, first = (rows, first), first + table.n_rows
    return job(tables, resources)


def applied(
    source: Source,
    schema: Schema,
    encoder: Encoder | None,
    options: ReadOptions,
    resources: Resources,
    model: Schema | None,
) -> Source:
    """An `examined` source, with the schema and the encoder from `settled` applied."""
    if not source.n_rows:
        return source
    if encoder is None:
        source.schema = source.schema if model else replace(source.schema, fills=schema.fills)
        return source
    from .encoded import Encoded

    missing = gap_rule(options, source.is_table, model)
    return Encoded(source, schema, encoder, missing, resources, exact=bool(model) or encoder.is_plain)


def encoded(
    sources: Sequence[Source],
    options: ReadOptions,
    resources: Resources,
    model: Schema | None,
    more: bool = False,
    for_any_use: bool = False,
    training: Rows | None = None,
) -> list[Source]:
    """Sources that have the same raw columns, as features: the model's, or else those that are learned.

    With `more`, these rows are only the start of a stream. Rows that are opened `for_any_use` may be too few
    to learn from, and yet be predicted: raw tables then stay as they are, with their `fault`. Any `training`
    rows are the only ones that an encoder is learned from.
    """
    sources = [examined(source, options, resources, model) for source in sources]
    if not (filled := [source for source in sources if source.n_rows]):
        return sources
    try:
        schema, encoder = settled(
            filled, options, resources, model, lambda job: [on_rows(job, training)(filled, resources)], more
        )
    except TooLittleToLearn as fault:
        if not (for_any_use and all(source.is_raw for source in filled)):
            raise
        for source in filled:
            source.fault = fault
        return sources
    return [applied(source, schema, encoder, options, resources, model) for source in sources]


def require_familiar(dataset: Any, model: Schema) -> None:
    """Refuse rows in which most of a column is missing or new, unlike in training, unless told to fill."""
    for column, what, share, usual in _affected(dataset, model):
        if share > 0.5 >= usual and share > usual + REFUSED_EXCESS and dataset.options.missing != "fill":
            raise DataError(
                f"{dataset.name}: {share:.0%} of column {column.name!r} is {what}, against {usual:.0%} in "
                f"training{_examples(column, what)}; {_remedy(column, what)}, or go on with --missing fill "
                '(missing="fill" in open_dataset)'
            )


def warn_of_unfamiliar(dataset: Any, model: Schema) -> None:
    """Warn of gaps where training had none, and of many more gaps or new levels than it had."""
    found = {
        column.name: f"{column.name!r} is {what} in {round(share * dataset.n_rows):,} rows"
        for column, what, share, usual in reversed(_affected(dataset, model))
        if share > usual + WARNED_EXCESS or (what == "missing" and share > usual == 0)
    }
    if found and dataset.options.missing != "fill":
        message = (
            f"{dataset.name} differs from the training data: {listing(reversed(found.values()), 5, str)}"
        )
        warnings.warn(message, UnfamiliarDataWarning, stacklevel=2)


def _affected(dataset: Any, model: Schema) -> list[tuple[Column, str, float, float]]:
    """Columns, how they are affected, and the share of such cells here and in training."""
    filled, new, n_rows = dataset.filled, dataset.new_levels, dataset.n_rows
    if n_rows < FEWEST_JUDGED or not (filled or new):
        return []
    found = []
    for column in (each for each in encoder_of(model).columns if each.kind != UNUSED):
        gaps, unknown = filled[column.name] / n_rows, new[column.name] / n_rows
        found += [
            (column, "missing", gaps, column.gap_share),
            (column, "an unknown level", unknown, column.rare_share),
            (column, "missing or unknown", gaps + unknown, column.gap_share + column.rare_share),
        ]
    return found


def _remedy(column: Column, what: str) -> str:
    """The remedy for an unfamiliar column. A usual cause is R's NA, which in a category is a level."""
    if what == "missing" and "NA" in column.levels:
        return "correct the column, or if NA meant a gap in training, train with --missing-values NA"
    if what != "missing" and column.gap_share > 0.25:
        return "correct the column, or if a word such as NA marks its gaps, pass --missing-values NA"
    return "correct the column"


def _examples(column: Column, what: str) -> str:
    return f", which had {listing(column.levels, 3)}" if column.levels and what != "missing" else ""

"""Choosing and reordering the columns of a matrix, so that a file fits a model or the other files."""

import warnings
from dataclasses import replace

import numpy as np

from ...errors import DataError
from ..chunk import Array, Chunk
from ..source import Schema, Source
from ..validation import checked
from .matching import ColumnFinder, column_order, require_same_columns, require_same_targets, split_names


class Selected(Source):
    """A source with some of its columns in a new order, or with its sparse indices shifted and cut off."""

    slow = trusted = True

    def __init__(self, source: Source, schema: Schema, columns: list[int] | None = None, shift: int = 0):
        self._source, self.schema, self._columns, self._shift = source, schema, columns, shift
        for name in set(Source.__annotations__) - {"schema", "slow", "trusted"}:
            setattr(self, name, getattr(source, name))
        if not source.sparse:
            self.n_values = self.n_rows * schema.n_features
            self.nbytes = source.nbytes * (schema.n_features + 2) // (source.schema.n_features + 2)
        elif columns is not None:
            self._new_index = np.full(source.schema.n_features, -1, np.int32)
            self._new_index[columns] = np.arange(len(columns))

    def cuts(self, max_bytes: int, max_rows: int) -> list[int]:
        return self._source.cuts(max_bytes, max_rows)

    def release(self, start: int, stop: int) -> None:
        self._source.release(start, stop)

    def locate(self, row: int) -> str:
        return self._source.locate(row)

    def require_unchanged(self) -> None:
        self._source.require_unchanged()

    def read(self, start: int, stop: int) -> Chunk:
        chunk, width = self._source.read(start, stop), self.schema.n_features
        if chunk.indices is None or chunk.indptr is None:
            return replace(chunk, values=chunk.values.take(self._columns or [], axis=1), n_features=width)
        rows = checked(replace(chunk, y=None, weights=None), self._source, start)
        assert rows.indices is not None and rows.indptr is not None
        indices: Array = (
            rows.indices + self._shift if self._columns is None else self._new_index[rows.indices]
        )
        kept = np.flatnonzero((indices >= 0) & (indices < width))
        indptr = kept.searchsorted(rows.indptr).astype(np.int64)
        return Chunk(rows.values[kept], indices[kept], indptr, width, chunk.y, chunk.weights, start)


def reordered(source: Source, schema: Schema, order: list[int]) -> Source:
    view: Source = (
        source.with_columns(schema, order)  # type: ignore[attr-defined]
        if source.is_raw
        else Selected(source, schema, order)
    )
    view.spellings = source.spellings and source.spellings.reordered(order)
    return view


def chosen_columns(source: Source, asked: tuple[str, ...] | None, drop: tuple[str, ...]) -> Source:
    """Apply --features and --drop to a matrix."""
    if not asked and not drop:
        return source
    schema = source.schema
    names = schema.feature_names
    if not names:
        raise DataError(f"{source.name} has no column names, so --drop cannot apply to it")
    finder = ColumnFinder(source.name, names)
    dropped = finder.dropped(drop)
    wanted = finder.several(split_names(asked, finder)) if asked else range(len(names))
    kept = tuple(names[j] for j in wanted if j not in dropped)
    if not kept:
        raise DataError(f"{source.name} has no columns left after --drop")
    return conformed(source, replace(schema, n_features=len(kept), feature_names=kept))


def conformed(source: Source, schema: Schema) -> Source:
    """The source, with the columns of this schema."""
    found = source.schema if source.n_rows else schema
    if found.zero_based is not None and source.sparse and not (found.feature_names and schema.feature_names):
        # It was LIBSVM text, where neither the width nor the first index need show in any one file.
        shift = 0 if schema.zero_based is None else schema.zero_based - found.zero_based
        if unseen := max(0, found.n_features + shift - schema.n_features) + (shift < 0):
            message = (
                f"{source.name} has up to {unseen:,} features that training never saw; they count as zero"
            )
            warnings.warn(message, stacklevel=2)
        if shift or unseen:
            return Selected(source, schema, shift=shift)
    elif order := column_order(source.name, found, schema):
        return reordered(source, schema, order)
    source.schema = schema
    return source


def common_schema(sources: list[Source]) -> Schema:
    """The schema of several files as one data set. Those without rows are ignored."""
    sources = [source for source in sources if source.n_rows] or sources[:1]
    first = sources[0]
    schemas = [source.schema for source in sources]
    if all(schema.zero_based is not None for schema in schemas):
        zero_based = any(schema.zero_based for schema in schemas)
        width = max(schema.n_features + (zero_based != schema.zero_based) for schema in schemas)
        return replace(first.schema, n_features=width, zero_based=zero_based)
    named = next((source for source in sources if source.schema.feature_names), first)
    names = named.schema.feature_names
    for source, schema in zip(sources, schemas, strict=True):
        if names and schema.feature_names:
            require_same_columns(named.name, names, source.name, schema.feature_names)
        require_same_targets(source.name, schema, first.name, first.schema)
        if schema.n_features != first.schema.n_features:
            raise DataError(
                f"{source.name} has {schema.n_features} features, "
                f"but {first.name} has {first.schema.n_features}"
            )
    return replace(first.schema, feature_names=names)

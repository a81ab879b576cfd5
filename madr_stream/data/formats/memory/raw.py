"""Frames whose columns are not all numbers, and queries and data sets that are streamed, as raw tables."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from ....errors import DataError
from ....system.resources import Resources
from ...columns.matching import ColumnFinder
from ...columns.roles import Roles, index_columns
from ...encoding.encoder import LIST
from ...raw.batches import from_batches, piece_rows, typed_builder
from ...raw.builder import MOST_ROWS, Pieces, TableBuilder
from ...raw.store import Store
from ...raw.table import RawTable, complete
from ...source import ReadOptions, Schema
from .arrays import is_instance
from .frames import Frame
from .labels import Chosen, choose_columns

_FEW_CELLS = 20_000  # fewer are not worth threads


def from_frame(
    frame: Frame, n_rows: int, chosen: Chosen, options: ReadOptions, resources: Resources, store: Store
) -> RawTable:
    names = list(map(str, frame.labels))
    builder = TableBuilder(frame.name, names, _roles(chosen, len(names)), options, store)

    def pieces(j: int) -> list[tuple[int, Pieces]]:
        found, start, step = [], 0, 4096
        while start < n_rows:
            try:
                array, form = frame.arrow(j, start, min(n_rows, start + step))
            except pa.ArrowException as error:
                raise DataError(f"{frame.name}, column {names[j]!r}, cannot be read: {error}") from None
            builder.require_readable({j: array.type})
            found.append((j, builder.pieces(j, array, start, form)))
            start, step = start + len(array), piece_rows(array.nbytes / len(array), resources)
        return found

    table = builder.defer([partial(pieces, j) for j in builder.wanted], builder.finish)
    complete([table], resources.threads if n_rows * len(names) > _FEW_CELLS else 1)
    return table


def from_query(
    X: Any, name: str, options: ReadOptions, model: Schema | None, resources: Resources, store: Store
) -> RawTable:
    """Stream a query's rows into a raw table, asking only for the columns that are used."""
    fields = _fields(X)
    unused = () if model and model.feature_names else index_columns(fields.names, fields.pandas_metadata)
    chosen = choose_columns(name, fields.names, options, model, unused)
    builder = typed_builder(name, fields.names, _roles(chosen, len(fields)), fields, options, store)
    n_rows = min(MOST_ROWS // 2, piece_rows(16 * len(builder.wanted), resources))
    batches = _batches(X, [fields.names[j] for j in builder.wanted], n_rows)
    return from_batches(builder, builder.wanted, batches, resources)


def one_row(row: Mapping[Any, Any], name: str, model: Schema) -> Any:
    """A dict as an Arrow table. Keys that the model has no use for may hold anything."""
    names, cells = list(map(str, row)), list(row.values())
    columns = model.raw.feature_names or ()
    wanted = ColumnFinder(name, names).several(columns)
    lists = {each.name for each in model.encoder.columns if each.kind == LIST} if model.encoder else ()
    for j, column in zip(wanted, columns, strict=True):
        if column not in lists and np.ndim(cells[j]):
            raise DataError(
                f"{name} is a dict, and so one row, but {column!r} has several values; make it a frame"
            )
    arrays = []
    for j in wanted:
        try:
            arrays.append(pa.array([cells[j]], from_pandas=True))
        except (pa.ArrowException, OverflowError):
            arrays.append(pa.array([str(cells[j])]))
    return pa.table(arrays, [names[j] for j in wanted])


def _roles(chosen: Chosen, width: int) -> Roles:
    return Roles(list(range(width)) if chosen.features is None else chosen.features, *chosen[1:])


def _fields(X: Any) -> Any:
    if is_instance(X, "polars", "LazyFrame"):
        return X.limit(0).collect().to_arrow().schema
    if is_instance(X, "duckdb", "DuckDBPyRelation"):
        return pa.RecordBatchReader.from_stream(X.limit(0)).schema
    return X.projected_schema if hasattr(X, "projected_schema") else X.schema


def _batches(X: Any, names: Sequence[str], n_rows: int) -> Iterator[Any]:
    if is_instance(X, "polars", "LazyFrame"):
        import polars as pl

        query = X.select([pl.nth(X.collect_schema().names().index(name)) for name in names])
        frames = (
            query.collect_batches(chunk_size=n_rows)
            if hasattr(query, "collect_batches")
            else [query.collect()]
        )
        return (frame.to_arrow() for frame in frames)
    if is_instance(X, "duckdb", "DuckDBPyRelation"):
        query = X.project(", ".join('"' + name.replace('"', '""') + '"' for name in names))
        return iter((getattr(query, "to_arrow_reader", None) or query.fetch_arrow_reader)(n_rows))
    if is_instance(X, "pyarrow.dataset", "Dataset"):
        return iter(
            X.to_batches(columns=list(names), batch_size=n_rows, batch_readahead=1, fragment_readahead=1)
        )
    return (batch.select(names) for batch in (X.to_reader() if hasattr(X, "to_reader") else X))

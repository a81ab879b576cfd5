"""Parquet, decoded a few columns at a time, because each open column holds a page and a dictionary."""

from typing import Any

import pyarrow as pa
from pyarrow import parquet

from ...system.identity import WatchedFile
from ...system.resources import MB, Resources
from ...system.threads import in_turn
from ..chunk import Chunk
from ..columns.partitions import is_exact_number, partition_values
from ..columns.roles import Roles, is_index_name, needs_raw_columns
from ..raw.arrow_types import floats, is_number, plain_type
from ..raw.store import Store
from ..source import ReadOptions, Schema, Source
from ..storage.matrix import DenseSource
from ..storage.spool import Spool
from ..storage.stored import Columns, Stored, stored
from ..validation import has_nan
from .columnar import arrow_file, arrow_roles

_BUFFER = 1 << 16
_OPEN_COLUMN = 4 * MB  # a page and a dictionary of the usual size, each packed and unpacked


def read_parquet(
    path: str,
    options: ReadOptions,
    model: Schema | None,
    resources: Resources,
    need_target: bool,
    store: Store,
) -> Source:
    """Plain numbers are decoded into spools, and other tables into a raw one that is left to `complete`."""
    with arrow_file(path, "Parquet") as (held, file):
        opened = parquet.ParquetFile(file)
        metadata, fields = opened.metadata, opened.schema_arrow
        if not metadata.num_rows:  # writers give an empty part any types, or no columns at all
            return Spool().finish(path)
        names, roles, texts = arrow_roles(path, fields, options, model, need_target)
        partitions = partition_values(path, fields.names)
        numeric = [is_number(plain_type(kind)) for kind in fields.types]
        numeric += map(is_exact_number, texts)
        if all(numeric[j] for j in roles.used) and not needs_raw_columns(roles.schema, options):
            source = _numbers(path, file, metadata, names, roles, partitions, resources)
        else:
            from ..raw.batches import typed_builder
            from .parquet_raw import raw_parquet

            builder = typed_builder(path, names, roles, fields, options, store)
            source = raw_parquet(
                WatchedFile(path, held.fileno()), metadata, fields, builder, texts, resources
            )
            source.has_empty_rows = _may_have_empty_rows(metadata)
    source.layout = "Parquet"
    return source


def reader_of(file: Any, metadata: Any, read_dictionary: list[int] | None = None) -> Any:
    return parquet.ParquetFile(
        file,
        metadata=metadata,
        read_dictionary=read_dictionary or None,
        buffer_size=_BUFFER,
        pre_buffer=False,
        page_checksum_verification=True,
    )


def _may_have_empty_rows(metadata: Any) -> bool:
    """Whether every column has nulls in some row group, as far as the file says. An index need have none."""

    def has_nulls(chunk: Any) -> bool:
        known = chunk.statistics is not None and chunk.statistics.has_null_count
        return not known or chunk.statistics.null_count > 0 or is_index_name(chunk.path_in_schema)

    groups = map(metadata.row_group, range(metadata.num_row_groups))
    return any(
        group.num_rows and all(has_nulls(group.column(j)) for j in range(group.num_columns))
        for group in groups
    )


def _numbers(
    path: str,
    file: Any,
    metadata: Any,
    names: list[str],
    roles: Roles,
    partitions: dict[str, Any],
    resources: Resources,
) -> Source:
    with_gaps: set[int] = set()  # the first columns of those that are decoded together
    with_nulls: set[str] = set()

    def completed(batch: Any, wanted: list[str]) -> Any:
        for name in partitions.keys() & wanted:
            batch = batch.append_column(name, pa.repeat(partitions[name], batch.num_rows))
        batch = batch.select(wanted)
        with_nulls.update(
            name for name, column in zip(wanted, batch.columns, strict=True) if column.null_count
        )
        return batch

    def spooled(columns: list[int], room: int = 0) -> Stored:
        def keep(chunk: Chunk) -> None:
            with_gaps.update(columns[:1] * has_nan(chunk.values))
            spool.append(chunk)

        reader = reader_of(file, metadata)
        wanted = [names[j] for j in columns]
        own = [name for name in wanted if name not in partitions]
        n_rows = max(1, min(4 * MB, resources.chunk_bytes) // (8 * len(columns)))
        all_cores = resources.threads >= pa.cpu_count()  # Arrow's pool has no size of ours
        batches = (
            completed(batch, wanted)
            for group in range(metadata.num_row_groups)
            for batch in reader.iter_batches(n_rows, [group], own, use_threads=all_cores)
        )
        with Spool(room) as spool:
            in_turn(_chunk, keep, batches, resources.threads)
            return spool.finish(path).values

    largest = max(metadata.row_group(g).num_rows for g in range(metadata.num_row_groups))
    step = max(1, resources.memory // (3 * min(_OPEN_COLUMN, _BUFFER + 32 * largest)))

    def matrix(columns: list[int], room: int = 0) -> Stored:
        if len(columns) <= step:
            return spooled(columns, room)
        parts = [spooled(columns[j : j + step]) for j in range(0, len(columns), step)]
        return Columns([(part, j) for part in parts for j in range(part.width)])

    n_others = len(roles.used) - len(roles.features)
    values = matrix(roles.features, resources.room - 8 * n_others * metadata.num_rows)
    y = matrix(roles.targets) if roles.targets else None
    weights = None if roles.weights is None else matrix([roles.weights])
    source = DenseSource(path, roles.schema, values, y, weights)
    source.access = "decoded once"
    source.has_gaps = not with_gaps.isdisjoint(roles.features)
    source.lacks_targets = not with_gaps.isdisjoint(roles.targets)
    source.has_empty_rows = len(with_nulls) == len(set(roles.used)) and _may_have_empty_rows(metadata)
    return source


def _chunk(batch: Any) -> Chunk:
    columns = list(map(floats, batch.columns))
    tensor = pa.record_batch(columns, batch.schema.names).to_tensor(null_to_nan=True, row_major=False)
    by_column = stored(tensor.to_numpy())  # Arrow is slower to transpose it
    return Chunk.dense(by_column.read(0, batch.num_rows, by_column.dtype))

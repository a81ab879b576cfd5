"""Feather, which is Arrow's own format, as a file or as a stream."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from ...system.resources import Resources
from ..raw.batches import from_batches, typed_builder
from ..raw.store import Store
from ..source import ReadOptions, Schema, Source
from ..storage.spool import Spool
from .columnar import arrow_file, arrow_roles


def read_feather(
    path: str,
    options: ReadOptions,
    model: Schema | None,
    resources: Resources,
    need_target: bool,
    store: Store,
) -> Source:
    """A Feather file as a raw table, read one record batch at a time."""
    with arrow_file(path, "Feather") as (held, file):
        opener = pa.ipc.open_file if held.read(6) == b"ARROW1" else pa.ipc.open_stream
        fields = opener(file).schema
        if not len(fields):
            return Spool().finish(path)
        names, roles, partitions = arrow_roles(path, fields, options, model, need_target)
        builder = typed_builder(path, names, roles, fields, options, store)
        own = sorted(j for j in builder.wanted if j < len(fields))
        file.seek(0)
        reader = opener(file, options=pa.ipc.IpcReadOptions(included_fields=own, use_threads=False))
        table = from_batches(
            builder, own, _batches(reader), resources, dict(enumerate(partitions, len(fields)))
        )
    table.layout = "Feather"
    return table


def _batches(reader: Any) -> Iterator[Any]:
    if isinstance(reader, pa.ipc.RecordBatchFileReader):
        return map(reader.get_batch, range(reader.num_record_batches))
    return iter(reader)

"""Arrow's batches of typed columns as a raw table."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ...system.resources import Resources
from ...system.threads import in_turn
from ..columns.roles import Roles
from ..source import ReadOptions
from .builder import MOST_ROWS, Pieces, TableBuilder
from .store import Store
from .table import RawTable


def typed_builder(
    name: str, names: Sequence[str], roles: Roles, fields: Any, options: ReadOptions, store: Store
) -> TableBuilder:
    """A builder for a table with this Arrow schema. Columns whose types cannot be used are refused."""
    builder = TableBuilder(name, names, roles, options, store)
    builder.require_readable(dict(enumerate(fields.types)))
    # An extension type that is not registered, such as pandas' periods, shows only in its field's metadata.
    for j in (j for j in builder.kept if j < len(fields)):
        metadata = fields[j].metadata or {}
        builder.extensions[j] = {key: metadata[key] for key in metadata if key.startswith(b"ARROW:extension")}
    return builder


def piece_rows(row_bytes: float, resources: Resources) -> int:
    """How many rows a thread decodes at a time."""
    return int(max(1, min(MOST_ROWS, resources.chunk_bytes / (2 * row_bytes + 16))))


def from_batches(
    builder: TableBuilder,
    columns: Sequence[int],
    batches: Iterable[Any],
    resources: Resources,
    constants: Mapping[int, str | None] | None = None,
) -> RawTable:
    """Build a table from record batches. `columns` gives the builder's number for each of their columns."""

    def slices() -> Iterator[tuple[int, Any]]:
        start = 0
        for batch in batches:
            step = piece_rows(batch.nbytes / max(1, batch.num_rows), resources)
            yield from ((start + top, batch.slice(top, step)) for top in range(0, batch.num_rows, step))
            start += batch.num_rows

    def convert(item: tuple[int, Any]) -> tuple[int, list[Pieces]]:
        start, batch = item
        pairs = zip(columns, batch.columns, strict=True)
        return batch.num_rows, [builder.pieces(j, array, start) for j, array in pairs]

    def keep(item: tuple[int, list[Pieces]]) -> None:
        builder.table.n_rows += item[0]
        for j, pieces in zip(columns, item[1], strict=True):
            builder.add(j, pieces)

    in_turn(convert, keep, slices(), resources.threads)
    for j, text in (constants or {}).items():
        builder.add_constant(j, text, builder.table.n_rows)
    return builder.finish()

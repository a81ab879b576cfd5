"""Applying an encoder to raw columns, which gives coded rows."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...system.resources import Resources
from ..chunk import Array
from ..columns.selection import Selected
from ..raw.pieces import LISTS, NUMBERS, Piece, PieceMatrix
from ..raw.store import Store
from ..raw.table import RawTable, as_raw
from ..source import Schema, Source
from ..storage.matrix import DenseSource
from ..storage.stored import FLOAT32, float_type
from .cells import Cells, cells_of, coded_values, for_each_column
from .encoder import CATEGORY, GAP, LIST, NUMBER, OTHER, TIME, UNUSED, Column, Encoder
from .kinds import day_first, take_census


def coded_rows(raw: Source, encoder: Encoder, resources: Resources) -> tuple[Source, Array, bool]:
    """The coded rows, each used column's gaps and unknown levels, and whether float32 holds the numbers."""
    specs = encoder.columns if raw.schema.n_features == len(encoder.columns) else encoder.used
    used = [j for j, spec in enumerate(specs) if spec.kind != UNUSED]
    if not isinstance(raw, RawTable) and all(specs[j].kind == NUMBER for j in used):
        matrix = raw if len(used) == len(specs) else Selected(raw, Schema(len(used)), used)
        return matrix, *_matrix_gaps(matrix, resources)
    table = as_raw(raw, Store.within(resources), resources).with_spellings(specs)
    cells = [list(cells_of(table, table.columns[j])) for j in used]
    found = for_each_column(
        lambda k, column, limit: coded_column(column, specs[used[k]], limit), cells, resources
    )
    columns, counts = zip(*found, strict=True)
    values, vectors = PieceMatrix(columns), map(table.vectors.get, ("target", "weights"))
    numeric = (pieces for j, pieces in zip(used, columns, strict=True) if specs[j].kind in (NUMBER, LIST))
    single = all(float_type(piece.dtype) == FLOAT32 for pieces in numeric for piece in pieces)
    return DenseSource(raw.name, Schema(values.shape[1]), values, *vectors), np.array(counts), single


def coded_column(column: Sequence[Cells], spec: Column, limit: int) -> tuple[list[Piece], tuple[int, int]]:
    """Pieces of coded values, and the counts of gaps and of unknown levels."""
    table, pieces = column[0].table, [cells.piece for cells in column]
    if spec.kind == NUMBER and all(piece.form == NUMBERS and piece.dtype.kind != "f" for piece in pieces):
        return pieces, (0, 0)
    if spec.kind == TIME and spec.day_first is None and any(piece.words for piece in pieces):
        spec = replace(spec, day_first=day_first(table.name, spec.name, take_census(column, limit)))
    coded, n_gaps, n_unknown = [], 0, 0
    for cells, values, unchanged in coded_values(column, spec, limit):
        form = LISTS if spec.kind == LIST else NUMBERS
        coded.append(cells.piece if unchanged else Piece.of(table.store, form, values))
        if spec.kind == CATEGORY:
            n_gaps += int(np.count_nonzero(values == GAP))
            n_unknown += int(np.count_nonzero(values == OTHER))
        elif values.dtype.kind == "f":
            n_gaps += int(np.count_nonzero(np.isnan(values).reshape(len(values), -1).any(axis=1)))
    return coded, (n_gaps, n_unknown)


def _matrix_gaps(matrix: Source, resources: Resources) -> tuple[Array, bool]:
    def gaps(start: int, stop: int) -> Array:
        return np.isnan(matrix.read(start, stop).values).sum(axis=0)

    counts = np.zeros((matrix.schema.n_features, 2), np.int64)
    counts[:, 0] = sum(matrix.scan(gaps, resources))
    return counts, matrix.read(0, 1).values.dtype == FLOAT32

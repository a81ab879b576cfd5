"""The column by which rows are split, as a number for each row. Cells are read as a feature's are."""

import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from pyarrow import compute as pc

from ...errors import DataError, ParameterError
from ...system.resources import MB
from ..chunk import Array
from ..dataset import Dataset
from ..raw.arrow import coded_words, piece_of, whole
from ..raw.arrow_types import is_readable, is_text
from ..raw.builder import MOST_ROWS
from ..raw.pieces import TEXT
from ..raw.store import Store
from ..raw.table import RawTable
from ..raw.words import levels_of
from ..source import Schema, listing
from .cells import cells_of
from .coding import coded_column
from .encoder import NUMBER, TIME
from .kinds import decided, take_census

_PERIOD = r"^ *(\d{4})(?:[-/]|[- ]?[MQW])"


def group_hashes(dataset: Dataset) -> Iterator[Array]:
    """A hash of each row's group, in runs of rows. Equal levels get equal hashes, and so do all gaps."""
    for cells in _cells(dataset):
        codes, words = coded_words(whole(cells))
        levels = levels_of(words).to_pylist()
        yield np.fromiter((zlib.crc32(level.encode()) for level in levels), np.int64, len(levels))[codes]


def time_pieces(dataset: Dataset) -> list[Any]:
    """Pieces of numbers that rise with time, and are NaN for gaps."""
    name = dataset.options.time or ""
    store = Store.within(dataset.resources)
    codes = dataset.options.missing_values
    table = RawTable(dataset.name, Schema(1), store, dataset.n_rows)
    table.places = [(0, dataset.locate)]
    table.decimal_point = "," if dataset.schema.decimal_comma else "."
    column = list(
        cells_of(table, [piece_of(store, _numbered(cells), codes, TEXT) for cells in _cells(dataset)])
    )
    spec = decided(dataset.name, name, take_census(column, MB), categorical=False)
    if spec.kind not in (NUMBER, TIME):
        raise DataError(
            f"{dataset.name}: --time needs dates or numbers, and column {name!r} holds neither; "
            "write them like 2024-12-31, 2024-12 or 2024-Q4"
        )
    return coded_column(column, replace(spec, zone=spec.zone and "UTC"), MB)[0]


def _numbered(cells: Any) -> Any:
    """Rewrite periods such as 2024-3, 2024Q1 and 2024-W09 as numbers such as 202403."""
    if not is_text(cells.type):
        return cells
    cells = pc.replace_substring_regex(cells, rf"{_PERIOD}(\d) *$", r"\10\2")
    return pc.replace_substring_regex(cells, rf"{_PERIOD}(\d\d) *$", r"\1\2")


def _cells(dataset: Dataset) -> Iterator[Any]:
    for span in dataset.spans(dataset.resources.chunk_bytes, MOST_ROWS):
        side = dataset.side(span)
        if side.num_columns > 1:
            raise ParameterError(
                f"rows are split by one column, not by {listing(side.column_names)}; combine them into one"
            )
        if not is_readable(kind := side.schema.types[0]) or kind.num_fields:
            raise DataError(f"{dataset.name}: rows cannot be split by {kind}; name another column")
        yield side.column(0)

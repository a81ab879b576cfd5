"""Blocks of a delimited table of numbers, straight into rows of a matrix."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv

from ....system.resources import MB
from ...chunk import Array, Chunk
from ...columns.roles import Roles
from ...storage.stored import FLOAT64, stored
from ...validation import has_nan
from .cells import BadRow
from .faults import FALSE_CELLS, MISSING_CELLS, TRUE_CELLS, FaultFinder
from .header import Header
from .lines import Block, count_lines
from .parser import BlockParser, Parsed


class NumberParser(BlockParser):
    """Parses blocks into chunks. `missing` is the rule for gaps, and `model` says that one is given."""

    def __init__(
        self,
        header: Header,
        roles: Roles,
        partitions: list[Any],
        missing: str,
        model: bool,
        keeps_empty_rows: bool,
    ):
        self._roles, self._partitions, self._fills = roles, partitions, missing == "fill"
        self._used = [j for j in dict.fromkeys(roles.used) if j < len(header.names)]
        super().__init__(header, self._used, keeps_empty_rows)
        self.has_gaps = self.lacks_targets = False
        required = set(() if missing == "drop" else roles.features if model else roles.used)
        self._required = [k for k, j in enumerate(self._used) if j in required]
        self._faults = FaultFinder(
            header, self._used, required, () if model else set(roles.features), fills=self._fills
        )
        # Arrow infers the type of a column that begins empty, which may hold numbers or booleans.
        types = {
            str(j): pa.bool_() if header.is_boolean(j) else pa.float64()
            for j in self._used
            if not header.is_empty(j)
        }
        self._to_cast = [k for k, j in enumerate(self._used) if types.get(str(j)) != pa.float64()]
        blank = {str(j): pa.null() for j in header.blank if j not in self._used}
        self._as_numbers = csv.ConvertOptions(
            column_types=types | blank,
            include_columns=[*map(str, self._used), *blank],
            null_values=MISSING_CELLS,
            true_values=TRUE_CELLS,
            false_values=FALSE_CELLS,
            decimal_point=header.decimal_point,
        )

    def parse(self, block: Block) -> Parsed:
        text, length, _ = block
        rows, n_lines = self.rows(block), count_lines(text, length)
        try:
            table = self._table(rows)
            finite = math.isfinite(table.max(initial=0)) and math.isfinite(table.min(initial=0))
            plain = finite or not np.isnan(table).all(axis=1).any()
            plain = plain and (len(self._numbers) > 1 or len(table) == n_lines)
        except pa.ArrowInvalid:
            finite = plain = False
        empty: list[int] = []
        n_trailing = 0
        if not plain:
            rows, empty, n_trailing = self.tidied(bytes(rows))
            try:
                table = self._table(rows)
            except pa.ArrowInvalid as error:
                self._faults.check(block)
                raise BadRow(0, f"a row from here on cannot be read ({error})") from None
        required = table[:0] if finite else table[:, self._required]
        missing = bool((np.isinf(required) if self._fills else ~np.isfinite(required)).any())
        if missing or (len(table) < n_lines and text.find(b'"', 0, length) >= 0):
            self._faults.check(block, check_cells=missing)  # a stray quote would swallow rows
        chunk = self.chunk(table)
        if not finite or self._partitions:
            if has_nan(chunk.values):  # these are only ever set, since threads share them
                self.has_gaps = True
            if chunk.y is not None and has_nan(chunk.y):
                self.lacks_targets = True
        return Parsed(chunk, n_lines, empty, n_trailing, self.forms_of(rows))

    def chunk(self, table: Array) -> Chunk:
        """A chunk of the file's used columns, and of those that its folders' names give."""
        used, roles = self._used, self._roles
        if folders := [j for j in roles.used if j >= len(self._numbers)]:
            values = [self._partitions[j - len(self._numbers)] for j in folders]
            added = np.where(np.isnan(table).all(axis=1, keepdims=True), np.nan, values)
            place = {j: k for k, j in enumerate(used + folders)}
            table, used = np.hstack([table, added])[:, [place[j] for j in roles.used]], roles.used
        places = [used.index(j) for j in roles.targets]
        y = table[:, places[0] if len(places) == 1 else places] if places else None
        weights = None if roles.weights is None else table[:, used.index(roles.weights)]
        return Chunk.dense(stored(table[:, : len(roles.features)]).read(0, len(table), FLOAT64), y, weights)

    def empty_rows(self, count: int) -> Iterator[Chunk]:
        step = max(1, MB // (8 * len(self._used)))
        for start in range(0, count, step):
            yield self.chunk(np.full((min(step, count - start), len(self._used)), np.nan))

    def _table(self, text: Any) -> Array:
        if not len(text):
            return np.empty((0, len(self._used)))
        table = self.read(text, self._as_numbers).select(range(len(self._used)))
        for k in self._to_cast:
            if table[k].type not in (pa.null(), pa.bool_(), pa.int64(), pa.float64()):
                raise pa.ArrowInvalid(f"the column {self._header.names[self._used[k]]!r} mixes types")
            table = table.set_column(k, "", table[k].cast(pa.float64(), safe=False))
        batches = [
            batch.to_tensor(null_to_nan=True, row_major=False).to_numpy() for batch in table.to_batches()
        ]
        return batches[0] if len(batches) == 1 else np.vstack([np.empty((0, len(self._used))), *batches])

"""A table under an encoder: compact coded rows, which are expanded as they are read."""

import copy
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from ...errors import DataError
from ...system.resources import Resources
from ..chunk import Array, Chunk, in_all
from ..raw.pieces import PieceMatrix, side_by_side
from ..raw.table import RawTable
from ..source import Schema, Source
from ..storage.matrix import DenseSource
from ..storage.stored import FLOAT32, FLOAT64
from ..validation import without
from .coding import coded_rows
from .encoder import CATEGORY, GAP, UNUSED, Encoder
from .expansion import Expansion, TermExpansion

_INHERITED = (
    *("name", "n_rows", "has_target", "has_weights", "layout", "no_target", "missing_remedy"),
    *("n_skipped", "is_table", "lacks_targets", "side_schema", "n_targets"),
)


class Encoded(Source):
    """`missing` says what a row with a gap gets. Unless `exact`, features may be rounded to float32."""

    trusted = True

    def __init__(
        self, raw: Source, schema: Schema, encoder: Encoder, missing: str, resources: Resources, exact: bool
    ):
        self.raw, self.encoder, self.on_close = raw, encoder, raw.close
        for name in _INHERITED:
            setattr(self, name, getattr(raw, name))
        self._coded, counts, single = coded_rows(raw, encoder, resources)
        self.access = raw.store.access if isinstance(raw, RawTable) else raw.access
        filled, new = (
            {c.name: n for c, n in zip(encoder.used, row, strict=True) if n} for row in counts.T.tolist()
        )
        self.filled, self.new_levels = filled if missing == "fill" else {}, new
        self._skips_gaps = missing == "drop" and bool(filled)
        self._skips_empty = raw.has_empty_rows
        self.drops_rows = self._skips_gaps or self._skips_empty
        self._use(TermExpansion(encoder, FLOAT32 if single and not exact else FLOAT64), schema)
        if missing == "error" and filled:
            self._refuse_gaps(resources)

    def viewed(self, expansion: Expansion, schema: Schema) -> "Encoded":
        view = copy.copy(self)
        view._use(expansion, schema)
        view.on_close = None
        return view

    def read(self, start: int, stop: int) -> Chunk:
        if isinstance(matrix := self._coded, DenseSource) and isinstance(matrix.values, PieceMatrix):
            parts, (y, weights) = matrix.values.parts(start, stop), matrix.vectors(start, stop)
        else:
            coded = matrix.read(start, stop)
            parts, y, weights = [coded.values], coded.y, coded.weights
        chunk = self.expansion.of_parts(parts, stop - start)
        chunk.y, chunk.weights, chunk.start = y, weights, start
        if self.drops_rows:
            coded = Chunk.dense(side_by_side(parts, stop - start), y)
            gaps = self._gaps(coded)
            dropped = np.asarray(gaps.any(axis=1)) if self._skips_gaps else self._empty(coded, gaps, start)
            return without(chunk, dropped) if dropped.any() else chunk
        return chunk

    def cuts(self, max_bytes: int, max_rows: int) -> list[int]:
        held = self.nbytes // self.n_rows + 2 * self._coded.schema.n_features
        return self._coded.cuts(2**62, max(1, min(max_rows, max_bytes // held)))

    def count_missing(self, chunk: Chunk, start: int) -> Counter[int | str]:
        coded = self._coded.read(start, start + chunk.n_rows)
        missing = replace(coded, values=np.zeros((0, 1))).count_missing()
        if self._skips_gaps:
            numbers = [j for j, column in enumerate(self.encoder.columns) if column.kind != UNUSED]
            missing.update(dict(zip(numbers, self._gaps(coded).sum(axis=0).tolist(), strict=True)))
        return +missing

    def release(self, start: int, stop: int) -> None:
        self._coded.release(start, stop)

    def prefetch(self, start: int, stop: int) -> None:
        self._coded.prefetch(start, stop)

    def require_unchanged(self) -> None:
        self._coded.require_unchanged()

    def locate(self, row: int) -> str:
        return self.raw.locate(row)

    def side(self, start: int, stop: int) -> Any:
        return self.raw.side(start, stop)

    def _use(self, expansion: Expansion, schema: Schema) -> None:
        self.expansion = expansion
        vars(self).update(expansion.facts(self, schema))

    def _gaps(self, coded: Chunk) -> Array:
        """For each row and used column."""
        categories = [column.kind == CATEGORY for column in self.encoder.used for _ in range(column.width)]
        gaps = np.isnan(coded.values) | ((coded.values == GAP) & categories)
        return np.logical_or.reduceat(gaps, sorted(set(self.encoder.places))[:-1], axis=1)

    def _empty(self, coded: Chunk, gaps: Array, start: int) -> Array:
        empty = np.asarray(
            gaps.all(axis=1) & self._skips_empty & (coded.y is None or in_all(np.isnan(coded.y)))
        )
        if (known := self.raw.empty_rows) is not None:
            rows = start + np.flatnonzero(empty)
            empty[rows - start] = known.searchsorted(rows, "right") > known.searchsorted(rows)
        return empty

    def _refuse_gaps(self, resources: Resources) -> None:
        for start, stop in self.runs(resources.chunk_bytes):
            gaps = self._gaps(coded := self._coded.read(start, stop))
            gaps[self._empty(coded, gaps, start)] = False
            if gaps.any():
                row, j = divmod(int(gaps.argmax()), gaps.shape[1])
                raise DataError(
                    f"{self.locate(start + row)}, column {self.encoder.used[j].name!r}: "
                    f"the value is missing; {self.missing_remedy}"
                )

"""A chunk that has been validated already, as a source."""

import copy
from dataclasses import replace

from ..chunk import Chunk
from ..encoding.expansion import Expansion, TermExpansion
from ..source import Schema, Source


class HeldRows(Source):
    """If the schema has an encoder, the chunk holds coded rows."""

    has_target, trusted = True, True

    def __init__(self, name: str, chunk: Chunk, schema: Schema | None = None):
        self.name, self._chunk, self.schema = name, chunk, schema or Schema(chunk.n_features)
        self.n_rows, self.n_values, self.nbytes = chunk.n_rows, chunk.values.size, chunk.nbytes
        self.sparse, self.has_weights = chunk.sparse, chunk.weights is not None
        self._expansion: Expansion | None = None
        if self.schema.encoder:
            vars(self).update(vars(self.viewed(TermExpansion(self.schema.encoder), self.schema)))

    def viewed(self, expansion: Expansion, schema: Schema) -> "HeldRows":
        view = copy.copy(self)
        vars(view).update(expansion.facts(self, schema), _expansion=expansion)
        return view

    def read(self, start: int, stop: int) -> Chunk:
        rows = self._chunk.slice(start, stop)
        if self._expansion is None:
            return rows
        return replace(self._expansion(rows.values), y=rows.y, weights=rows.weights, start=start)

    def cuts(self, max_bytes: int, max_rows: int) -> list[int]:
        step = max(min(max_rows, max_bytes * self.n_rows // self.nbytes), 1)
        return [*range(0, self.n_rows, step), self.n_rows]

"""From coded rows to features, a chunk at a time. Expanded rows are never stored."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ..._core.encoding import OPERATIONS, SLOT, Slots
from ..chunk import Array, Chunk
from ..raw.pieces import side_by_side
from ..source import Schema, Source
from .encoder import CYCLES, GAP, NUMBERED, OTHER, YEAR, Column, Encoder, Term

SLOT_OPERATIONS = {code: name for name, code in OPERATIONS.items()}
DENSE_FEATURES_PER_SLOT = 3  # up to here, dense rows are about as small as CSR, and quicker


class Expansion(ABC):
    """A function of coded rows. It must pickle, and threads call it side by side."""

    n_features: int
    sparse: bool
    values_per_row: int  # at most
    dtype: np.dtype[Any]  # of the values

    @abstractmethod
    def __call__(self, coded: Array) -> Chunk:
        """The features of these rows, which are a C-contiguous matrix of float64."""

    def of_parts(self, parts: Sequence[Array], n_rows: int) -> Chunk:
        """The features of coded rows that are given as vectors and matrices, side by side."""
        return self(side_by_side(parts, n_rows))

    def facts(self, source: Source, schema: Schema) -> dict[str, Any]:
        """The attributes that a source has under this expansion."""
        row_bytes = self.values_per_row * (self.dtype.itemsize + 4 * self.sparse)
        row_bytes += 8 * (self.sparse + source.has_target * source.n_targets + source.has_weights)
        sizes = {"n_values": source.n_rows * self.values_per_row, "nbytes": source.n_rows * row_bytes}
        return {"schema": schema, "sparse": self.sparse, **sizes}


class CodedRows(Expansion):
    """The coded rows themselves, with NaN for gaps."""

    sparse, dtype = False, np.dtype(float)

    def __init__(self, encoder: Encoder):
        self.n_features = self.values_per_row = encoder.places[-1]

    def __call__(self, coded: Array) -> Chunk:
        return Chunk.dense(coded)


class TermExpansion(Expansion):
    """The features that an encoder's terms describe."""

    def __init__(self, encoder: Encoder, dtype: Any = float):
        self._encoder, self.dtype = encoder, np.dtype(dtype)
        self.n_features, n_slots = encoder.n_features, self._slots.n_slots
        self.sparse = not encoder.is_compact and self.n_features > max(DENSE_FEATURES_PER_SLOT * n_slots, 32)
        self.values_per_row = n_slots if self.sparse else self.n_features

    def __reduce__(self) -> tuple[Any, ...]:
        return TermExpansion, (self._encoder, self.dtype)

    def __call__(self, coded: Array) -> Chunk:
        return self.of_parts([coded], len(coded))

    def of_parts(self, parts: Sequence[Array], n_rows: int) -> Chunk:
        size = n_rows * self.values_per_row
        values = np.empty(size, self.dtype)
        if not self.sparse:
            self._slots.dense(parts, values := values.reshape(-1, self.n_features))
            return Chunk(values, None, None, self.n_features)
        indices, indptr = np.empty(size, np.int32), np.empty(n_rows + 1, np.int64)
        size = self._slots.sparse(parts, values, indices, indptr)
        return Chunk(values[:size], indices[:size], indptr, self.n_features)

    @cached_property
    def _slots(self) -> Slots:
        if Slots not in self._encoder.cache:
            sizes = self._encoder.places[-1], self._encoder.n_features
            self._encoder.cache[Slots] = Slots(*slot_tables(self._encoder), *sizes)
        return self._encoder.cache[Slots]


def slot_tables(encoder: Encoder) -> tuple[Array, Array, Array]:
    """The slots, and their tables of features and of values, as `Slots` describes them."""
    parts: dict[tuple[int, str], list[tuple[Term, int]]] = defaultdict(list)  # terms and their first features
    feature = 0
    for term in encoder.terms:
        parts[term.column, "level" if term.part == "shared" else term.part].append((term, feature))
        feature += term.count
    slots: list[tuple[Any, ...]] = []
    tables, n_entries = [(np.zeros(1, np.int32), np.zeros(1))], 1
    for (j, part), terms in parts.items():
        column, place, (term, feature) = encoder.columns[j], encoder.places[j], terms[0]
        if part == "value":
            fills = enumerate(column.fills[term.first : term.first + term.count])
            slots += [("number", place + term.first + k, feature + k, 0, 0, 0, 1, fill) for k, fill in fills]
        elif part == "trend":
            slots.append(("number", place, feature, 0, 0, column.fills[0], 1 / YEAR, 0))
        elif part == "gap":
            slots.append(("gap", place, feature, 0, 0, 0, 1, 0))
        else:
            origin, features, values = _table(column, part, terms)
            by_key = "code" if column.n_codes else "day"
            operation = by_key if part in ("level", "effect", "key") else term.meaning
            slots.append((operation, place, 0, len(values) - 1, n_entries, origin, 1, 0))
            tables.append((features, values))
            n_entries += len(values)
    features, values = map(np.concatenate, zip(*tables, strict=True))
    records = np.array([(OPERATIONS[operation], *rest) for operation, *rest in slots], SLOT)
    return records, features, values


def _table(column: Column, part: str, terms: list[tuple[Term, int]]) -> tuple[int, Array, Array]:
    """A slot's lookup table: its first key, and each key's feature and value. The last is for other keys."""
    (term, feature), *_ = terms
    if part != term.meaning:
        size = NUMBERED[term.meaning]
        values = np.append(np.arange(1.0, size + 1), GAP if part.endswith(" code") else (size + 1) / 2)
        return 0, np.full(size + 1, feature, np.int32), values
    by_day = part in ("day", "effect", "key") and column.days
    keys = np.array(column.days) if by_day else np.arange(CYCLES.get(part, column.n_codes))
    origin = int(keys.min())
    if part in ("effect", "key"):
        known = term.values or range(len(keys) + bool(by_day))
        effects = known[: -1 if by_day else None]
        values = np.full(keys.max() - origin + 2, known[-1 if by_day else OTHER], float)
        values[keys[: len(effects)] - origin] = effects
        return origin, np.full(len(values), feature, np.int32), values
    features = np.full(keys.max() - origin + 2, -1, np.int32)
    for term, feature in terms:
        own = keys[term.first : None if term.part == "shared" else term.first + term.count]
        features[own - origin] = feature + np.arange(len(own)) % term.count
    if part == "level" and features[GAP] < 0:
        features[GAP] = features[OTHER]
    return origin, np.maximum(features, 0), (features >= 0).astype(float)

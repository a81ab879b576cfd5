"""The pass that scores models, many at a time."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from .._core.evaluation import HEAD, TOTALS, evaluate
from ..data.chunk import Array, Chunk, concatenate
from ..features.mapping import FeatureMap
from ..passes.jobs import MapReduceJob, Selection, selected
from ..plan import memory
from ..system.aligned import aligned_zeros
from .interleaving import interleave, separate

BLOCK_BYTES = 4096
FEWEST_EXACT_TARGETS = 6  # from here, matrix products in float64 gain more than kernel values in float32


@dataclass(frozen=True)
class Query:
    """One model to score, in stored units. The training loop joins waiting queries into one Evaluation."""

    features: FeatureMap
    selection: Selection | None
    settings: dict[str, float]  # fields of HEAD
    coef: Array
    width_coef: Array | None = None
    probe: Array | None = None  # a row's cutoff is 1 + p^4 times as large, for its product p with this
    wants_slopes: bool = True
    wants_soft_slope: bool = False
    wants_row_sum: bool = False
    most_edges: int = 0
    row_cost: float = 0.0
    rough: bool = False  # whether kernel values in float32 will do
    target: int = 0  # its number, if the rows have several
    interleaves: bool = False  # whether the rows are sparse, and repay putting several vectors in one table


@dataclass
class Edges:
    """The active set: rows near the tube's edge, with their residuals, widths and duals in the pass."""

    rows: Chunk
    facts: Array  # of dtype EDGE
    reach: float = 1.0  # the share of the cutoff within which no row was left out

    @staticmethod
    def nearest(parts: Sequence["Edges"], count: int) -> "Edges":
        facts = np.concatenate([part.facts for part in parts])
        edges = Edges(concatenate([part.rows for part in parts]), facts, min(part.reach for part in parts))
        chosen, reach = _nearest(facts, count)
        return (
            edges
            if chosen is None
            else Edges(edges.rows.take(chosen), facts[chosen], min(reach, edges.reach))
        )

    def distinct(self) -> tuple["Edges", Array]:
        """Equal rows as one with all their weight, and each row's place among those."""
        order = np.argsort(self.facts["residual"])
        residuals = self.facts["residual"][order]
        repeats = 1 + np.flatnonzero(residuals[1:] == residuals[:-1])
        if not len(repeats):
            return self, np.arange(len(order))
        these, before = (self.rows.take(order[each]).matrix() for each in (repeats, repeats - 1))
        new, leaders = np.ones(len(order), bool), np.empty_like(order)
        new[repeats] = (these != before).sum(axis=1) > 0
        leaders[order] = order[new][np.cumsum(new) - 1]
        chosen, places = np.unique(leaders, return_inverse=True)
        facts = self.facts[chosen]
        for name in ("weight", "dual", "dual_l1"):
            facts[name] = np.bincount(places, self.facts[name])
        return Edges(self.rows.take(chosen), facts, self.reach), places


@dataclass
class Answer:
    totals: dict[str, float]  # fields of TOTALS
    slope: Array | None
    width_slope: Array | None
    soft_slope: Array | None
    row_sum: Array | None
    edges: Edges | None


@dataclass
class _Sums:
    totals: Array
    slopes: Array | None
    soft_slopes: Array
    edges: dict[int, list[Edges]] = field(default_factory=dict)


class Evaluation(MapReduceJob):
    """Queries on the same features. Each row is read once, and its features are computed once."""

    def __init__(self, queries: Sequence[Query]):
        self._features = queries[0].features
        self._selections = list(dict.fromkeys(query.selection for query in queries if query.selection))
        self._most_edges = [query.most_edges for query in queries]
        self._wants_slopes = any(query.wants_slopes for query in queries)
        few_targets = len({query.target for query in queries}) < FEWEST_EXACT_TARGETS
        self._rough = few_targets and all(query.rough for query in queries)
        self.row_cost = queries[0].row_cost * (1 + len(queries)) / 2
        vectors: list[Array] = []
        heads: list[dict[str, float]] = []

        def add_vector(vector: Array | None) -> int:
            if vector is None:
                return -1
            vectors.append(vector)
            return len(vectors) - 1

        self._n_soft = 0
        for query in queries:
            places = {
                "vector": add_vector(query.coef),
                "width_vector": add_vector(query.width_coef),
                "probe_vector": add_vector(query.probe),
                "soft_vector": self._n_soft if query.wants_soft_slope else -1,
                "selection": self._selections.index(query.selection) if query.selection else -1,
                "target": query.target,
            }
            heads.append(query.settings | places)
            self._n_soft += query.wants_soft_slope
        # The weighted sum of the rows is the slope of a squared loss whose residuals are all one.
        sum_vectors: dict[float, int] = {}
        for query, head in zip(queries, heads[:], strict=True):
            if query.wants_row_sum and head["selection"] not in sum_vectors:
                sum_vectors[head["selection"]] = vector = add_vector(np.zeros_like(query.coef))
                absent = dict.fromkeys(["width_vector", "probe_vector", "soft_vector"], -1)
                ones = {"curvature": 1, "smoothing": 1, "intercept": -1}
                heads.append({**absent, **ones, "vector": vector, "selection": head["selection"]})
        self._sum_vectors = [sum_vectors.get(head["selection"], -1) for head in heads]
        names = HEAD.names or ()
        self._heads = np.array([tuple(head.get(name, 0) for name in names) for head in heads], HEAD)
        self._n_vectors, self._interleaved = len(vectors), len(vectors) > 1 and queries[0].interleaves
        if self._interleaved:
            self._coefs = interleave(vectors)
        else:
            self._coefs = vectors[0][None] if len(vectors) == 1 else np.array(vectors)
        self.lane_bytes = self._coefs.nbytes * self._wants_slopes + vectors[0].nbytes * self._n_soft
        if kernel := self._features.kernel:
            self.lane_bytes += memory.expansion_bytes(kernel.landmarks.n_rows, kernel.landmarks.n_features)
        if queries[-1].target:  # each call also holds its own copy of the vectors, and a block's products
            self.lane_bytes += self._coefs.nbytes + BLOCK_BYTES * len(vectors)
        self._lane_edges = self._most_edges

    def for_lanes(self, count: int) -> "Evaluation":
        """Each lane may keep three times its share of the rows near the edge."""
        job = copy.copy(self)
        job._lane_edges = [min(most, 3 * most // count + 64) for most in self._most_edges]
        return job

    def start(self) -> _Sums:
        totals = np.zeros(len(self._heads), TOTALS)
        totals["least_width"] = np.inf
        slopes = aligned_zeros(self._coefs.shape) if self._wants_slopes else None
        return _Sums(totals, slopes, np.zeros((self._n_soft, self._coefs.shape[1])))

    def add(self, sums: _Sums, chunk: Chunk) -> None:
        weights = np.array([selected(chunk, each).weights for each in self._selections], float, ndmin=2)
        rows = self._features.rows(chunk.as_sparse() if self._interleaved else chunk, self._rough)
        found = evaluate(rows, self._heads, self._coefs, weights, sums.totals, sums.slopes, sums.soft_slopes)
        if not len(found):
            return
        chunk, heads = chunk if chunk.n_targets == 1 else replace(chunk, y=None), found["head"].copy()
        for head in np.flatnonzero(self._heads["cutoff"]).tolist():
            facts, most = found[heads == head], self._lane_edges[head]
            chosen, reach = _nearest(facts, most)
            facts = facts if chosen is None else facts[chosen]
            parts = sums.edges.setdefault(head, [])
            parts.append(Edges(chunk.take(facts["row"]), facts, reach))
            if sum(len(part.facts) for part in parts) > 1.5 * most:
                parts[:] = [Edges.nearest(parts, most)]

    def merge(self, results: Sequence[_Sums]) -> _Sums:
        total = results[0]
        for sums in results[1:]:
            least = np.minimum(total.totals["least_width"], sums.totals["least_width"])
            total.totals.view(float)[...] += sums.totals.view(float)
            total.totals["least_width"] = least
            total.soft_slopes += sums.soft_slopes
            if total.slopes is not None:
                total.slopes += sums.slopes
            for head, parts in sums.edges.items():
                total.edges.setdefault(head, []).extend(parts)
        for head, parts in total.edges.items():
            parts[:] = [Edges.nearest(parts, self._most_edges[head])]
        return total

    def slopes(self, sums: _Sums) -> Array:
        """A row for each of the queries' vectors."""
        assert sums.slopes is not None
        if not self._interleaved:
            return sums.slopes
        slopes = np.empty((self._n_vectors, self._coefs.shape[1]))
        separate(sums.slopes, list(slopes))
        return slopes

    def answers(self, sums: _Sums) -> list[Answer]:
        def pick(vectors: Array | None, number: int) -> Array | None:
            return None if vectors is None or number < 0 else vectors[number]

        slopes = None if sums.slopes is None else self.slopes(sums)
        return [
            Answer(
                dict(zip(TOTALS.names or (), sums.totals[number].item(), strict=True)),
                pick(slopes, head["vector"]),
                pick(slopes, head["width_vector"]),
                pick(sums.soft_slopes, head["soft_vector"]),
                pick(slopes, self._sum_vectors[number]),
                sums.edges.get(number, [None])[0],
            )
            for number, head in enumerate(self._heads[: len(self._most_edges)])
        ]


def _nearest(facts: Array, count: int) -> tuple[Array | None, float]:
    """The positions of the nearest rows, or None for all, and the distance of the first one left out."""
    if len(facts) <= count:
        return None, 1.0
    order = np.argpartition(facts["distance"], count)
    return np.sort(order[:count]), max(float(facts["distance"][order[count]]), 0.0)

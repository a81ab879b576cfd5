"""The pass that sums a Gram matrix over some of the rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import iadd

import numpy as np

from .._core.gram import add_gram
from ..data.chunk import Array, Chunk, concatenate
from ..linalg import add_products, by_rows, product, whiten
from ..passes.jobs import MapReduceJob, Selection, selected
from ..plan.memory import square_bytes
from .mapping import FeatureMap

GRAM_RUNS = 4096  # a subset is this many runs of rows: enough to be mixed, few enough to read quickly
SHARED_BATCH_ROWS, STAGED_ROWS = 512, 256


@dataclass(eq=False)
class GramJob(MapReduceJob):
    """Gives the upper triangle of the sum of s z z' over some rows, where z = ((x, y) - origin, 1).

    Several targets get further columns instead, as `add_gram` describes.
    """

    features: FeatureMap
    selection: Selection | None
    runs: Array  # (start, stop), in order
    origin: Array
    whitener: Array | None
    sparse: bool
    row_cost: float = 0.0
    sharing_threads: int = 1  # if more than one, a single lane gathers rows, and these threads sum them
    n_targets: int = 1

    def __post_init__(self) -> None:
        self.size = len(self.origin) - self.n_targets + 2
        self._n_further = self.n_targets * (self.n_targets > 1)
        own = square_bytes(self.size - 1) + 8 * self._n_further * (self.size + STAGED_ROWS)
        self.lane_bytes = own if self.sharing_threads == 1 else 1e18  # one lane

    def start(self) -> tuple[Array, list[Chunk]]:
        """The sum, and the rows that wait to join it."""
        return np.zeros((self.size, self.size + self._n_further)), []

    def add(self, sums: tuple[Array, list[Chunk]], chunk: Chunk) -> None:
        if not len(runs := runs_within(self.runs, chunk)):
            return
        chunk = selected(chunk.as_sparse() if self.sparse else chunk, self.selection)
        if self.sharing_threads == 1:
            return add_gram(self.features.rows(chunk), runs, self.origin, sums[0], self.whitener, self.sparse)
        numbers = np.concatenate([np.arange(*run) for run in runs])
        for start in range(0, len(numbers), SHARED_BATCH_ROWS):
            sums[1].append(chunk.take(numbers[start : start + SHARED_BATCH_ROWS]))
            if sum(part.n_rows for part in sums[1]) >= SHARED_BATCH_ROWS:
                self.finish(sums)

    def finish(self, sums: tuple[Array, list[Chunk]]) -> Array:
        upper, waiting = sums
        if waiting:
            rows = concatenate(waiting)
            terms = np.empty((rows.n_rows, len(upper)))
            d = self.size - 2
            terms[:, -2], terms[:, -1] = 0 if self._n_further else rows.y - self.origin[d], 1

            def fill(run: slice) -> None:
                part = rows.slice(run.start, run.stop)
                terms[run, :-2] = self.features.rows(part).dense()
                terms[run, :-2] -= self.origin[:d]
                terms[run] *= np.sqrt(part.row_weights())[:, None]
                if self.whitener is not None:
                    whiten(terms[run, :-2], self.whitener)

            by_rows(fill, 0, rows.n_rows, self.sharing_threads)
            add_products(terms, upper[:, : self.size], self.sharing_threads)
            if self._n_further:
                targets = (rows.y - self.origin[d:]) * np.sqrt(rows.row_weights())[:, None]
                upper[:, self.size :] += product(terms.T, targets, self.sharing_threads)
                upper[d, self.size :] += np.einsum("ij,ij->j", targets, targets)
            waiting.clear()
        return upper

    def merge(self, results: Sequence[Array]) -> Array:
        return reduce(iadd, results)  # in place, for there is no room for another square


def runs_within(runs: Array, chunk: Chunk) -> Array:
    """The chunk's part of these ordered runs, counted from its first row."""
    first = np.searchsorted(runs[:, 1], chunk.start, side="right")
    last = np.searchsorted(runs[:, 0], chunk.start + chunk.n_rows)
    return np.minimum(np.maximum(runs[first:last] - chunk.start, 0), chunk.n_rows)


def stratified_runs(n_rows: int, count: int, seed: int, also: Array | None = None) -> Array:
    """About `count` rows, as one run at a random place in each of many equal strata, and these `also`."""
    if count >= n_rows:
        return np.array([[0, n_rows]])
    length = max(count // GRAM_RUNS, 1)
    n_runs = count // length
    strata = np.arange(n_runs + 1) * n_rows // n_runs
    starts = strata[:-1] + np.random.default_rng(seed).integers(np.diff(strata) - length + 1)
    runs = np.column_stack([starts, starts + length])
    if also is None:
        return runs
    also = also[np.searchsorted(runs.ravel(), also, side="right") % 2 == 0]
    return np.sort(np.vstack([runs, also[:, None] + [0, 1]]), axis=0)

"""The rows' side of DCD over all rows: their dual values, and sweeps over them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from ..._core.dcd import BUNDLE_SIZE, RECORD, UNMEASURED, Descent, Function, list_rows, sweep
from ..._core.rows import Rows, Window
from ...data.chunk import Array, Chunk
from ...data.storage.scratch import RowState
from ...objective import smoothed_duals
from ...passes.jobs import Broadcast, MapReduceJob, ShardJob, WindowJob, selected
from ...plan import costs
from ...system.aligned import aligned_empty
from ..problem import Problem
from .team import Lanes

# After a full sweep come a few over the rows near the edge, which are the slow ones to converge.
SHRUNK_SWEEPS, SHRINK_FACTOR = 6, 1.5
SUMS = ("gain", "dual", "dual_l1")  # over the rows: the duals' constant terms, the duals, and their sizes


class Sweeper(Broadcast):
    """Holds the rows' duals. `inverses` and `mean_steps` are those of `_core.dcd.Function`."""

    def __init__(self, problem: Problem, inverses: Sequence[Array], mean_steps: Array, memory: float):
        design, scaling = problem.design, problem.design.scaling
        self._features, self.selection, self.mean = design.features, design.selection, design.stored_mean
        self._y_centre, self._y_scale, self._y_mean = scaling.y_centre, scaling.y_scale, design.y_mean
        self.loss, self.seed, self._memory = problem.loss, design.seed, memory
        self._inverses, self._mean_steps, self._target = inverses, mean_steps, design.number
        self._functions: list[Function] = []
        self.table: Array | None = None  # for a bundle that this fit leads
        self.lanes = Lanes(problem, inverses[0]) if len(inverses) == 1 else None

    def open(
        self,
        coefs: Sequence[Array],
        n_rows: int,
        position: Callable[[int], int] = int,
        records: Array | None = None,
    ) -> None:
        """Start with these records, or with no dual values. Sweeps change `coefs` in place."""
        self.coefs, self._position = coefs, position
        self.records = RowState((len(coefs), n_rows), RECORD, self._memory, records)
        self._functions = [
            Function(0.0, step, coef, inverse, self.mean)
            for step, coef, inverse in zip(self._mean_steps, coefs, self._inverses, strict=False)
        ]
        if len(coefs) == 1:
            self._functions.append(Function(0.0, self._mean_steps[1]))

    @contextmanager
    def entered(self, chunk: Chunk) -> Iterator[Array]:
        """The prediction's records of rows that are about to have their first sweep, filled in."""
        y = chunk.with_targets([self._target]).y
        assert y is not None
        with self.records.window([self._position(chunk.start)], [chunk.n_rows]) as (held, (start,)):
            records = held[:, start : start + chunk.n_rows]
            records[0]["base"] = (y - self._y_centre) / self._y_scale - self._y_mean
            records[0]["weight"] = selected(chunk, self.selection).row_weights()
            records["norm"] = UNMEASURED
            yield records[0]

    def enter(self, chunk: Chunk, inherited: bool = False) -> float:
        """Returns the rows' gain, which only inherited duals have."""
        with self.entered(chunk) as records:
            if not inherited:
                return 0.0
            squares, stiffness = records["square_dual"], self.loss.curvature * records["weight"]
            cost = squares @ (squares / np.maximum(stiffness, 1e-300)) / 2
            return float((records["dual"] + squares) @ records["base"] - cost)

    def lanes_for(self, window: Sequence[Chunk], most: float) -> int:
        """How many threads should share a sweep. Each needs a copy of the coefficients."""
        if self.lanes is None or not all(chunk.sparse for chunk in window):
            return 1
        n_values = sum(len(chunk.values) for chunk in window)
        return costs.sweep_lanes(n_values, len(self.mean), min(most, self._memory / self.mean.nbytes))

    def rows(self, chunk: Chunk) -> Rows:
        return Rows(self._features.shifted(chunk))

    @contextmanager
    def descent(
        self, chunks: Sequence[Chunk], mean_values: Array, shrink: float
    ) -> Iterator[tuple[Descent, list[int]]]:
        """Also where each chunk's records begin. At the end it updates `mean_values`."""
        (function, width), loss = self._functions, self.loss
        function.mean_value, width.mean_value = mean_values
        starts, counts = [self._position(chunk.start) for chunk in chunks], [chunk.n_rows for chunk in chunks]
        with self.records.window(starts, counts) as (held, places):
            for each, records in zip(self._functions, held, strict=False):
                each.attach(records)
            shrink = min(shrink, np.finfo(float).max)  # the compiled loops assume finite numbers
            yield Descent(function, width, loss.curvature, loss.above, loss.below, shrink), places
            for each in self._functions:
                each.attach(np.zeros(1, RECORD))  # let go of the copy
        mean_values[:] = function.mean_value, width.mean_value


def hand_over_tables(bundles: Sequence[Sequence[Sweeper]]) -> None:
    """Give the last sweep's tables to the first fits of the new bundles, since fresh pages are slow."""
    tables = [each.table for bundle in bundles for each in bundle if each.table is not None]
    for bundle in bundles:
        for each in bundle:
            each.table = tables.pop() if tables and each is bundle[0] and len(bundle) > 1 else None


def sweep_window(
    chunks: Sequence[Chunk],
    fits: Sequence[tuple[Sweeper, Array, float]],
    number: int,
    n_lanes: int,
    threads: int,
) -> list[dict[str, float]]:
    """Sweep for one fit or a bundle: each a sweeper, its mean values, which are updated, and its `shrink`.

    Gives each one's changes in SUMS, its slack, `rows`, its next `shrink`, and `most_lanes` if that falls.
    """
    first = fits[0][0]
    with ExitStack() as exits:
        descents, (places, *_) = zip(
            *(exits.enter_context(each.descent(chunks, means, shrink)) for each, means, shrink in fits),
            strict=True,
        )
        placed = (replace(chunk, start=place) for chunk, place in zip(chunks, places, strict=True))
        window = Window([first.rows(chunk) for chunk in placed])
        weighted = first.selection is not None or any(chunk.weights is not None for chunk in chunks)
        order = list_rows(window, descents[0] if weighted else None)
        limits: dict[str, Any] = {
            "seed": first.seed + chunks[0].start + (number << 40),
            "n_sweeps": 1 + SHRUNK_SWEEPS,
            "most_visits": len(order) + sum(chunk.n_rows for chunk in chunks),
            "shrink_factor": SHRINK_FACTOR,
        }
        if first.lanes and n_lanes > 1 and len(order):
            results = [first.lanes.sweep(descents[0], window, order, n_lanes, threads, **limits)]
        else:
            if len(fits) > 1 and first.table is None:
                first.table = aligned_empty((len(first.mean), 2 * BUNDLE_SIZE))
            results = sweep(descents, window, window, order, first.table, **limits)
    return [
        done | {"shrink": SHRINK_FACTOR * done["violation"] if len(order) else shrink, "rows": len(order)}
        for done, (*_, shrink) in zip(results, fits, strict=True)
    ]


class Seeding(MapReduceJob):
    """Gives each row the dual values that smoothed hinges have at the sweeper's model.

    Its result is the sum of the centred rows times each function's duals, and SUMS.
    """

    def __init__(self, sweeper: Sweeper, mean_values: Array, smoothing: float, row_cost: float):
        self._sweeper = sweeper
        self._mean_values = mean_values
        self._smoothing = smoothing
        self.row_cost = 2 * row_cost
        self._coefs = np.array(sweeper.coefs)
        self._offsets, self.lane_bytes = self._coefs @ sweeper.mean, self._coefs.nbytes

    def start(self) -> tuple[Array, Array, Array]:
        return np.zeros(self._coefs.shape), np.zeros(len(self._coefs)), np.zeros(len(SUMS))

    def add(self, sums: tuple[Array, Array, Array], chunk: Chunk) -> None:
        with self._sweeper.entered(chunk) as records:
            self._seed(sums, self._sweeper.rows(chunk), records)

    def _seed(self, sums: tuple[Array, Array, Array], rows: Rows, records: Array) -> None:
        (row_sums, factor_sums, totals), loss = sums, self._sweeper.loss
        prediction, *width = rows.times(self._coefs) - self._offsets[:, None]
        centred = records["base"] - prediction
        mean_prediction, mean_width = self._mean_values
        margins, caps = loss.hinges(centred - mean_prediction, mean_width + sum(width), records["weight"])
        above, below = smoothed_duals(margins, caps, self._smoothing).reshape(2, -1)
        records["dual"] = duals = above - below
        records["square_dual"] = squares = loss.curvature * records["weight"] * centred
        factors = duals + squares, np.abs(duals)
        for number, row_sum in enumerate(row_sums):
            rows.weighted_sum(factors[number], row_sum)
            factor_sums[number] += factors[number].sum()
        totals += factors[0] @ records["base"] - squares @ centred / 2, duals.sum(), factors[1].sum()

    def finish(self, sums: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        row_sums, factor_sums, totals = sums
        row_sums -= np.outer(factor_sums, self._sweeper.mean)
        return row_sums, totals


@dataclass(frozen=True)
class Share:
    """All that some shards' dual values add to the model, as they now stand.

    It is a total and not an increment, so it stays right if a shard loses its duals or sweeps twice.
    """

    coefs: Array
    sums: Array
    slack: float = 0.0  # of the last sweep

    def __add__(self, other: "Share") -> "Share":
        return Share(self.coefs + other.coefs, self.sums + other.sums, self.slack + other.slack)


class ShardSweeper(Sweeper, WindowJob):
    """One shard's side of CoCoA+ (Ma et al. 2015).

    Its steps move its copy of the model as if every shard took them too, so all their steps may be added.
    """

    def __init__(self, problem: Problem, inverses: Sequence[Array], mean_steps: Array, memory: float):
        columns, n_shards = problem.design.columns, problem.design.shape.n_shards
        assert columns is not None
        # A rare column is in no more shards than rows.
        self._sharers = np.clip(np.ceil(columns.density * problem.design.n_rows), 1, n_shards)
        super().__init__(problem, [self._sharers * each for each in inverses], n_shards * mean_steps, memory)
        self._sweeps, self._shrink, self._most_lanes = 0, np.inf, np.inf

    def begin(self, coefs: Array, mean_values: Array, n_rows: int, position: Callable[[int], int]) -> None:
        if not self._sweeps:
            self.open(list(np.empty_like(coefs)), n_rows, position)
            self._share = Share(np.zeros_like(coefs), np.zeros(len(SUMS)))
        for own, coef in zip(self.coefs, coefs, strict=True):
            own[:] = coef
        self._mean_values, self._done = mean_values.copy(), np.zeros(len(SUMS) + 1)

    def tasks(self, window: Sequence[Chunk]) -> list[Callable[[], None]]:
        return self.shared_tasks([self], window, 1)

    @classmethod
    def shared_tasks(
        cls, jobs: Sequence[Self], window: Sequence[Chunk], threads: int
    ) -> list[Callable[[], None]]:
        return [partial(job._sweep_window, window, threads / len(jobs), threads) for job in jobs]

    def end(self, coefs: Array) -> Share:
        total = np.empty_like(coefs)  # a new one, as the last may still be on its way
        for own, coef, before, after in zip(self.coefs, coefs, self._share.coefs, total, strict=True):
            own -= coef
            own /= self._sharers
            np.add(before, own, out=after)
        self._share = Share(total, self._share.sums + self._done[:-1])
        self._sweeps += 1
        return replace(self._share, slack=self._done[-1])

    def seeded(self, row_sums: Array, sums: Array) -> None:
        """With a Seeding's result."""
        self._share, self._sweeps = Share(row_sums * self._inverses / self._sharers, sums), 1

    def _sweep_window(self, window: Sequence[Chunk], own_threads: float, threads: int) -> None:
        for chunk in () if self._sweeps else window:
            self.enter(chunk)
        n_lanes = self.lanes_for(window, min(own_threads, self._most_lanes))
        (done,) = sweep_window(
            window, [(self, self._mean_values, self._shrink)], self._sweeps, n_lanes, threads
        )
        self._shrink, self._most_lanes = done["shrink"], done.get("most_lanes", self._most_lanes)
        self._done += [done[name] for name in (*SUMS, "slack")]


@dataclass(frozen=True, eq=False)
class ShardSweep(ShardJob):
    """Every shard sweeps its rows, starting from this model."""

    sweeper: ShardSweeper
    coefs: Array
    mean_values: Array

    def start(self, n_rows: int, position: Callable[[int], int]) -> ShardSweeper:
        self.sweeper.begin(self.coefs, self.mean_values, n_rows, position)
        return self.sweeper

    def finish(self, result: None) -> Share:
        return self.sweeper.end(self.coefs)


@dataclass(frozen=True, eq=False)
class ShardSeeding(ShardJob):
    """Every shard gives its rows the dual values of this model."""

    sweeper: ShardSweeper
    coefs: Array
    mean_values: Array
    smoothing: float
    row_cost: float

    def start(self, n_rows: int, position: Callable[[int], int]) -> Seeding:
        self.sweeper.begin(self.coefs, self.mean_values, n_rows, position)
        return Seeding(self.sweeper, self.mean_values, self.smoothing, self.row_cost)

    def finish(self, result: tuple[Array, Array]) -> tuple[Array, Array]:
        self.sweeper.seeded(*result)
        return result

"""The digest of rows too wide for a Gram matrix: a model that is corrected for each full buffer.

The correction minimises the buffer's loss plus an approximation to that of all earlier rows, in three parts:
antithetic pairs at the reservoir's inputs; a diagonal penalty, curvature * scatter, on each column; and an
anchor, which penalises a mean change of prediction that differs between the reservoir and all earlier rows.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from ..data import Chunk, Schema
from ..data.chunk import concatenate
from ..features.mapping import FeatureMap
from ..features.moments import Moments, MomentSums
from ..features.statistics import MomentsJob
from ..fit.data_statistics import DataStatistics, gather_statistics
from ..fit.loop import solve
from ..fit.prepare import Prepared, make_design, prepare
from ..fit.settings import FitSettings
from ..fit.units import assemble
from ..model.model import Linear, Model
from ..model.training_statistics import TrainingStatistics
from ..objective import best_shift
from ..passes.local import Passes
from ..plan.planner import SolverSettings, plan_solver
from ..solvers.state import SolverState
from ..system.resources import Resources
from .amended import AnchoredProblem
from .digest import SOLVER_SAMPLE_ROWS, Digest, head, passes_over, with_total_weight
from .held import fit_buffer
from .stand_ins import antithetic_pairs, synthetic_rows
from .suitability import is_scattered
from .wide_tracker import WideTracker

BUFFER_SHARE = 1 / 32  # of the memory
KEPT_SHARE = 1 / 4  # of a buffer's rows
UPDATE_PASSES = 12
FIRST_SOLVED_ROWS = 2048  # from whose model the filter starts
FEWEST_CHOOSING_ROWS = 64
ANCHOR_STIFFNESS = 10  # as a multiple of the earlier rows' curvature


@dataclass(frozen=True, eq=False)
class WideDigest(Digest):
    @staticmethod
    def capacity(row_bytes: float, schema: Schema, settings: FitSettings, resources: Resources) -> int:
        return max(int(BUFFER_SHARE * resources.memory / row_bytes), 64)

    @classmethod
    def from_model(cls, fitted: Model, settings: FitSettings, resources: Resources) -> Self:
        statistics, seed = TrainingStatistics.read(fitted), settings.features.seed
        rows = synthetic_rows(fitted, statistics, KEPT_SHARE * BUFFER_SHARE * resources.memory / 2, seed)
        digest = cls(fitted.schema, statistics.columns, statistics.target, fitted.summary.rows, base=fitted)
        return replace(digest, reservoir=digest.reservoir.offered([rows], rows.n_rows, seed))

    def absorbed(
        self,
        chunks: Sequence[Chunk],
        moments: tuple[Moments, Moments],
        settings: FitSettings,
        resources: Resources,
    ) -> Self:
        new = self.counting(chunks, moments, settings, resources)
        with passes_over(chunks, resources) as passes:
            statistics = gather_statistics(passes, settings.features)
            settings = self._given(passes, statistics, new.n_rows, settings)
        model = new.corrected(self._correction(chunks, statistics, new, settings, resources))
        if settings.losses[0].learns_epsilon and settings.level:
            # The pairs reproduce the old epsilon, so take it as a quantile of the reservoir's real residuals.
            rows = new.sample_rows()
            sizes = np.abs(rows.y - model.predict_chunk(rows))
            epsilon = best_shift(sizes, rows.row_weights(), (1 - settings.level) * new.target.weight)
            band = replace(model.band, below=Linear(None, epsilon), above=Linear(None, epsilon))
            model = replace(model, band=band, summary=replace(model.summary, epsilon=epsilon))
        return replace(new, base=model)

    def counting(
        self,
        chunks: Sequence[Chunk],
        moments: tuple[Moments, Moments],
        settings: FitSettings,
        resources: Resources,
    ) -> Self:
        """With these rows in all but the base."""
        row_bytes = sum(chunk.nbytes for chunk in chunks) / sum(chunk.n_rows for chunk in chunks)
        size = KEPT_SHARE * self.capacity(row_bytes, self.schema, settings, resources)
        return self.with_rows(chunks, moments, int(size), settings.features.seed)

    def model(self, settings: FitSettings, resources: Resources) -> Model:
        assert self.base is not None
        return self._statistics(self.base).attached_to(self.base)

    def filtered(self, chunks: Sequence[Chunk], settings: FitSettings, resources: Resources) -> Model | None:
        """The model with these rows by the filter and its refinement, if those suit them."""
        first, base, rest = chunks[0], self.base, chunks
        known: Digest | TrainingStatistics = self
        if base is None:
            sample = first.head(FIRST_SOLVED_ROWS)
            rest = [first.slice(sample.n_rows, first.n_rows), *chunks[1:]]
        else:
            sample = self.some_rows()
        if not (sample.row_weights().any() and is_scattered(sample)):
            return None
        if base is None:
            plain = replace(settings, skips_wild=False, solver=SolverSettings())
            base = fit_buffer(sample, self.schema, plain, resources)[0]
            known = TrainingStatistics.read(base)
        moments = known.columns, known.target
        tracker = WideTracker.start(base, moments, sample, settings, self.base is None, suitable=True)
        if all(tracker.add(chunk, settings) for chunk in rest) and tracker.refine(chunks, resources.threads):
            return tracker.model(settings)
        return None

    def _given(
        self, passes: Passes, statistics: DataStatistics, n_rows: int, settings: FitSettings
    ) -> FitSettings:
        """The first rows choose the strength and the mix. Each time that the rows pass a power of two the new
        ones may raise the strength. They cannot lower it, since in a sorted stream they show no signal."""
        if self.base is not None and (settings.strength or n_rows.bit_length() == self.n_rows.bit_length()):
            return settings.resumed(self.base)
        if self.base is not None and passes.n_rows < FEWEST_CHOOSING_ROWS:
            return settings.resumed(self.base)
        prepared = prepare(passes, statistics, settings.features, ExitStack())
        plan = plan_solver(passes.shape, settings.losses[0], SolverSettings(), passes.resources)
        choice = settings.choose(partial(prepared.evidence, prepared.designs[0], plan))
        return settings.given(choice) if self.base is None else settings.resumed(self.base, choice.strength)

    def _statistics(self, base: Model) -> TrainingStatistics:
        return TrainingStatistics.of(base, self.columns, self.target, self.reservoir.sample.rows, None)

    def _correction(
        self,
        chunks: Sequence[Chunk],
        batch: DataStatistics,
        new: Digest,
        settings: FitSettings,
        resources: Resources,
    ) -> Model:
        """The model of these rows' residuals y - base(x). `new` already counts the rows."""
        features, (columns, target) = FeatureMap.of(new.columns), batch.moments[0]
        scaling = features.scaling(settings.features.scale, new.columns, new.target)
        rows = [self.residuals(chunk) for chunk in chunks]
        sample = with_total_weight(self.residuals(head(batch.sample, SOLVER_SAMPLE_ROWS)), target.weight)
        anchor, seed = np.zeros(self.schema.n_features + 1), settings.features.seed
        if self.base is not None:
            statistics, loss = self._statistics(self.base), settings.losses[0]
            past = self.residuals(antithetic_pairs(self.sample_rows(), self.base, statistics, seed))
            some = past.head(SOLVER_SAMPLE_ROWS)
            rows, sample = [past, *rows], concatenate([with_total_weight(some, self.target.weight), sample])
            with passes_over([past], resources) as passes:
                seen = passes.run([MomentsJob(self.schema.n_features, None)])[0][0]
            # A hinge's expected curvature is its slope times the density of residuals at the kink, about
            # 0.3 / noise. Training residuals understate the noise, so the new rows' residuals bound it below.
            fresh = _target_moments(rows[1:])
            held_out = np.hypot(fresh.mean[0], fresh.variance[0] ** 0.5)
            noise = max(statistics.noise, held_out, 0.05 * scaling.y_scale)
            curvature = loss.curvature + 0.3 * (loss.above + loss.below) * scaling.y_scale / noise
            penalties = 1 + curvature * self.columns.scatter * scaling.multiplier**2
            scaling = replace(scaling, multiplier=scaling.multiplier / np.sqrt(penalties), y_centre=0.0)
            anchor[:-1] = (self.columns.mean - seen.mean) * scaling.multiplier
            anchor *= np.sqrt(ANCHOR_STIFFNESS * curvature * self.target.weight)
            columns = seen + columns
        shift = self.penalty_shift(self.columns, new.columns, settings.features.scale, scaling)
        with passes_over(rows, resources) as passes:
            design = make_design(passes, features, scaling, columns, _target_moments(rows), sample, seed)
            problems = [AnchoredProblem(design, loss, shift, anchor) for loss in settings.losses]
            states = [SolverState() for _ in problems]
            tol = settings.solver.tol * max(target.weight / new.target.weight, 1e-3)
            solve(passes, problems, states, SolverSettings("primal", tol, UPDATE_PASSES))
            return assemble(settings, self.schema, Prepared(passes, [design], features), problems, states)


def may_filter(chunks: Sequence[Chunk], settings: FitSettings) -> bool:
    return len(settings.losses) == 1 and all(chunk.sparse for chunk in chunks)


def _target_moments(chunks: Sequence[Chunk]) -> Moments:
    sums = MomentSums(1)
    for chunk in chunks:
        sums.add_target(chunk)
    return sums.moments()

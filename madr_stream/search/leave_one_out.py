"""The leave-one-out error from one fit: an estimate, and for a tube of fixed width a bound.

docs/tuning.md derives both. Rows are whitened by the curvature G of the objective's squares, so G is the
identity here. A row's share of the objective depends on two directions: its features z, and z - mean z.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from ..data.chunk import Array, Chunk
from ..errors import DataError
from ..features.mapping import FeatureMap
from ..features.scaling import Scaling
from ..fit.calibration import HoldOut
from ..fit.prepare import Prepared, make_design
from ..fit.screening import screen
from ..fit.settings import FitSettings
from ..fit.units import make_problem, warm_start
from ..model.metrics import unexplained_share
from ..model.model import Band, Model
from ..objective import smoothed_curvatures, smoothed_duals
from ..passes.jobs import MapReduceJob, selected
from ..passes.local import Passes
from ..plan import costs, memory
from ..plan.planner import SolverSettings, plan_solver
from ..solvers.design import dense_features
from ..solvers.evaluation import Evaluation
from ..solvers.preconditioner import GramPreconditioner
from ..solvers.problem import Problem

SMOOTHING = 0.5  # of the hinges for the estimate, in mean absolute residuals
_BLOCK_ROWS = 512


def leave_one_out(passes: Passes, model: Model, settings: FitSettings) -> dict[str, float | None]:
    """The figures for a model and the rows that it was trained on. Scaling and landmarks stay as fitted."""
    passes, problem, theta = _rebuild(passes, model, settings)
    design, summary = problem.design, model.summary
    size = np.average(np.abs(problem.on_sample(theta)[0]), weights=design.sample_weights)
    smoothing = SMOOTHING * float(size) + 1e-6 * (design.y_deviation or 1)
    preconditioner = GramPreconditioner.of(design, problem.variance_weight, problem.mean_weight)
    fit = _Fit(problem, theta, smoothing, preconditioner, preconditioner.row_whitener())
    evaluation = Evaluation([replace(problem.query(theta, smoothing), wants_row_sum=False)])
    sums, curvature = passes.run([evaluation, _HingeCurvature(fit)])
    (answer,) = evaluation.answers(sums)
    point = problem.point(theta, answer, smoothing, 0.0)

    reach = None
    if summary.objective is not None and summary.duality_gap is not None:
        objective = point.candidate.objective
        if abs(objective - summary.objective) > 1e-6 * objective + 1e-12 * problem.objective_at_zero:
            raise DataError(
                "leave-one-out needs the very rows and weights that the model was trained on, but these give "
                f"the objective {objective:.8g}, not {summary.objective:.8g}"
            )
        if not problem.loss.learns_epsilon:
            reach = np.sqrt(2 * max(objective - summary.objective * (1 - summary.duality_gap), 0))
    inverse = np.linalg.inv(np.eye(len(curvature)) + curvature)
    step = -inverse @ preconditioner.whiten(point.tangent.gradient[problem.function])
    errors = _Errors(fit, inverse, step, answer.totals["residual"] / design.weight, reach)
    means = passes.run([errors])[0] / design.weight
    rmse, mae, rmse_bound, mae_bound = (means ** [0.5, 1, 0.5, 1] * design.scaling.y_scale).tolist()
    return {
        "loo_rmse": rmse,
        "loo_mae": mae,
        "loo_r2": 1 - float(unexplained_share(rmse**2, design.target.variance[0])),
        "loo_rmse_bound": None if reach is None else rmse_bound,
        "loo_mae_bound": None if reach is None else mae_bound,
    }


def _rebuild(passes: Passes, model: Model, settings: FitSettings) -> tuple[Passes, Problem, Array]:
    """The rows and the problem of the model, with an exact Gram matrix, and the model in its units."""
    if passes.n_rows != (n_rows := model.summary.rows + model.summary.skipped):
        raise DataError(
            f"leave-one-out needs the {n_rows:,} rows that the model was trained on, "
            f"but there are {passes.n_rows:,}"
        )
    features, kernel, seed = model.features, model.features.kernel, settings.features.seed
    size = kernel.landmarks.n_rows if kernel else passes.n_features
    passes.resources.require(memory.leave_one_out_bytes(size), f"leave-one-out on {size:,} features")
    trained = HoldOut.for_fit(passes.n_rows, settings)
    # Models that record no choice were split by row number alone.
    screened = screen(passes, settings, trained, splits=bool(trained and model.summary.chosen))
    passes, statistics = screened.passes, screened.statistics
    (columns, target), sample = statistics.moments[0], statistics.sample.weighted(trained)
    if np.count_nonzero(sample.row_weights()) < 2:
        raise DataError("leave-one-out needs two rows with a weight above zero")
    if kernel:
        threads = passes.resources.threads
        whitening = Scaling.whitening(kernel.factor(threads), threads)
        scaling = whitening.with_target(settings.features.scale, target)
    else:
        features = FeatureMap.of(columns)
        scaling = features.scaling(settings.features.scale, columns, target)
    known = None if kernel else columns
    design = make_design(passes, features, scaling, known, target, sample, seed, trained)
    plan = plan_solver(design.shape, settings.losses[0], SolverSettings(), passes.resources)
    while not design.gram_is_exact:
        job = design.gram_job(plan)
        design.set_gram(job, passes.run([job])[0])
    problem = make_problem(design, settings.losses[0])
    theta = warm_start(replace(model, band=Band()), Prepared(passes, [design], features), problem)
    return passes, problem, np.asarray(theta)


@dataclass(frozen=True, eq=False)
class _Fit:
    problem: Problem
    theta: Array
    smoothing: float
    preconditioner: GramPreconditioner
    whitener: Array

    def blocks(self, chunk: Chunk) -> Iterator[tuple[Array, Array, Array]]:
        """Whitened rows, residuals and weights."""
        design, function = self.problem.design, self.theta[self.problem.function]
        chunk = selected(chunk, design.selection)
        for part in chunk.blocks(_BLOCK_ROWS):
            features = dense_features(design.features, design.scaling, part)
            rows = np.empty((part.n_rows, design.size + 1))
            residuals = design.scaling.scaled_target(part) - features @ function[:-1] - function[-1]
            self.preconditioner.whiten_rows(features, self.whitener, rows)
            yield rows, residuals, part.row_weights()

    def hinges(self, residuals: Array, weights: Array) -> tuple[Array, Array]:
        """The slopes and the curvatures of the rows' smoothed hinges."""
        margins, caps = self.problem.loss.hinges(residuals, self.problem.epsilon(self.theta), weights)
        above, below = smoothed_duals(margins, caps, self.smoothing).reshape(2, -1)
        return above - below, smoothed_curvatures(margins, caps, self.smoothing).reshape(2, -1).sum(axis=0)


@dataclass(eq=False)
class _RowSums(MapReduceJob):
    fit: _Fit

    def __post_init__(self) -> None:
        design = self.fit.problem.design
        self.row_cost = 4 * costs.gram_row_ns(design.shape) + 100
        self.lane_bytes = 2 * memory.square_bytes(design.size) + 64 * _BLOCK_ROWS * design.size


class _HingeCurvature(_RowSums):
    def start(self) -> Array:
        return np.zeros((self.fit.problem.design.size + 1,) * 2)

    def add(self, sums: Array, chunk: Chunk) -> None:
        for rows, residuals, weights in self.fit.blocks(chunk):
            curvatures = self.fit.hinges(residuals, weights)[1]
            rows = (rows * np.sqrt(curvatures)[:, None])[curvatures > 0]
            sums += rows.T @ rows


@dataclass(eq=False)
class _Errors(_RowSums):
    """The weighted sums of the squares and the sizes of the estimates, then of the bounds."""

    inverse: Array  # of the smoothed objective's curvature
    step: Array  # to that objective's optimum
    mean_residual: float
    reach: float | None  # how far the true optimum can be from the model; None if there is no bound

    def start(self) -> Array:
        return np.zeros(4)

    def add(self, sums: Array, chunk: Chunk) -> None:
        mean = self.fit.preconditioner.whiten(self.fit.problem.design.mean)
        for rows, residuals, weights in self.fit.blocks(chunk):
            directions = np.stack([rows, rows - mean], axis=1)
            sizes = np.abs(self._estimates(directions, mean, residuals, weights))
            bounds = 0 * sizes if self.reach is None else self._bounds(directions, mean, residuals, weights)
            sums += np.array([sizes**2, sizes, bounds**2, bounds]) @ weights

    def _estimates(self, directions: Array, mean: Array, residuals: Array, weights: Array) -> Array:
        """One Newton step on the smoothed objective without the row."""
        slopes, curvatures = self.fit.hinges(residuals, weights)
        change = -directions[:, 0] @ self.step
        own = self._own_curvatures(weights)
        mean_residual, duals = self.mean_residual - mean @ self.step, slopes + curvatures * change
        negative_gradients = self._negative_gradients(own, residuals + change, mean_residual, duals)
        own[:, 0] += curvatures
        solved = directions[:, 0] @ self.inverse
        leverages = np.stack([solved, solved - mean @ self.inverse], axis=1) @ directions.swapaxes(1, 2)
        return residuals + change + (_without_row(leverages, own)[:, 0] * negative_gradients).sum(axis=1)

    def _bounds(self, directions: Array, mean: Array, residuals: Array, weights: Array) -> Array:
        """The bound is convex in the optimum's residual, mean residual and dual, so try their extremes."""
        assert self.reach is not None
        loss, own = self.fit.problem.loss, self._own_curvatures(weights)
        leverages = directions @ directions.swapaxes(1, 2)
        ends = residuals + np.outer([-1, 1], self.reach * np.sqrt(leverages[:, 0, 0]))
        means = self.mean_residual + np.array([-1, 1]) * self.reach * np.linalg.norm(mean)
        least = 1.0 * (ends[0] > loss.epsilon) - (ends[0] <= -loss.epsilon)
        most = 1.0 * (ends[1] >= loss.epsilon) - (ends[1] < -loss.epsilon)
        leverages, bounds = _without_row(leverages, own), np.zeros(len(weights))
        for residual, mean_residual, share in product(ends, means, (least, most)):
            duals = share * loss.cap * weights
            negative_gradients = self._negative_gradients(own, residual, mean_residual, duals)
            moves = np.einsum("ijk,ik->ij", leverages, negative_gradients)
            radius = np.sqrt(np.maximum(leverages[:, 0, 0] * (moves * negative_gradients).sum(axis=1), 0))
            bounds = np.maximum(bounds, np.abs(residual + moves[:, 0] / 2) + radius / 2)
        return bounds

    def _own_curvatures(self, weights: Array) -> Array:
        """What a row adds to the squares' curvature along its two directions."""
        loss, total = self.fit.problem.loss, self.fit.problem.design.weight
        scatter = (loss.curvature - loss.mean_curvature) * weights * total / (total - weights)
        return np.column_stack([loss.mean_curvature * weights, scatter])

    @staticmethod
    def _negative_gradients(own: Array, residuals: Array, mean_residual: float, duals: Array) -> Array:
        return np.column_stack([own[:, 0] * residuals + duals, own[:, 1] * (residuals - mean_residual)])


def _without_row(leverages: Array, own: Array) -> Array:
    """Woodbury's identity: each row's 2 x 2 leverages in the curvature that lacks that row."""
    return np.linalg.solve(np.eye(2) - leverages * own[:, None, :], leverages)

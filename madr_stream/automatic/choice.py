"""The strength and the mix of a loss, from a design's rows. The final fit takes them as given."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ..data.chunk import Array, Chunk, concatenate
from ..features.moments import one_or_all
from ..features.statistics import rows_at
from ..objective import Loss
from ..passes.local import Passes
from ..plan.choice import plan_choice
from ..plan.planner import Plan
from ..solvers.design import Design
from .copies import RowKeys
from .held_out import HeldOutPath
from .iterative import IterativePath
from .leave_one_out import LeaveOneOutPath, RowsByKey
from .mix import Residuals, bias_limit, choose_mix
from .ridge import STEP, Ridge, RidgePath, SummedPath

USUAL_PENALTY = 1 / 3  # ridge regression's at a strength of one, for rows of unit weight
FIRST_PENALTY = 3.0  # about the best where the features explain a quarter of the variance
FIRST_KERNEL_PENALTY = 0.3  # many landmarks are asked for where they explain far more
# With more, rows crowd onto the tube's edge, and with no active set a certificate takes hundreds of passes.
MOST_SMOOTH_LEVERAGE = 0.25
QUARTILE_DENSITY = 0.86  # of normal residuals, at both quartiles, in interquartile ranges
MOST_CHANCE = 0.06  # of the signs' variance; if chance explains more, the sample says nothing of the slopes
LEAST_TWIN_WEIGHT = 100  # of the whole loss; under less, the penalty on the intercepts would narrow the band


@dataclass(frozen=True)
class Choice:
    """Each is a number, or has one for each of several targets."""

    strength: Any = 1.0
    tube: Any = 1.0  # a further factor on the hinges

    def apply(self, loss: Loss) -> Loss:
        return loss.scaled(self.strength, self.tube)


@dataclass(frozen=True)
class _OfTargets:
    ridge: Ridge
    of_target: Callable[[int], Residuals]


@dataclass(frozen=True)
class Evidence:
    """What ridge regression finds, which serves every loss on the same design."""

    residuals: Any  # `Residuals`, or `_OfTargets`
    design: Design
    n_rows: float  # Kish's effective number
    plentiful: bool  # rows so outnumber features that a strength of one does no harm
    # There is no active set, so hinges that few rows shape would be slow to settle.
    needs_smooth: bool = False

    @classmethod
    def of(
        cls, design: Design, ridge: Ridge, path: RidgePath | None, n_rows: float, plentiful: bool
    ) -> "Evidence":
        """One target's residuals are kept, and the path is freed. Those of several are computed on demand."""
        if design.n_targets > 1:
            return cls(_OfTargets(ridge, partial(_residuals, design, ridge, path)), design, n_rows, plentiful)
        return cls(_residuals(design, ridge, path, 0), design, n_rows, plentiful)

    def choose(self, loss: Loss, free_mix: bool, by_asgd: bool) -> Choice:
        """`loss` has its epsilon in the user's units."""
        design, usual, count = self.design, self.n_rows / self.design.weight, self.design.n_targets
        varies = np.broadcast_to(design.y_deviation > 0, count)
        ridge = self.residuals.ridge
        penalties, scales = (
            np.broadcast_to(ridge.penalty, count),
            np.broadcast_to(design.scaling.y_scale, count),
        )
        # Falkon has no active set, so a fit of high leverage gets no hinges.
        rough = (ridge.leverage > MOST_SMOOTH_LEVERAGE) & np.full(count, bool(design.falkon and free_mix))
        strengths, tubes = np.full(count, usual), 1.0 - (varies & rough)
        if loss.curvature:  # without hinges, it is ridge regression
            strengths = 1 / (penalties * loss.curvature)
        for j in np.flatnonzero(varies & ~rough & bool(loss.cap or not loss.curvature)).tolist():
            residuals = self.residuals.of_target(j) if count > 1 else self.residuals
            most_bias = _most_bias(design.of_target(j), self.n_rows) if free_mix else None
            scaled = replace(loss, epsilon=loss.epsilon / scales[j])
            strengths[j], tubes[j] = choose_mix(residuals, scaled, most_bias)
        if self.needs_smooth and free_mix and (most := _most_tube(self.residuals, loss)) < tubes[0]:
            strengths[0], tubes[0] = choose_mix(self.residuals, loss.scaled(1.0, most))[0], most
        if self.plentiful:
            weaker = penalties * usual < 0.99 * USUAL_PENALTY
            strengths = np.where(weaker, np.maximum(strengths, usual), usual)
        elif loss.above != loss.below:
            strengths = np.maximum(strengths, min(LEAST_TWIN_WEIGHT, self.n_rows) / design.weight)
        if by_asgd and not loss.curvature:  # its few passes do not settle strong hinges alone
            strengths = np.minimum(strengths, usual)
        return Choice(_rounded(np.where(varies, strengths, usual)), _rounded(tubes))


def _most_bias(design: Design, n_rows: float) -> float:
    weights = design.sample_weights / design.weight
    return bias_limit(design.sample_target, weights, design.y_mean, design.y_deviation / n_rows**0.5)


def _most_tube(residuals: Residuals, loss: Loss) -> float:
    """The factor on the hinges at which their curvature raises the leverage to the most that is smooth."""
    spare = 0.0 if residuals.stiff else MOST_SMOOTH_LEVERAGE / max(residuals.ridge.leverage, 1e-9) - 1
    low, high = residuals.quartiles
    return max(spare, 0.0) * loss.curvature * float(high - low) / (QUARTILE_DENSITY * loss.cap)


def _rounded(values: Array) -> Any:
    """To three digits, so that the values can be given again as they are printed."""
    return one_or_all(np.array([float(f"{value:.3g}") for value in values.tolist()]))


def effective_rows(design: Design, sample: Chunk) -> float:
    """(sum s)^2 / sum s^2. `sample` has the design's sampled rows, with their own weights."""
    if sample.weights is None and design.selection is None:
        return design.weight
    return design.weight / float(design.sample_weights / design.weight @ sample.row_weights())


def gather_evidence(
    passes: Passes, design: Design, n_rows: float, keys: RowKeys, plan: Plan, n_empty: int = 0
) -> Evidence:
    """With plenty of rows it costs no pass, but for the Gram matrix that the plan takes anyway.

    The method is that for `n_empty` more columns, which the caller has removed.
    """
    shape = replace(design.shape, n_columns=design.shape.n_columns + n_empty)
    how = plan_choice(shape, plan, n_rows, lambda: keys.copies_per_row(design.n_rows))
    while how.gram_rows and not (
        design.gram and design.gram.weight and design.gram.n_rows >= 0.9 * how.gram_rows
    ):
        job = design.gram_job(plan, how.gram_rows if design.gram is None else design.n_rows)
        design.set_gram(job, passes.run([job])[0])
    path: RidgePath
    if how.n_probes:
        if any(stage.preconditioner == "block" for stage in plan.stages) and design.heavy is None:
            block = design.block_job(plan.block(design.shape))
            design.set_block(block, passes.run([block])[0])
        path = (
            HeldOutPath(design, passes, keys)
            if how.holds_out
            else IterativePath(design, passes, keys, how.n_probes)
        )
        ridge = path.best((FIRST_KERNEL_PENALTY if design.falkon else FIRST_PENALTY) * path.trace / n_rows)
        design.ridge = np.atleast_2d(ridge.coef)
    elif rows := _left_out_rows(passes, design, keys, how.left_out_share):
        targets_of = partial(_targets_of, passes, rows) if design.n_targets > 1 else None
        path = LeaveOneOutPath(design, rows, targets_of, near=keys.near)
        ridge = path.best(path.trace / STEP**4)
    else:
        return summed_evidence(design, n_rows, plentiful=True)
    return Evidence.of(design, ridge, path, n_rows, plentiful=False)


def summed_evidence(design: Design, n_rows: float, plentiful: bool) -> Evidence:
    """From the Gram matrix alone. Without one, the residuals are those of the mean."""
    usual = USUAL_PENALTY * design.weight / n_rows
    if design.gram is None:
        ridge = Ridge(
            usual, partial(np.zeros, (*np.shape(design.y_mean), design.size)), design.y_deviation**2, 0.0
        )
        return Evidence.of(design, ridge, None, n_rows, plentiful)
    share = design.gram.weight / design.weight
    path = SummedPath(design, share * n_rows)
    ridge = path.best(usual, weaker_only=plentiful)
    # All rows have less leverage than a share of them. The error is about noise / (1 - leverage).
    leverage = np.minimum(ridge.leverage, 0.99)
    ridge = replace(
        ridge, error=ridge.error * (1 - leverage) / (1 - share * leverage), leverage=share * leverage
    )
    return Evidence.of(design, ridge, path, n_rows, plentiful)


def _left_out_rows(passes: Passes, design: Design, keys: RowKeys, share: float) -> Chunk | None:
    rows = concatenate(passes.run([RowsByKey(keys, design.selection, share)])[0]) if share else None
    return rows if rows and rows.n_rows else None


def _targets_of(passes: Passes, rows: Chunk, places: Array) -> Array:
    """For rows that hold their numbers in place of their targets."""
    return np.asarray(rows_at(passes, np.asarray(rows.y)[places].astype(np.int64)).y)


def _residuals(design: Design, ridge: Ridge, path: RidgePath | None, number: int) -> Residuals:
    design, ridge = design.of_target(number), ridge.of_target(number)
    function = design.centred(ridge.coef)
    values = (design.sample_target - design.on_sample(function)) / max(1 - ridge.leverage, 1e-9)
    weights, order = design.sample_weights / design.weight, np.argsort(values)
    order = order[weights[order] > 0]
    residuals = Residuals(values[order], weights[order], ridge)
    noise = design.size * float(weights @ weights) / 2  # what the features explain of signs by chance
    if path is None or noise > MOST_CHANCE:
        return residuals
    signs = weights * residuals.signs(values, *residuals.quartiles)
    products = (
        design.scaling.from_stored(design.sample_rows.weighted_sum(signs), signs.sum())
        - signs.sum() * design.mean
    )
    explained = path.explained(products[:-1], ridge.penalty) - noise * (1 + (8 / design.size) ** 0.5)
    return replace(residuals, explained_signs=max(explained, 0.0))

"""All that the solvers know of the data between passes. Losses on the same rows share one Design."""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import blas

from .._core.rows import Rows
from ..data.chunk import Array, Chunk
from ..features.gram import GramJob, stratified_runs
from ..features.mapping import FeatureMap
from ..features.moments import Moments, one_or_all
from ..features.scaling import Scaling
from ..features.statistics import Sample
from ..linalg import whiten
from ..passes.jobs import Selection
from ..plan import costs
from ..plan.panels import BlockPlan, block_rows
from ..plan.planner import Plan
from ..plan.shape import Shape
from .falkon import Falkon
from .heavy_columns import BlockJob, HeavyColumns, SomeRows, unseen
from .sampled_curvature import SampledCurvature, SampledRowsJob

# Eigenvectors cost as much as the factors of this many targets' own, and next to nothing up to this size.
FEWEST_SPECTRAL_TARGETS, SMALL_SPECTRUM = 8, 256
# Their error as a share of the trace, generously; and the most that it may be beside the penalty.
SPECTRAL_ROUNDING, MOST_SPECTRAL_ERROR = 1e-14, 1e-3
HELD_SAMPLE_VALUES = 1 << 21  # kernel values of a sample that several targets use


class Spectrum(NamedTuple):
    values: Array  # not negative
    vectors: Array  # as columns


@dataclass(frozen=True)
class Gram:
    """Centred sums of products of the features over some of the rows."""

    n_rows: int
    weight: float
    scatter: Array
    cross: Array  # with the target, or a row for each of several
    target_scatter: Any = 0.0


@dataclass(eq=False)
class Design:
    """With several targets, what describes the target has an entry for each. Solvers get `of_target`."""

    number = 0  # of its target among those of the rows
    features: FeatureMap
    scaling: Scaling
    shape: Shape
    target: Moments
    columns: Moments | None  # of the stored values; not known for kernel values
    sample: Chunk  # with weights that stand for all rows
    seed: int
    threads: int
    selection: Selection | None = None
    # The rows that the landmarks came from. Every Gram matrix has them, lest it miss a lone one's direction.
    landmark_rows: Array | None = None
    remote_rows: Sample | None = None  # those of them that lie far from the others
    gram: Gram | None = None
    falkon: Falkon | None = None  # in place of a Gram matrix, for many landmarks
    heavy: HeavyColumns | SampledCurvature | None = None  # in place of one, for many sparse columns
    ridge: Array | None = None  # each target's coefficients, if the choice of strength fitted them by passes
    stored_mean: Array = field(init=False)  # for kernel values an estimate, until `mean_is_exact`
    mean_is_exact: bool = field(init=False)
    version: int = 0  # counts the changes in what is known of the curvature
    _gram_job: GramJob | None = None
    _spectrum: tuple[Array, Spectrum] | None = None  # and the matrix that it is of
    _block_job: BlockJob | SampledRowsJob | None = None

    def __post_init__(self) -> None:
        if self.columns is None:
            some = self.sample.head(64)
            self.set_mean(self.features.rows(some).dense().mean(axis=0), exact=False)
        else:
            self.set_mean(self.features.less_offsets(self.columns.mean), exact=True)

    def __getstate__(self) -> dict[str, object]:
        """For jobs that go to a cluster. Compiled rows do not pickle."""
        return {name: value for name, value in vars(self).items() if name != "sample_rows"}

    def set_mean(self, stored_mean: Array, exact: bool) -> None:
        self.stored_mean, self.mean_is_exact = stored_mean, exact
        self.mean = self.scaling.from_stored(stored_mean, 1.0)  # of (features, 1)

    @property
    def size(self) -> int:
        return len(self.scaling.multiplier)

    @property
    def n_rows(self) -> int:
        return self.shape.n_rows

    @property
    def weight(self) -> float:
        return self.target.weight

    @property
    def n_targets(self) -> int:
        return len(self.target.mean)

    def of_target(self, number: int) -> "Design":
        return self if self.n_targets == 1 else TargetDesign(self, number)

    @cached_property
    def y_mean(self) -> Any:
        return (one_or_all(self.target.mean) - self.scaling.y_centre) / self.scaling.y_scale

    @cached_property
    def y_deviation(self) -> Any:
        return one_or_all(np.sqrt(self.target.variance)) / self.scaling.y_scale

    @cached_property
    def variances(self) -> Array:
        assert self.columns is not None
        return self.columns.variance * self.scaling.multiplier**2

    @cached_property
    def sample_rows(self) -> Rows:
        rows = self.features.rows(self.sample)
        reused = self.shape.n_targets > 1 and self.features.kernel
        held = reused and rows.n_rows * rows.n_features <= HELD_SAMPLE_VALUES
        return Rows(Chunk.dense(rows.dense())) if held else rows

    @cached_property
    def sample_weights(self) -> Array:
        weights = self.sample.row_weights()
        total = weights.sum()
        return weights * (self.weight / total) if total else np.full(len(weights), self.weight / len(weights))

    @cached_property
    def sample_target(self) -> Array:
        return self.scaling.scaled_target(self.sample)

    def centred(self, coef: Array) -> Array:
        """(w, b), with the b that makes the mean residual zero."""
        return np.append(coef, self.y_mean - self.mean[:-1] @ coef)

    def on_sample(self, function: Array) -> Array:
        coef, intercept = self.scaling.to_stored(function)
        return self.sample_rows.times(coef[None])[0] + intercept

    # The Gram matrix comes from a share of the rows, which grows when a solver finds it too rough.

    @property
    def gram_is_exact(self) -> bool:
        return self.gram is not None and self.gram.n_rows == self.n_rows

    @property
    def next_gram_rows(self) -> int:
        assert self.gram is not None
        before = self.gram.n_rows if self.gram.weight else self.n_rows
        return costs.gram_rows(self.shape, self.threads, before)

    def gram_job(self, plan: Plan, count: int = 0) -> GramJob:
        """The job for the next Gram matrix: the same one for all who ask before `set_gram`."""
        if self._gram_job is None:
            count = count or (plan.gram_rows if self.gram is None else self.next_gram_rows)
            whitener, sparse = self.scaling.whitener, costs.has_sparse_products(self.shape)
            # Whitening the sum costs less than whitening each row, but squares the condition number.
            if whitener is not None and count > 2 * self.size and _condition(self.scaling) < 1e8:
                whitener = None
            origin = np.zeros(self.size) if sparse else self.stored_mean
            self._gram_job = GramJob(
                self.features,
                self.selection,
                stratified_runs(self.n_rows, count, self.seed, self.landmark_rows),
                np.concatenate([origin, self.target.mean]),
                whitener,
                sparse,
                (costs.gram_row_ns(self.shape) + costs.further_targets_ns(self.shape) / 2)
                * count
                / self.n_rows,
                plan.gram_sharers,
                self.n_targets,
            )
        return self._gram_job

    def take_sums(self, job: GramJob, upper: Array) -> None:
        """`set_gram`, for a job that was made elsewhere."""
        self._gram_job = job
        self.set_gram(job, upper)

    def set_gram(self, job: GramJob, upper: Array) -> None:
        if job is not self._gram_job:
            return  # another solver has set it already
        d, whitener, y_scale = self.size, self.scaling.whitener, self.scaling.y_scale
        weight = float(upper[d + 1, d + 1])
        shift = upper[:d, d + 1] / (weight or 1)
        scatter = upper[:d, :d] + upper[:d, :d].T
        scatter.flat[:: d + 1] /= 2
        scatter = blas.dger(-weight, shift, shift, a=scatter.T, overwrite_a=True).T
        sums = np.append(upper[: d + 1, d], upper[d, d + 1]) if self.n_targets == 1 else upper[:, d + 2 :]
        y_shift = sums[d + 1] / (weight or 1)
        cross = ((sums[:d] - np.multiply.outer(shift, weight * y_shift)) / y_scale).T
        target_scatter = (sums[d] - weight * y_shift**2) / y_scale**2
        if whitener is None:
            scatter *= self.scaling.multiplier
            scatter *= self.scaling.multiplier[:, None]
            cross *= self.scaling.multiplier
        elif job.whitener is None:
            whiten(scatter, whitener, self.threads)
            scatter, cross = np.ascontiguousarray(scatter.T), (whitener @ cross.T).T
            whiten(scatter, whitener, self.threads)
        if not self.mean_is_exact and self.scaling.factor is not None:
            moved = shift if job.whitener is None else self.scaling.factor @ shift
            self.set_mean(job.origin[:d] + moved, exact=False)
        self.gram = Gram(int((job.runs[:, 1] - job.runs[:, 0]).sum()), weight, scatter, cross, target_scatter)
        self._gram_job, self.heavy, self.version = None, None, self.version + 1
        vars(self).pop("_unseen_variances", None)

    def block_job(self, plan: BlockPlan) -> BlockJob | SampledRowsJob:
        """The job for the heaviest columns: the same one for all who ask before `set_block`."""
        if self._block_job is None:
            assert self.columns is not None
            self.heavy, size = None, max(min(plan.size, int(np.count_nonzero(self.variances))), 1)
            columns = np.sort(np.argpartition(-self.variances, size - 1)[:size])
            if plan.stride:
                draw = self.features, self.selection, self.seed + 4, columns, plan
                self._block_job = SampledRowsJob(*draw, self.shape, self.columns, self.scaling)
                return self._block_job
            count, row_cost = block_rows(self.shape, self.columns.density[columns].tolist())
            rows = SomeRows(self.features, self.selection, stratified_runs(self.n_rows, count, self.seed))
            self._block_job = BlockJob(rows, columns, self.size, plan, row_cost)
        return self._block_job

    def set_block(self, job: Any, sums: Any) -> None:
        if job is self._block_job:  # or else another solver has set it already
            kind: Any = SampledCurvature if isinstance(job, SampledRowsJob) else HeavyColumns
            self.heavy, self._block_job = kind(job, sums, self.scaling, self.variances), None
            self.version += 1

    @cached_property
    def _unseen_variances(self) -> Array:
        """The variance that the Gram matrix misses, in columns that are rare among its rows."""
        assert self.gram is not None
        if self.columns is None or self.gram_is_exact:
            return np.zeros(self.size)
        return unseen(self.gram.scatter.diagonal() / (self.gram.weight or 1), self.variances)

    def spectrum(self) -> Spectrum:
        """The Gram matrix's. It is kept only where targets share it."""
        assert self.gram is not None
        if self._spectrum and self._spectrum[0] is self.gram.scatter:
            return self._spectrum[1]
        values, vectors = np.linalg.eigh(self.gram.scatter)
        spectrum = Spectrum(np.maximum(values, 0), vectors)
        if self.shape.n_targets > 1:
            self._spectrum = self.gram.scatter, spectrum
        return spectrum

    def spectrum_for(self, factor: float) -> Spectrum | None:
        """Where targets share it, and it is precise enough for I + factor * the Gram matrix."""
        shared = self.shape.n_targets >= (2 if self.size <= SMALL_SPECTRUM else FEWEST_SPECTRAL_TARGETS)
        if not shared or self.gram is None or self._unseen_variances.any():
            return None
        precise = SPECTRAL_ROUNDING * factor * self.gram.scatter.trace() < MOST_SPECTRAL_ERROR
        return self.spectrum() if precise else None

    def covariance(self, factor: float) -> Array:
        """A multiple of the estimate of the features' covariance: its diagonal, without a Gram matrix."""
        if self.gram is None:
            return factor * self.variances
        matrix = self.gram.scatter * (factor / (self.gram.weight or 1))
        matrix.flat[:: self.size + 1] += factor * self._unseen_variances
        return matrix

    def covariance_times(self, coef: Array) -> Array:
        if self.gram is None:
            return self.variances * coef
        return self.gram.scatter @ coef / (self.gram.weight or 1) + self._unseen_variances * coef

    def curvature_times(self, function: Array, variance_weight: float, mean_weight: float) -> Array:
        """The gradient of (variance_weight * Var f + mean_weight * (E f)^2) / 2, for the function f."""
        product = (mean_weight * (self.mean @ function)) * self.mean
        if variance_weight:
            product[:-1] += variance_weight * self.covariance_times(function[:-1])
        return product

    def mean_square(self, function: Array) -> float:
        if self.falkon:
            return self.falkon.variance(function[:-1]) + float(self.mean @ function) ** 2
        return float(function @ self.curvature_times(function, 1, 1))


class TargetDesign(Design):
    """One target's view of a design. What does not depend on the target is read from that, and set there."""

    def __init__(self, joint: Design, number: int):
        self._joint, self.number = joint, number
        self._own_gram: tuple[Gram | None, Gram | None] = None, None
        centre, scale = (float(each[number]) for each in (joint.scaling.y_centre, joint.scaling.y_scale))
        self.scaling = replace(joint.scaling, y_centre=centre, y_scale=scale)
        self.target, self.sample = joint.target.take([number]), joint.sample.with_targets([number])
        self.shape = joint.shape.without_further_targets()

    @property
    def gram(self) -> Gram | None:  # type: ignore[override]
        if (joint := self._joint.gram) is not self._own_gram[0]:
            own = joint and replace(
                joint, cross=joint.cross[self.number], target_scatter=joint.target_scatter[self.number]
            )
            self._own_gram = joint, own
        return self._own_gram[1]

    def gram_job(self, plan: Plan, count: int = 0) -> GramJob:
        return self._joint.gram_job(plan, count)

    def set_gram(self, job: GramJob, upper: Array) -> None:
        self._joint.set_gram(job, upper)

    def block_job(self, plan: BlockPlan) -> BlockJob | SampledRowsJob:
        return self._joint.block_job(plan)

    def set_block(self, job: Any, sums: Any) -> None:
        self._joint.set_block(job, sums)

    def set_mean(self, stored_mean: Array, exact: bool) -> None:
        self._joint.set_mean(stored_mean, exact)

    def spectrum(self) -> Spectrum:
        return self._joint.spectrum()


# A view reads the design's other fields and these values through properties, so it cannot change them alone.
_OWN_FIELDS = {"gram", "sample", "scaling", "shape", "target"}
_SHARED_VALUES = {"mean", "variances", "sample_rows", "sample_weights", "_unseen_variances"}
for _name in {each.name for each in fields(Design)} - _OWN_FIELDS | _SHARED_VALUES:
    setattr(TargetDesign, _name, property(attrgetter(f"_joint.{_name}")))


def dense_features(features: FeatureMap, scaling: Scaling, chunk: Chunk) -> Array:
    """The objective's features of a few rows, as a matrix."""
    matrix = features.rows(chunk).dense()
    if scaling.whitener is not None:
        whiten(matrix, scaling.whitener)
    elif scaling.panels is not None:
        matrix[:] = [scaling.panels.solve(row) for row in matrix]
    else:
        matrix -= scaling.centre
        matrix *= scaling.multiplier
    return matrix


def _condition(scaling: Scaling) -> float:
    """About the condition number of the landmarks' kernel matrix, over their number."""
    assert scaling.whitener is not None and scaling.factor is not None
    largest_diagonal = np.einsum("ij,ij->i", scaling.factor, scaling.factor).max()
    return float(np.vdot(scaling.whitener, scaling.whitener) * largest_diagonal)

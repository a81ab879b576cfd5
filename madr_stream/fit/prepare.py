"""From a data set to the designs that the solvers work on: statistics, scaling and kernel features."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
from scipy.linalg import blas

from .._core.rows import Rows
from ..automatic.choice import Evidence, effective_rows, gather_evidence
from ..automatic.copies import RowKeys
from ..data import Chunk, as_dataset
from ..data.chunk import Array, concatenate
from ..features.landmarks import FEWEST_ROWS_PER_MEAN
from ..features.mapping import FeatureMap
from ..features.moments import Moments
from ..features.scaling import Scaling
from ..features.statistics import MomentsJob, Sample, draw_sample
from ..features.triangle import Triangle
from ..linalg import whiten
from ..passes.jobs import Selection, selected
from ..passes.local import Passes
from ..plan import memory
from ..plan.planner import FalkonPlan, Plan, kernel_cache
from ..solvers.design import HELD_SAMPLE_VALUES, Design
from ..solvers.falkon import Falkon
from ..system.resources import Resources
from .data_statistics import DataStatistics, with_tails
from .kernel_choice import SharedKernel, kernel_and_origins
from .settings import FeatureSettings

CACHED_SAMPLE_VALUES = 1 << 20  # of the sample of cached kernel values
FEWEST_SAMPLE_ROWS, FALKON_SAMPLE_ROWS = 512, 2048
ROWS_PER_MOVED_LANDMARK = 2  # further ones in Falkon's preconditioner, where k-means has moved the landmarks


@dataclass(frozen=True)
class Prepared:
    passes: Passes  # over the data, or over its kernel features if those are cached
    designs: list[Design]  # one for each selection
    features: FeatureMap  # for prediction
    factor: Array | None = None  # set if the cached features are whitened: models must be solved against it
    keys: Callable[[], RowKeys] | None = None  # for cached features they take a pass, so they wait for a use
    sample: Chunk | None = None  # the designs' sampled rows, with their own weights

    @property
    def rank(self) -> int:
        """The number of independent landmarks, or 0 without a kernel."""
        return self.features.kernel.landmarks.n_rows if self.features.kernel else 0

    def evidence(self, design: Design, plan: Plan, n_empty: int = 0) -> Evidence:
        assert self.keys is not None and self.sample is not None
        return gather_evidence(
            self.passes, design, effective_rows(design, self.sample), self.keys(), plan, n_empty
        )


def prepare(
    passes: Passes,
    statistics: DataStatistics,
    settings: FeatureSettings,
    exits: ExitStack,
    plan_of_rank: Callable[[int], Plan] | None = None,
    on_stage: Callable[[str], None] = lambda _: None,
    shared: SharedKernel | None = None,
) -> Prepared:
    """`exits` takes over what is opened to hold kernel features.

    `plan_of_rank` plans for so many independent landmarks, or for all if it is given 0.
    """
    features = FeatureMap.of(statistics.moments[0][0])
    if settings.kernel == "linear":
        return prepare_linear(passes, statistics, settings, features)
    threads, prepared = passes.resources.threads, None
    if shared:
        features, plan_of_rank = shared.features, shared.plan_of_rank
        kernel, origins, remote = shared.with_origins(passes, statistics)
    else:
        on_stage("learning the metric" if settings.learns_metric else "choosing landmarks")
        statistics = with_tails(passes, statistics, settings)
        kernel, origins, remote = kernel_and_origins(statistics, settings, features, passes.resources)
    on_stage("factorising the landmarks")
    if plan_of_rank and plan_of_rank(0).falkon:
        kept, factor = kernel.factor_in_panels(threads)
        kernel = kernel.with_landmarks(kept)
        if plan := plan_of_rank(len(kept)).falkon:  # or else so few are left that a Gram matrix pays
            mapping = replace(features, kernel=kernel)
            prepared = _prepare_falkon(
                passes, statistics, settings, mapping, origins.take(kept), factor, plan, on_stage
            )
        del factor
    prepared = prepared or _prepare_kernel(
        passes, statistics, settings, replace(features, kernel=kernel), origins, exits
    )
    for design in prepared.designs:
        design.shape, design.landmark_rows = replace(design.shape, of_kernel=True), origins.numbers
        design.remote_rows = remote if design.features.kernel else None  # cached values are not such rows
    return prepared


def prepare_linear(
    passes: Passes, statistics: DataStatistics, settings: FeatureSettings, features: FeatureMap
) -> Prepared:
    scalings = [features.scaling(settings.scale, *moments) for moments in statistics.moments]
    columns = [moments[0] for moments in statistics.moments]
    prepared = _with_designs(passes, features, statistics, statistics.sample, scalings, columns, settings)
    if settings.scale != "auto" or passes.shape.n_targets > 1:
        return prepared
    return replace(prepared, keys=cache(partial(statistics.keys, settings.seed, scalings[0])))


def make_design(
    passes: Passes,
    features: FeatureMap,
    scaling: Scaling,
    columns: Moments | None,
    target: Moments,
    sample: Chunk,
    seed: int,
    selection: Selection | None = None,
) -> Design:
    """`columns` is None for kernel values, whether they are computed in each pass or are the stored rows."""
    shape = passes.shape.with_landmarks(features.kernel.landmarks.n_rows if features.kernel else 0)
    shape, threads = replace(shape, needs_gram=columns is None), passes.resources.threads
    return Design(features, scaling, shape, target, columns, sample, seed, threads, selection)


def _prepare_falkon(
    passes: Passes,
    statistics: DataStatistics,
    settings: FeatureSettings,
    features: FeatureMap,
    origins: Sample,
    factor: Triangle,
    plan: FalkonPlan,
    on_stage: Callable[[str], None],
) -> Prepared:
    """`origins` are the rows that the landmarks came from."""
    assert features.kernel is not None
    size, marks = len(factor), features.kernel.landmarks
    passes = passes.beside(memory.falkon_bytes(size, plan.n_factors))
    are_rows = marks.sparse or np.array_equal(Rows(features.shifted(origins.rows)).dense(), marks.values)
    count = plan.further_rows if are_rows else ROWS_PER_MOVED_LANDMARK * size
    # The solvers get a new sample, since the landmarks' residuals are not like those of other rows.
    sample = draw_sample(passes, max(count, FALKON_SAMPLE_ROWS), settings.seed + 7, statistics.sampled)
    parts = origins, sample.take(np.flatnonzero(~np.isin(sample.numbers, origins.numbers))[:count])
    sample = sample.head(FALKON_SAMPLE_ROWS)
    scaling = Scaling(np.zeros(size), np.ones(size), panels=factor)
    scalings = [scaling.with_target(settings.scale, target) for _, target in statistics.moments]
    prepared = _with_designs(passes, features, statistics, sample, scalings, [None] * len(scalings), settings)
    for design in prepared.designs:
        rows = concatenate([selected(part.rows, design.selection, part.numbers) for part in parts])
        weights = [part.weighted(design.selection).row_weights() for part in parts]
        shares = np.concatenate([each / (each.sum() or 1) * np.count_nonzero(each) for each in weights])
        design.shape = replace(design.shape, by_falkon=True)
        design.falkon = Falkon(features, factor, rows, shares, are_rows, plan, on_stage)
    return prepared


def _prepare_kernel(
    passes: Passes,
    statistics: DataStatistics,
    settings: FeatureSettings,
    features: FeatureMap,
    origins: Sample,
    exits: ExitStack,
) -> Prepared:
    """Kernel values are whitened by the landmarks' factor. They are cached if they fit and that pays."""
    shape, threads = settings.shape(passes.shape), passes.resources.threads
    assert features.kernel is not None
    kernel, order, landmark_features = features.kernel.independent(threads)
    features, size, sample = replace(features, kernel=kernel), kernel.landmarks.n_rows, statistics.sample
    factor = np.ascontiguousarray(landmark_features[:size])
    kept = kernel_cache(shape, passes.resources)
    whitened = kept == "whitened"
    # If the sample is all rows and starts with the landmarks, factorising has whitened those already.
    from_sample = (
        whitened
        and sample.rows.n_rows == passes.n_rows < FEWEST_ROWS_PER_MEAN * len(order)
        and len(order) == shape.n_landmarks
        and np.array_equal(origins.numbers, sample.numbers[: len(order)])
    )
    plain = Scaling(np.zeros(size), np.ones(size))
    whitening = plain if from_sample else Scaling.whitening(factor, threads)
    scaling = plain if whitened else whitening
    scalings = [scaling.with_target(settings.scale, target) for _, target in statistics.moments]
    columns: list[Moments | None] = [None] * len(scalings)
    if kept is None:
        if shape.n_targets > 1:  # so that the design can hold its kernel values
            sample = sample.head(max(HELD_SAMPLE_VALUES // size, FEWEST_SAMPLE_ROWS))
        return _with_designs(passes, features, statistics, sample, scalings, columns, settings)

    if from_sample:
        cached = _features_of_sample(sample, features, order, landmark_features)
    else:
        cached = _all_features(passes, features, size, whitening.whitener if whitened else None)
    keys = cache(partial(_stored_keys, passes, statistics.keys(settings.seed)))
    if sample.rows.keys is not None:  # selections went by keys, and must go on doing so
        cached.keys = keys().table
    passes = _passes_over(cached, passes, memory.beside_rows(shape, passes.resources), exits)
    few = max(CACHED_SAMPLE_VALUES // size, FEWEST_SAMPLE_ROWS)
    numbers, priorities = sample.numbers[:few], sample.priorities[:few]
    if len(numbers) == cached.n_rows:  # the solvers need no order, and so no copy
        sample = Sample(cached, np.arange(cached.n_rows), priorities, sample.threshold)
    else:
        sample = Sample(cached.take(numbers), numbers, priorities, sample.threshold)
    if whitened:
        jobs = [MomentsJob(size, each, n_targets=shape.n_targets) for each in statistics.selections]
        columns = [moments[0] for moments in passes.run(jobs)]
    prepared = _with_designs(passes, FeatureMap(), statistics, sample, scalings, columns, settings)
    return replace(prepared, features=features, factor=factor if whitened else None, keys=keys)


def _stored_keys(passes: Passes, keys: RowKeys) -> RowKeys:
    """With a table of every row's key, for passes over other values of the same rows."""
    return replace(keys, table=np.concatenate(list(passes.map(keys))))


def _passes_over(cached: Chunk, stored: Passes, resources: Resources, exits: ExitStack) -> Passes:
    dataset = as_dataset(cached.values, cached.y, cached.weights, resources=stored.resources)
    passes = exits.enter_context(Passes(exits.enter_context(dataset), resources, stored.on_rows))
    if (keys := cached.keys) is None:
        return passes
    return passes.viewed(lambda chunk: replace(chunk, keys=keys[chunk.start :][: chunk.n_rows]))


def _with_designs(
    passes: Passes,
    features: FeatureMap,
    statistics: DataStatistics,
    sample: Sample,
    scalings: Sequence[Scaling],
    columns: Sequence[Moments | None],
    settings: FeatureSettings,
) -> Prepared:
    """A design for each of the statistics' selections, with this sample."""
    seed, each = settings.seed, zip(statistics.selections, scalings, columns, statistics.moments, strict=True)
    designs = [
        make_design(passes, features, scaling, moments, target, sample.weighted(selection), seed, selection)
        for selection, scaling, moments, (_, target) in each
    ]
    return Prepared(passes, designs, features, None, cache(partial(statistics.keys, seed)), sample.rows)


def _features_of_sample(
    sample: Sample, features: FeatureMap, order: Array, landmark_features: Array
) -> Chunk:
    """The whitened features of a sample of all rows, in row order. It starts with the landmarks."""
    matrix, rows = np.empty((len(sample.numbers), landmark_features.shape[1])), sample.rows
    matrix[sample.numbers[order]] = landmark_features
    if len(order) < rows.n_rows:
        values = features.rows(rows.slice(len(order), rows.n_rows)).dense()
        factor = landmark_features[: matrix.shape[1]]
        matrix[sample.numbers[len(order) :]] = blas.dtrsm(1.0, factor.T, values.T, trans_a=1, overwrite_b=1).T
    assert rows.y is not None
    position = np.argsort(sample.numbers)
    return Chunk.dense(matrix, rows.y[position], None if rows.weights is None else rows.weights[position])


def _all_features(passes: Passes, features: FeatureMap, size: int, whitener: Array | None) -> Chunk:
    y = np.empty(passes.n_rows if passes.shape.n_targets == 1 else (passes.n_rows, passes.shape.n_targets))
    cached = Chunk.dense(np.empty((passes.n_rows, size)), y, np.empty(passes.n_rows))
    assert features.kernel is not None

    def fill(chunk: Chunk) -> None:
        part = cached.slice(chunk.start, chunk.start + chunk.n_rows)
        assert part.y is not None and part.weights is not None
        part.y[:], part.weights[:] = chunk.y, chunk.row_weights()
        features.rows(chunk).dense(part.values)
        if whitener is not None:
            whiten(part.values, whitener)

    for _ in passes.map(fill, features.kernel.row_cost):
        pass
    return cached

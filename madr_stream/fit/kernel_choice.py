"""A fit's kernel, from the settings and the statistics pass: its metric and its landmarks."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from .._core.rows import Rows
from ..automatic.metric import learn_metric
from ..data.chunk import Array, Chunk, densified
from ..errors import ParameterError
from ..features.kernels import Kernel
from ..features.landmarks import MOST_CLUSTERED_VALUES, choose_landmarks, remote_rows
from ..features.mapping import FeatureMap
from ..features.scaling import Scaling
from ..features.statistics import Sample, rows_at
from ..passes.local import Passes
from ..plan.planner import Plan
from ..system.resources import Resources
from .data_statistics import DataStatistics, with_tails
from .settings import FeatureSettings

REMOTE_SHARE = 0.15  # of the landmarks


@dataclass(frozen=True)
class SharedKernel:
    """One for all groups of targets. With the same plans, they all keep the same landmarks."""

    features: FeatureMap
    origins: Array  # the numbers of the rows that the landmarks came from
    n_remote: int  # the last so many of them
    plan_of_rank: Callable[[int], Plan]

    @classmethod
    def choose(
        cls,
        passes: Passes,
        statistics: DataStatistics,
        settings: FeatureSettings,
        plan_of_rank: Callable[[int], Plan],
    ) -> "SharedKernel":
        features = FeatureMap.of(statistics.moments[0][0])
        statistics = with_tails(passes, statistics, settings)
        kernel, origins, remote = kernel_and_origins(statistics, settings, features, passes.resources)
        return cls(
            replace(features, kernel=kernel),
            origins.numbers,
            len(remote.numbers) if remote else 0,
            plan_of_rank,
        )

    def with_origins(
        self, passes: Passes, statistics: DataStatistics
    ) -> tuple[Kernel, Sample, Sample | None]:
        """As `kernel_and_origins`, with these passes' targets and weights."""
        assert self.features.kernel is not None
        count = len(self.origins)
        origins = Sample(
            rows_at(passes, self.origins), self.origins, np.ones(count), statistics.sample.threshold
        )
        remote = origins.take(np.arange(count - self.n_remote, count)) if self.n_remote else None
        return self.features.kernel, origins, remote


def scale_gamma(statistics: DataStatistics, settings: FeatureSettings) -> float:
    """The value of gamma="scale"."""
    columns, target = statistics.moments[0]
    multiplier = Scaling.of(settings.scale, columns, target, linear=False).multiplier
    return 1 / (float(columns.variance @ multiplier**2) or 1.0)


def find_gamma(statistics: DataStatistics, settings: FeatureSettings, resources: Resources) -> float | Array:
    columns = statistics.moments[0][0]
    if isinstance(settings.gamma, tuple):
        gamma, d = np.array(settings.gamma), len(columns.mean)
        if len(gamma) != d:
            raise ParameterError(
                f"gamma is for {len(gamma):,} columns, but the data has {d:,}; give one for each"
            )
        return gamma
    if not isinstance(settings.gamma, str):
        return settings.gamma
    if not settings.learns_metric:
        return settings.gamma_factor * scale_gamma(statistics, settings)
    features, full = FeatureMap.of(columns), settings.gamma == "learn-full"
    kernel = _kernel(statistics, settings, features, scale_gamma(statistics, settings), moved=False)
    sample, reach = features.shifted(statistics.without_twins()), _reach(statistics)
    return settings.gamma_factor * learn_metric(
        kernel, sample, columns, reach, full, settings.seed, resources
    )


def _reach(statistics: DataStatistics) -> Array:
    matrix, mean = statistics.known.rows.matrix(), statistics.moments[0][0].mean
    ends = matrix.max(axis=0), matrix.min(axis=0)
    highest, lowest = (densified(end).ravel() for end in ends)
    return np.maximum(highest - mean, mean - lowest)


def kernel_and_origins(
    statistics: DataStatistics, settings: FeatureSettings, features: FeatureMap, resources: Resources
) -> tuple[Kernel, Sample, Sample | None]:
    """The kernel, the rows that its landmarks came from, and the remote ones among those.

    Far from its landmarks a model falls back to the mean. So under a metric that is more than a number, the
    last landmarks are the rows that the others leave most remote.
    """
    kernel = _kernel(statistics, settings, features, find_gamma(statistics, settings, resources), moved=True)
    marks, known = kernel.landmarks, statistics.known
    count = marks.n_rows - int(REMOTE_SHARE * marks.n_rows)
    others = np.arange(count, known.rows.n_rows)[-(MOST_CLUSTERED_VALUES // marks.n_features or 1) :]
    if marks.sparse or not np.ndim(kernel.gamma) or len(others) < marks.n_rows:
        return kernel, known.take(np.arange(marks.n_rows)), None
    rows = features.shifted(known.rows.take(others))
    remote = remote_rows(kernel.with_landmarks(np.arange(count)), rows, marks.n_rows - count)
    values = np.vstack([marks.values[:count], Rows(rows.take(remote)).dense()])
    origins = known.take(np.append(np.arange(count), others[remote]))
    return replace(kernel, landmarks=Chunk.dense(values)), origins, known.take(others[remote])


def _kernel(
    statistics: DataStatistics,
    settings: FeatureSettings,
    features: FeatureMap,
    gamma: float | Array,
    moved: bool,
) -> Kernel:
    """Unless they are `moved`, the landmarks are the sample's first rows."""
    columns, target = statistics.moments[0]
    inputs, count = Scaling.of(settings.scale, columns, target, linear=False), settings.n_components
    # Distances do not depend on the centre, and are most accurate about the mean.
    centre = features.less_offsets(inputs.centre if settings.kernel == "poly" else columns.mean)
    rows = features.shifted(statistics.sample.weighted(None))
    rows = rows if moved else rows.head(count)
    landmarks = choose_landmarks(rows, count, float(columns.density.mean()), inputs.multiplier, gamma)
    polynomial = settings.degree, settings.coef0
    return Kernel(
        settings.kernel, gamma, *polynomial, centre, inputs.multiplier, landmarks, settings.smoothness
    )

"""The settings that a search tries."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from ..data.chunk import Array
from ..errors import ParameterError
from ..fit.data_statistics import DataStatistics
from ..fit.kernel_choice import scale_gamma
from ..fit.settings import FeatureSettings
from ..passes.local import Passes

MOST_SETTINGS = 100_000
WIDE_FEATURES = 2000
# Along each axis of a default grid, these parameters change by a common factor.
AXES = ("C", "lambda1", "lambda2"), ("gamma",), ("gamma_factor",)
LEAST_GAIN = 5e-4  # of the error, over the last step of an axis, for the grid to be extended
MOST_EXTENSIONS = 5
GAMMA_FACTORS = (1 / 16, 1 / 4, 1.0, 4.0)
LEARNED_FACTORS = (1 / 3, 1.0, 3.0)

Setting = dict[str, Any]


def expand_grid(grid: Any) -> list[Setting]:
    """The settings of a dict of lists, or of a list of such dicts, in the order of GridSearchCV."""
    settings: list[Setting] = []
    for part in [grid] if isinstance(grid, Mapping) else grid:
        if not isinstance(part, Mapping) or not all(isinstance(name, str) for name in part):
            raise ParameterError(f"param_grid must map parameters' names to lists of values, not {part!r}")
        axes = {name: _values(name, part[name]) for name in sorted(part)}
        for values in product(*axes.values()):
            settings.append(dict(zip(axes, values, strict=True)))
            if len(settings) > MOST_SETTINGS:
                raise ParameterError(f"param_grid has more than {MOST_SETTINGS:,} settings")
    if not settings:
        raise ParameterError("param_grid is empty")
    return settings


def _values(name: str, values: Any) -> list[Any]:
    """An iterator is refused, as it would be empty in a second fit."""
    is_list = isinstance(values, Collection) and np.iterable(values) and not isinstance(values, str)
    if not is_list or not len(values):
        raise ParameterError(f"param_grid needs a list of values for {name}, not {values!r}")
    return list(values)


def default_grid(
    passes: Passes, features: FeatureSettings, statistics: DataStatistics, keeps_gamma: bool
) -> list[Setting]:
    """Strengths of the whole loss, in mixes of the tube and the squares.

    The losses are sums over the rows, so one range serves any number of rows. `statistics` are the passes'.
    With `keeps_gamma`, as with a learned metric, only a factor on it varies.
    """
    sample, mixes = statistics.sample, [(0.0, 1.0), (2.0, 0.5)]
    weights = sample.weighted(None).row_weights()
    unit = rounded(1 / (weights / weights.sum() @ sample.rows.row_weights()))  # 1 over their typical size

    def losses(strengths: list[float], mixes: list[tuple[float, float]], **more: Any) -> list[Setting]:
        return [
            {"C": tube * strength, "lambda1": squares * strength, "lambda2": squares * strength, **more}
            for strength, (tube, squares) in product([unit * each for each in strengths], mixes)
        ]

    if features.has_landmarks:
        gamma = scale_gamma(statistics, features)
        metrics = [{"gamma": rounded(gamma * factor)} for factor in GAMMA_FACTORS]
        if keeps_gamma or features.learns_metric:
            factors = LEARNED_FACTORS if features.learns_metric else GAMMA_FACTORS
            metrics = (
                [{"gamma_factor": factor} for factor in factors] if isinstance(features.gamma, str) else [{}]
            )
        return [
            each for metric in metrics for each in losses([0.1, 1.0, 10.0, 100.0, 1000.0], mixes, **metric)
        ]
    if passes.n_features <= WIDE_FEATURES:
        return losses([4.0**power for power in range(-4, 6)], [(0.0, 1.0), (1.0, 0.5), (2.0, 0.125)])
    # Strong losses overfit wide data, and are slow to fit. Its own scaling, such as tf-idf, may be the best.
    strengths = [2.0**power for power in range(-5, 3)]
    per_length = scale_gamma(statistics, replace(features, scale="none"))
    as_stored = [rounded(strength * per_length) for strength in strengths]
    return losses(strengths, mixes, scale="auto") + losses(as_stored, mixes[:1], scale="none")


def beyond_edges(settings: Sequence[Setting], errors: Array) -> list[Setting]:
    """Further settings along each axis at whose end the best one lies, if the error still falls there."""
    best, further = settings[int(np.argmin(errors))], []
    for axis in AXES:
        if not (names := [name for name in axis if best.get(name)]):
            continue
        line = {
            each[names[0]] / best[names[0]]: error
            for each, error in zip(settings, errors, strict=True)
            if _in_line(each, best, names)
        }
        ratios = sorted(line)
        if len(ratios) > 1 and 1 in (ratios[0], ratios[-1]):
            inner = ratios[1] if ratios[0] == 1 else ratios[-2]
            if line[1] < (1 - LEAST_GAIN) * line[inner]:
                further += [best | {name: best[name] / inner**steps for name in names} for steps in (1, 2)]
    return further


def _in_line(setting: Setting, best: Setting, names: list[str]) -> bool:
    """Whether it differs from the best only by a common factor on these parameters."""
    factor = setting[names[0]] / best[names[0]]
    scaled = all(math.isclose(setting[name], factor * best[name]) for name in names)
    return factor > 0 and scaled and all(setting[name] == best[name] for name in best.keys() - names)


def rounded(value: float) -> float:
    return float(f"{value:.3g}")

"""With C = 0 the objective leaves epsilon open. It is then the quantile of |residual| that C > 0 gives."""

from functools import partial

import numpy as np

from ..data.chunk import Array
from ..linalg import even_parts
from ..objective import best_shift
from ..solvers.design import HELD_SAMPLE_VALUES, Design, dense_features
from ..solvers.problem import Problem
from ..system.threads import in_parallel

TUBES_AT_ONCE = 64
LEAST_SINGLE_TUBE = 1e-2  # beside a prediction's terms; a narrower tube is computed again in float64


def tube_of_sample(problem: Problem, theta: Array, outside: float) -> float:
    design = problem.design
    sizes = np.abs(problem.on_sample(theta)[0])
    return best_shift(sizes, design.sample_weights, outside * design.weight) * design.scaling.y_scale


def tubes_of_sample(design: Design, functions: Array, numbers: Array, outside: float) -> Array:
    """`tube_of_sample` for the targets with these numbers. Very many are computed in float32."""
    if not len(numbers):
        return np.zeros(0)
    scaling, weights, y = design.scaling, design.sample_weights, np.asarray(design.sample.y)
    place, singles = max(len(weights) - 1 - int(outside * len(weights)), 0), None
    if (
        len(numbers) > TUBES_AT_ONCE
        and len(weights) * design.size <= HELD_SAMPLE_VALUES
        and not design.falkon
    ):
        singles = dense_features(design.features, scaling, design.sample)
        singles -= design.mean[:-1]
        singles = singles.astype(np.float32)

    def quantiles(sizes: Array) -> Array:
        if weights.min() < weights.max():
            return np.array(
                [best_shift(each.astype(float), weights, outside * design.weight) for each in sizes]
            )
        sizes.partition(place)
        return sizes[:, place].astype(float)

    def exact(some: Array) -> Array:
        coefs, intercepts = scaling.to_stored(functions[some] * scaling.y_scale[some, None])
        errors = design.features.times(design.sample, coefs.T) + (intercepts + scaling.y_centre[some])
        return quantiles(np.abs((errors - y[:, some]).T, order="C"))

    def tubes(some: Array) -> Array:
        if singles is None:
            return exact(some)
        coefs, units = functions[some, :-1], scaling.y_scale[some]
        targets = y[:, some[0] : some[-1] + 1] if some[-1] - some[0] < len(some) else y[:, some]
        targets = targets - (functions[some] @ design.mean * units + scaling.y_centre[some])
        with np.errstate(all="ignore"):  # what float32 cannot hold is done again
            errors = singles @ coefs.T.astype(np.float32)
            errors -= np.divide(targets, units, out=targets).astype(np.float32)
            found = quantiles(np.abs(errors.T, order="C"))
        rough = ~(LEAST_SINGLE_TUBE * np.linalg.norm(coefs * reach, axis=1) < found) | np.isinf(found)
        found *= units
        if rough.any():
            found[rough] = exact(some[rough])
        return found

    reach = 0.0 if singles is None else np.abs(singles).mean(axis=0)
    parts = even_parts(numbers, TUBES_AT_ONCE)
    return np.concatenate(in_parallel([partial(tubes, part) for part in parts], design.threads))

"""A fitted model and its predictions, in the user's units."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from operator import iadd
from typing import Any

import numpy as np

from ..data import Chunk, Schema
from ..data.chunk import Array
from ..features.mapping import FeatureMap
from ..features.splines import Splines
from ..passes.jobs import NotFinite
from ..passes.local import Passes


@dataclass(frozen=True)
class Linear:
    """coef . features + intercept, on the stored columns or the kernel values. A constant has no coef.

    Several targets have a row of `coef` and an intercept each.
    """

    coef: Array | None
    intercept: Any


ZERO = Linear(None, 0.0)


@dataclass(frozen=True)
class Band:
    """A side lies factor * max(half_gap + max(its width, 0), floor) from the prediction."""

    half_gap: Linear = ZERO  # half of the upper function less the lower, in a twin model
    below: Linear = ZERO
    above: Linear = ZERO
    floor: Any = 0.0  # a number, or one for each target
    factor: Any = 1.0
    level: float | None = None  # the share of rows that it is meant to cover, if there is one

    def reach(self, half_gap: Array | float, width: Array | float) -> Array:
        return self.factor * np.maximum(half_gap + np.maximum(width, 0), self.floor)


@dataclass(frozen=True)
class LogLink:
    """The model's functions are of log(y + shift). model/log_target.py chooses these values."""

    shift: float
    floor: float  # stands in for y + shift = 0, which a stream may meet after its shift was chosen
    ceiling: float = 0.0  # above this logarithm, amounts follow the tangent of the exponential
    factor: float = 1.0
    total: float = 0.0  # of the training targets, which is the factor's weight against further rows

    def logs(self, chunk: Chunk) -> Chunk:
        """The rows with logarithms for their targets."""
        shifted = np.asarray(chunk.y) + self.shift
        return replace(chunk, y=np.log(np.where(shifted > 0, shifted, self.floor)))

    def exp(self, logs: Array) -> Array:
        return np.exp(np.minimum(logs, self.ceiling)) * (1 + np.maximum(logs - self.ceiling, 0))

    def amounts(self, logs: Array) -> Array:
        """Of predictions, or of rows of (prediction, lower, upper). The bounds hold the prediction."""
        factors = self.factor if logs.ndim == 1 else [self.factor, 1, 1]
        amounts = np.maximum(self.exp(logs) * factors - self.shift, 0)
        if logs.ndim == 2:
            np.minimum(amounts[:, 1], amounts[:, 0], out=amounts[:, 1])
            np.maximum(amounts[:, 2], amounts[:, 0], out=amounts[:, 2])
        return amounts


@dataclass(frozen=True)
class Summary:
    """How the fit went. What a solver did not compute is None."""

    rows: int
    passes: int
    objective: float | None = None
    duality_gap: float | None = None
    converged: bool | None = None
    epsilon: float | None = None
    gaps: tuple[tuple[int, float], ...] = ()  # (passes, gap), each time that the gap was known
    skipped: int = 0  # rows that were read but not trained on, and that `rows` leaves out
    methods: tuple[str, ...] = ()  # that ran
    stop: str | None = None  # why they ended: a value of `Stop`
    factors: tuple[float, float] = (1.0, 1.0)  # the strength, and the further factor on the hinges
    chosen: dict[str, float | str] | None = None  # the loss's weights, strength included, and `outliers`
    plan: dict[str, Any] | None = None  # from `Plan.describe`
    # With kernel="auto": each kind's "parameters", and its held-out "rmse" after training on so many "rows".
    kinds: tuple[dict[str, Any], ...] = ()  # the one that was chosen is first
    near_copy_groups: int = 0  # that were kept together wherever rows were held out


@dataclass(frozen=True)
class Model:
    kind: str  # "madr", "tsvr", "tpisvr" or "pinsvr"
    parameters: dict[str, Any]  # the estimator's
    schema: Schema
    features: FeatureMap
    prediction: Linear
    band: Band
    summary: Summary
    # Named arrays that are saved with the model but that prediction does not use.
    extras: dict[str, Array] = field(default_factory=dict)
    link: LogLink | None = None
    splines: Splines | None = None  # if set, the coefficients and `extras` are of its features
    by_target: dict[str, Array] = field(default_factory=dict)  # of several: see model/targets.py

    @property
    def n_targets(self) -> int:
        return len(self.prediction.intercept) if self.by_target else 1

    @property
    def is_linear(self) -> bool:
        return not (self.features.kernel or self.splines)

    @property
    def kernel_name(self) -> str:
        return kernel.name if (kernel := self.features.kernel) else "spline" if self.splines else "linear"

    @property
    def row_cost(self) -> float:
        further = 2 * self.n_targets + np.asarray(self.prediction.coef).size / 50 if self.by_target else 0.0
        return further + (each.row_cost if (each := self.features.kernel or self.splines) else 0.0)

    def predict_chunk(self, chunk: Chunk, interval: bool = False) -> Array:
        """Predictions; or with `interval`, rows of (prediction, lower, upper). Dropped rows get NaN.

        Several targets are the second axis.
        """
        if interval:
            prediction, half_gap, below, above = self._evaluate(chunk, *self._interval_terms)
            result = np.empty((3, *prediction.shape))  # each part is contiguous
            result = result.T if result.ndim == 2 else result.transpose(1, 2, 0)
            result[..., 0] = prediction
            np.subtract(prediction, self.band.reach(half_gap, below), out=result[..., 1])
            np.add(prediction, self.band.reach(half_gap, above), out=result[..., 2])
        else:
            (result,) = self._evaluate(chunk, *self._prediction_terms)
        if self.link:
            result = self.link.amounts(result)
        if chunk.dropped is not None:
            result[chunk.dropped] = np.nan
        return result

    def predict_chunks(self, passes: Passes, interval: bool = False) -> Iterator[Array]:
        """`predict_chunk` over a data set, in row order."""
        predict = partial(self.predict_chunk, interval=interval)
        for part in passes.for_results(self.n_targets).map(predict, self.row_cost):
            with passes.paused():
                yield part

    @cached_property
    def read_row(self) -> Callable[[Mapping[Any, Any]], Chunk | None]:
        """A dict as a chunk of one row, or None unless that is straightforward."""
        from ..data.encoding.row import RowReader

        return RowReader(self.schema) if self.schema.raw.feature_names else lambda _: None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name in self.__dataclass_fields__}

    @cached_property
    def _prediction_terms(self) -> tuple[list[Linear], Array]:
        return _stacked([self.prediction])

    @cached_property
    def _interval_terms(self) -> tuple[list[Linear], Array]:
        return _stacked([self.prediction, self.band.half_gap, self.band.below, self.band.above])

    def _evaluate(self, chunk: Chunk, functions: list[Linear], coefs: Array) -> list[Any]:
        products: Any
        if self.by_target:
            products = np.hsplit(self.features.times(chunk, coefs), coefs.shape[1] // self.n_targets)
        else:
            products = (
                self.splines.times(chunk, coefs) if self.splines else self.features.rows(chunk).times(coefs)
            )
        # A value that is not finite shows in a linear prediction. A kernel or a spline can hide it.
        inputs = 0 if self.is_linear else chunk.values.sum(dtype=float)
        outputs = products[0, 0] if chunk.n_rows == 1 and not self.by_target else products[0].sum()
        if not math.isfinite(outputs + inputs):
            raise NotFinite
        remaining = iter(products)
        return [
            each.intercept if each.coef is None else iadd(next(remaining), each.intercept)
            for each in functions
        ]


def _stacked(functions: list[Linear]) -> tuple[list[Linear], Array]:
    """With a row for each function's coefficients, or for several targets a column for each one's."""
    coefs = [each.coef for each in functions if each.coef is not None]
    if coefs[0].ndim == 2:
        return functions, np.ascontiguousarray((coefs[0] if len(coefs) == 1 else np.vstack(coefs)).T)
    return functions, np.ascontiguousarray(coefs[0][None] if len(coefs) == 1 else coefs)

"""What all the estimators share: the common parameters, fitting, prediction and saving."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np

from ..data import Dataset, as_dataset
from ..data.chunk import Array
from ..errors import ConvergenceWarning, ParameterError
from ..fitting import Recipe, fit_model
from ..metrics import Scoring
from ..model import Model
from ..model_file import save_model
from ..objective import Loss
from ..output import Path
from ..passes import Passes
from ..preparation import FeatureSettings
from ..progress import Monitor
from ..resources import Resources
from ..training import SolverSettings
from .parameters import (
    COUNT,
    FLAG,
    NON_NEGATIVE,
    POSITIVE,
    Rule,
    check_parameters,
    integer,
    number,
    one_of,
    parameter,
)

_GAMMA = Rule(
    '"scale" or a number above 0',
    lambda value: value == "scale" if isinstance(value, str) else POSITIVE.accepts(value),
    lambda text: text if text == "scale" else float(text),
)
_FRACTION = number("a number between 0 and 1", lambda value: 0 < value < 1)
_SIZE = Rule('a size such as "512MB"', lambda value: isinstance(value, str | Real), str)
_THREADS = integer("a whole number other than 0", lambda value: value != 0).or_none()
_SEED = integer("a whole number from 0 to 2^32 - 1", lambda value: 0 <= value < 2**32).or_none()


@dataclass(kw_only=True, eq=False, repr=False)
class Estimator:
    """A subclass adds the parameters of its loss. The fitted state is `model_`."""

    kind: ClassVar[str]

    scale: str = parameter("auto", one_of("auto", "standard", "none"), "how columns and target are scaled")
    solver: str = parameter(
        "dcd", one_of("dcd", "asgd"), "dcd ends on a certified gap; asgd takes fixed passes"
    )
    tol: float = parameter(1e-4, _FRACTION, "the relative duality gap at which dcd stops")
    max_passes: int | None = parameter(
        None, COUNT.or_none(), "the most solver passes (5 for asgd, 5000 for dcd)"
    )
    kernel: str = parameter("linear", one_of("linear", "rbf", "poly"), "the kernel")
    gamma: float | str = parameter("scale", _GAMMA, "the kernel's coefficient, on scaled columns")
    degree: int = parameter(
        3, integer("from 1 to 20", lambda value: 1 <= value <= 20), "the polynomial's degree"
    )
    coef0: float = parameter(1.0, NON_NEGATIVE, "the polynomial's constant")
    n_components: int = parameter(1000, COUNT, "the kernel's landmarks; as many as rows is the exact kernel")
    coverage: float | None = parameter(
        None, _FRACTION.or_none(), "calibrate intervals to cover this share of rows"
    )
    memory: str | float = parameter("1GB", _SIZE, "the cap on working memory")
    n_jobs: int | None = parameter(-1, _THREADS, "threads; -1 means one for each core")
    random_state: int | None = parameter(0, _SEED, "the seed")
    verbose: bool = parameter(False, FLAG, "show progress", command_line=False)
    warm_start: bool = parameter(False, FLAG, "start from the last fit", command_line=False)

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit arrays, a path, a list of paths, an `open_dataset`, or chunks of (X, y[, weights])."""
        self.recipe()
        with as_dataset(X, y, sample_weight, resources=self.resources()) as dataset:
            self.fit_dataset(dataset, Monitor())
        summary = self.model_.summary
        if summary.converged is False:
            warnings.warn(shortfall(self.model_), ConvergenceWarning, stacklevel=2)
        return self

    def fit_dataset(self, dataset: Dataset, monitor: Monitor) -> Self:
        recipe, start = self.recipe(), getattr(self, "model_", None) if self.warm_start else None
        dataset.reuse()
        monitor.begin(dataset.n_rows)
        with Passes(dataset, self.resources(), monitor.rows_done) as passes:
            return self.adopt(fit_model(passes, dataset.schema, recipe, monitor, start))

    def adopt(self, model: Model) -> Self:
        """Take this as the fitted model, and set the fitted attributes."""
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)
        summary, schema = model.summary, model.schema
        self.model_ = model
        self.epsilon_, self.objective_, self.duality_gap_ = (
            summary.epsilon,
            summary.objective,
            summary.duality_gap,
        )
        self.converged_, self.n_passes_, self.n_features_in_ = (
            summary.converged,
            summary.passes,
            schema.n_features,
        )
        if schema.feature_names:
            self.feature_names_in_ = np.array(schema.feature_names, object)
        if model.features.kernel is None:
            self.coef_, self.intercept_ = model.prediction.coef, model.prediction.intercept
        return self

    def predict(self, X: Any) -> Array:
        return self._predict(X, interval=False)

    def predict_interval(self, X: Any) -> Array:
        """The lower and the upper bound of each row: shape (n, 2)."""
        return self._predict(X, interval=True)[:, 1:]

    def evaluate(self, X: Any, y: Any = None, sample_weight: Any = None) -> dict[str, Any]:
        """The scores that `madr-stream evaluate` prints."""
        scoring = Scoring(self.fitted_model())
        with self._passes(X, y, sample_weight, need_target=True) as passes:
            return scoring.scores(passes.run([scoring])[0])

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """R squared."""
        return self.evaluate(X, y, sample_weight)["r2"]

    def save(self, path: Path) -> None:
        save_model(self.fitted_model(), path)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def set_params(self, **parameters: Any) -> Self:
        if unknown := parameters.keys() - self.get_params().keys():
            raise ParameterError(f"{type(self).__name__} has no parameter {', '.join(sorted(unknown))}")
        vars(self).update(parameters)
        return self

    def __repr__(self) -> str:
        values = {each.name: (repr(getattr(self, each.name)), repr(each.default)) for each in fields(self)}
        changed = [f"{name}={value}" for name, (value, default) in values.items() if value != default]
        return f"{type(self).__name__}({', '.join(changed)})"

    def resources(self) -> Resources:
        return Resources.parse(self.memory, self.n_jobs)

    def recipe(self) -> Recipe:
        """The parameters, checked."""
        check_parameters(self)
        seed = int(
            np.random.default_rng().integers(2**32) if self.random_state is None else self.random_state
        )
        kernel = self.kernel, self.gamma, int(self.degree), self.coef0, int(self.n_components)
        features = FeatureSettings(self.scale, *kernel, seed)
        solver = SolverSettings(self.solver, float(self.tol), self.max_passes)
        return Recipe(
            self.kind, self.get_params(), self._losses(), features, solver, self._level(), self.coverage
        )

    def fitted_model(self) -> Model:
        if not hasattr(self, "model_"):
            raise ValueError(f"this {type(self).__name__} is not fitted yet; call fit first")
        return self.model_

    def _losses(self) -> list[Loss]:
        raise NotImplementedError

    def _level(self) -> float | None:
        """The share of rows that the model's own band is meant to cover."""
        return None

    @contextmanager
    def _passes(
        self, X: Any, y: Any = None, weights: Any = None, need_target: bool = False
    ) -> Iterator[Passes]:
        schema, resources = self.fitted_model().schema, self.resources()
        with (
            as_dataset(X, y, weights, resources=resources, schema=schema, need_target=need_target) as dataset,
            Passes(dataset, resources) as passes,
        ):
            yield passes

    def _predict(self, X: Any, interval: bool) -> Array:
        with self._passes(X) as passes:
            result, start = np.empty((passes.n_rows, 3) if interval else passes.n_rows), 0
            for part in self.model_.predict_chunks(passes, interval):
                result[start : start + len(part)] = part
                start += len(part)
        return result


def shortfall(model: Model) -> str:
    """What to tell the user of a fit that did not converge."""
    summary = model.summary
    return (
        f"the fit stopped after {summary.passes} passes with a duality gap of {summary.duality_gap:.2g}, "
        f"above tol={model.parameters['tol']:g}; raise max_passes or memory, or lower C"
    )

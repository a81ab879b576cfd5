"""The parameters that all the estimators share, and the settings of a fit that follow from them."""

import os
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.random import RandomState

from ..errors import ParameterError
from ..fit.settings import FeatureSettings, FitSettings
from ..model.arrays import KERNELS, MAX_DEGREE, SMOOTHNESSES
from ..model.targets import require_one_target
from ..objective import Loss
from ..plan.planner import SolverSettings
from ..system.output import Path
from ..system.resources import Resources
from .compatibility import Regressor
from .parameters import (
    COUNT,
    FLAG,
    FRACTION,
    GAMMA,
    INTERACTIONS,
    NON_NEGATIVE,
    POSITIVE,
    RESOURCES,
    Rule,
    check_parameters,
    integer,
    number,
    one_of,
    parameter,
    positive_or,
)

_PATH = Rule("a path", lambda value: isinstance(value, str | os.PathLike), str).or_none()
_WHOLE_SEED = integer("a whole number from 0 to 2^32 - 1", lambda value: 0 <= value < 2**32).or_none()
_SEED = replace(
    _WHOLE_SEED, accepts=lambda value: isinstance(value, RandomState) or _WHOLE_SEED.accepts(value)
)
_DEGREE = integer(f"from 1 to {MAX_DEGREE}", lambda value: 1 <= value <= MAX_DEGREE)


@dataclass(kw_only=True, eq=False, repr=False)
class Configured(Regressor):
    """A subclass adds the parameters of its loss."""

    kind: ClassVar[str]
    # The loss's weights where they are None. If all are, the fit is automatic.
    _USUAL: ClassVar[dict[str, float]]

    scale: str = parameter("auto", one_of("auto", "standard", "none"), "how columns and target are scaled")
    log_target: bool = parameter(
        False, FLAG, "fit the logarithm of a skewed amount, and predict in its units"
    )
    strength: float | str | None = parameter(
        None,
        positive_or("auto").or_none(),
        "a factor on the whole loss, or auto (in an automatic fit auto, else 1)",
    )
    outliers: str | None = parameter(
        None,
        one_of("skip", "keep").or_none(),
        "what rows with wild values get (in an automatic fit skip, else keep)",
    )
    solver: str = parameter(
        "dcd", one_of("dcd", "asgd"), "the method: dcd ends on a certified gap; asgd takes fixed passes"
    )
    tol: float = parameter(1e-4, FRACTION, "the relative duality gap at which dcd stops")
    max_passes: int | None = parameter(
        None, COUNT.or_none(), "the most solver passes (5 for asgd, 5000 for dcd)"
    )
    kernel: str = parameter(
        "linear",
        one_of("linear", "spline", *KERNELS, "auto"),
        "the kernel; auto compares them on held-out rows",
    )
    interactions: Any = parameter(
        20, INTERACTIONS, "the most pairs of columns that splines may combine, or the pairs: a:b,a:c"
    )
    gamma: Any = parameter(
        None,
        GAMMA,
        "the kernel's metric, on scaled columns: learn (a width for each column), learn-full (a linear map), "
        "scale, or its values (learn for rbf and matern under scale auto, else scale)",
    )
    gamma_factor: float = parameter(1.0, POSITIVE, "a factor on a gamma that comes from the data")
    smoothness: float = parameter(
        1.5, number("0.5, 1.5 or 2.5", lambda value: value in SMOOTHNESSES), "the Matern kernel's order"
    )
    degree: int = parameter(3, _DEGREE, "the polynomial's degree")
    coef0: float = parameter(1.0, NON_NEGATIVE, "the polynomial's constant")
    n_components: int = parameter(1000, COUNT, "the kernel's landmarks; as many as rows is the exact kernel")
    coverage: float | None = parameter(
        None, FRACTION.or_none(), "calibrate intervals to cover this share of rows"
    )
    memory: str | float = parameter(*RESOURCES["memory"])
    n_jobs: int | None = parameter(*RESOURCES["n_jobs"])
    random_state: int | RandomState | None = parameter(0, _SEED, "the seed")
    checkpoint: Path | None = parameter(
        None, _PATH, "save the state here after each pass, and resume from it"
    )
    verbose: bool = parameter(False, FLAG, "show progress", command_line=False)
    warm_start: bool = parameter(False, FLAG, "start from the last fit", command_line=False)

    def _resources(self) -> Resources:
        return Resources.parse(self.memory, self.n_jobs)

    def _settings(self) -> FitSettings:
        """Check the parameters, and derive the settings of a fit."""
        check_parameters(self)
        source = RandomState() if self.random_state is None else self.random_state
        seed = int(source.randint(2**32, dtype=np.int64) if isinstance(source, RandomState) else source)
        parameters, automatic = self.get_params(), self._is_automatic()
        terms = self._terms(parameters)
        strength = self.strength or ("auto" if automatic else 1.0)
        features = self._feature_settings(seed)
        solver = SolverSettings(self.solver, float(self.tol), self.max_passes)
        del parameters["checkpoint"]  # a path has no place in a saved model
        if isinstance(self.random_state, RandomState):
            parameters["random_state"] = seed
        return FitSettings(
            self.kind,
            parameters,
            tuple(self._losses(**terms)),
            features,
            solver,
            self._level(),
            self.coverage,
            strength=None if isinstance(strength, str) else float(strength),
            free_mix=automatic and self._has_free_mix(),
            skips_wild=self.outliers == "skip" or (automatic and self.outliers is None),
            terms=terms,
        )

    def _feature_settings(self, seed: int) -> FeatureSettings:
        gamma = self.gamma
        if gamma is None:
            gamma = "learn" if self.kernel in ("rbf", "matern") and self.scale == "auto" else "scale"
        if isinstance(self.interactions, list | tuple):
            pairs = (
                (each if isinstance(each, str) else int(each) for each in pair) for pair in self.interactions
            )
            interactions: Any = tuple(map(tuple, pairs))
        else:
            interactions = int(self.interactions)
        features = FeatureSettings(
            scale=self.scale,
            kernel=self.kernel,
            gamma=gamma,
            degree=int(self.degree),
            coef0=self.coef0,
            n_components=int(self.n_components),
            seed=seed,
            smoothness=float(self.smoothness),
            gamma_factor=float(self.gamma_factor),
            interactions=interactions,
        )
        if not isinstance(gamma, str):
            return features.with_gamma(gamma)
        if self.kernel == "poly" and features.learns_metric:
            raise ParameterError(f'gamma="{gamma}" needs kernel="rbf" or "matern"; for "poly" use "scale"')
        return features

    def _terms(self, parameters: dict[str, Any]) -> dict[str, float]:
        """The loss's weights, before any strength."""
        return {
            name: float(usual if parameters[name] is None else parameters[name])
            for name, usual in self._USUAL.items()
        }

    def _is_automatic(self) -> bool:
        return self.scale != "none" and all(getattr(self, name) is None for name in self._USUAL)

    def _has_free_mix(self) -> bool:
        return False

    def _losses(self, **terms: float) -> list[Loss]:
        raise NotImplementedError

    def _level(self) -> float | None:
        """The nominal coverage of the model's uncalibrated band."""
        return None

    def _require_suits(self, n_targets: int) -> None:
        """Refuse several targets if a setting takes only one."""
        if not self._TAKES_MANY_TARGETS:
            require_one_target(
                n_targets, type(self).__name__, "use MADRRegressor (--model madr), or fit each by itself"
            )
        if self.kernel in ("spline", "auto"):
            require_one_target(
                n_targets, f'kernel="{self.kernel}"', "use another kernel, or fit each by itself"
            )
        if self.log_target:
            require_one_target(n_targets, "log_target", "take the logarithms yourself, or fit each by itself")
        if self.checkpoint is not None:
            require_one_target(n_targets, "checkpoint", "leave it out")

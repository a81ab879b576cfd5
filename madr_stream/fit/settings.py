"""The settings of a fit, apart from the estimator that holds them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..automatic.choice import Choice, Evidence
from ..model.arrays import KERNELS
from ..model.model import Model
from ..objective import Loss
from ..plan.planner import SolverSettings
from ..plan.shape import Shape


@dataclass(frozen=True)
class FeatureSettings:
    scale: str = "auto"  # the estimators' values; or "centre", for features that are scaled already
    kernel: str = "linear"
    gamma: float | str | tuple[Any, ...] = "scale"  # an array is nested tuples, so that settings hash
    degree: int = 3
    coef0: float = 1.0
    n_components: int = 1000
    seed: int = 0
    smoothness: float = 1.5
    gamma_factor: float = 1.0  # on a gamma that the data gives
    interactions: int | tuple[tuple[int | str, ...], ...] = 20

    @property
    def has_landmarks(self) -> bool:
        return self.kernel in KERNELS

    @property
    def learns_metric(self) -> bool:
        return self.has_landmarks and self.gamma in ("learn", "learn-full")

    def with_gamma(self, gamma: Any) -> "FeatureSettings":
        """From a number, a vector or a matrix. A matrix is made symmetric."""
        values = np.asarray(gamma, float)
        if values.ndim == 2:
            return replace(self, gamma=tuple(map(tuple, ((values + values.T) / 2).tolist())))
        return replace(self, gamma=tuple(values.tolist()) if values.ndim else float(values))

    def shape(self, stored: Shape) -> Shape:
        return stored.with_landmarks(self.n_components) if self.has_landmarks else stored


@dataclass(frozen=True)
class FitSettings:
    """All that decides a model but the data."""

    kind: str
    parameters: dict[str, Any]
    losses: tuple[Loss, ...]  # one, or the lower and the upper side; epsilon is in the user's units
    features: FeatureSettings
    solver: SolverSettings
    level: float | None = None  # what the model's own band is meant to cover
    coverage: float | None = None
    strength: float | None = 1.0  # a factor on the losses; None if the data chooses it
    free_mix: bool = False  # whether the data may change the hinges' weight against the squares'
    skips_wild: bool = False
    terms: dict[str, float] = field(default_factory=dict)  # the parameters that the strength multiplies
    choice: Choice = Choice()  # that has been applied to the losses and the terms

    @property
    def outliers(self) -> str:
        return "skip" if self.skips_wild else "keep"

    def with_seed(self, seed: int) -> "FitSettings":
        return replace(self, features=replace(self.features, seed=seed))

    def choose(self, evidence: Callable[[], Evidence]) -> Choice:
        """`evidence` is called only if there is something to choose."""
        if self.strength and not self.free_mix:
            return Choice(self.strength)
        choice = evidence().choose(self.losses[0], self.free_mix, self.solver.solver == "asgd")
        return replace(choice, strength=self.strength or choice.strength)

    def given(self, choice: Choice) -> "FitSettings":
        """The settings that leave nothing to choose."""
        return replace(
            self,
            losses=tuple(map(choice.apply, self.losses)),
            strength=1.0,
            free_mix=False,
            terms=self.terms_under(choice),
            choice=choice,
        )

    def plain(self) -> "FitSettings":
        """With the default features and the same seed, to screen rows whatever the model."""
        return replace(self, features=FeatureSettings(seed=self.features.seed))

    def terms_under(self, choice: Choice) -> dict[str, Any]:
        return {
            name: value * choice.strength * (choice.tube if name == "C" else 1)
            for name, value in self.terms.items()
        }

    def resumed(self, fitted: Model, least_strength: float = 0.0) -> "FitSettings":
        """With the choice of a model that further rows go on from."""
        strength, tube = fitted.summary.factors
        return self.given(
            Choice(self.strength or max(strength, least_strength), tube if self.free_mix else 1.0)
        )

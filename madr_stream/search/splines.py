"""A search with `kernel="spline"`. Splines are chosen from targets, so each fold chooses its own."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..automatic.choice import Choice
from ..data import Schema
from ..features.variables import combined_columns
from ..fit.data_statistics import DataStatistics, gather_statistics
from ..fit.settings import FeatureSettings, FitSettings
from ..fit.splines import ChosenSplines, Expanding, choose
from ..passes.local import Passes
from ..plan.splines import plan_splines
from .fold_fits import OnFits
from .folds import Fold
from .grid import Setting, rounded
from .validation import Validation, cross_validate

FACTORS = (1 / 4, 1 / 2, 1.0, 2.0, 4.0)  # on the automatic strength
# The squares alone, and the mix that a fit would take.
SPLINE_MIXES: tuple[Setting, ...] = (
    {"C": 0.0, "lambda1": 1.0, "lambda2": 1.0, "strength": "auto"},
    {"strength": "auto"},
)
MORE_PAIRS = 2.5  # times as many, if the choice took all that it was allowed


@dataclass(eq=False)
class SplineSearch:
    passes: Passes
    schema: Schema
    penalties: dict[FeatureSettings, float] = field(default_factory=dict)  # of the default grid's centres

    def default_grid(
        self, statistics: DataStatistics, mixes: Sequence[FitSettings], keeps_pairs: bool
    ) -> list[Setting]:
        """Strengths around the automatic one of each mix, which differs a thousandfold between tables."""
        features = mixes[0].features
        settings, n_pairs = self._around(statistics, features, mixes)
        if keeps_pairs or not isinstance(most := features.interactions, int) or n_pairs < most:
            return settings
        more = int(MORE_PAIRS * most)
        further, _ = self._around(statistics, replace(features, interactions=more), mixes)
        return [
            each | {"interactions": n} for n, some in ((most, settings), (more, further)) for each in some
        ]

    def validate(
        self, candidates: Sequence[FitSettings], folds: Sequence[Fold], on_fits: OnFits
    ) -> Validation:
        """The candidates have the same `features`. On a fold they share its splines, and their passes."""
        results = [self._on_fold(candidates, fold, lambda n: on_fits(n / len(folds))) for fold in folds]
        scores = {name: np.hstack([each.scores[name] for each in results]) for name in results[0].scores}
        return Validation(scores, np.hstack([each.finished for each in results]))

    def _on_fold(self, candidates: Sequence[FitSettings], fold: Fold, on_fits: OnFits) -> Validation:
        features = candidates[0].features
        chosen = self._choose(gather_statistics(self.passes, features, [fold.train]), features)
        # Other splines have other scales. A setting of the default grid is a multiple of the automatic
        # strength, and so it is on each fold.
        own = chosen.evidence.residuals.ridge.penalty
        factor = Choice(self.penalties.get(features, own) / own)
        linear = [chosen.linear(each).given(factor) for each in candidates]
        expanded = self.passes.viewed(Expanding(chosen.splines))
        del chosen
        return cross_validate(expanded, linear, [fold], on_fits)

    def _around(
        self, statistics: DataStatistics, features: FeatureSettings, mixes: Sequence[FitSettings]
    ) -> tuple[list[Setting], int]:
        """Also gives the number of pairs of columns that were chosen."""
        chosen = self._choose(statistics, features)
        self.penalties[features] = chosen.evidence.residuals.ridge.penalty
        centres = (chosen.linear(mix).terms for mix in mixes)
        settings = [
            {name: rounded(value) * factor for name, value in centre.items()}
            for centre in centres
            for factor in FACTORS
        ]
        return settings, sum(len(each) > 1 for each in combined_columns(self.schema, chosen.splines))

    def _choose(self, statistics: DataStatistics, features: FeatureSettings) -> ChosenSplines:
        plan = plan_splines(self.passes.shape, self.passes.resources)
        return choose(self.passes, self.schema, statistics, features, plan)

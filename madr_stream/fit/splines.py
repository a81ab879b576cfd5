"""`kernel="spline"`: the splines are chosen on a sample, and the fit is a linear one on their features."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace

import numpy as np

from ..automatic.choice import Choice, Evidence, effective_rows
from ..automatic.splines.choice import choose_splines
from ..automatic.wild import WildRows
from ..data import Chunk, Schema
from ..data.chunk import densified
from ..features.mapping import FeatureMap
from ..features.scaling import Scaling
from ..features.splines import Splines
from ..features.statistics import Sample, draw_sample
from ..features.variables import variables_of
from ..model.anova import thinned, with_effects
from ..model.model import Band, Linear, Model, Summary
from ..model.training_statistics import with_fills
from ..passes.local import Passes
from ..passes.views import Reshaping
from ..plan.shape import Shape
from ..plan.splines import SplinePlan, plan_splines
from ..progress import Monitor
from ..system.calls import return_freed_memory
from .calibration import HoldOut
from .checkpoint import Checkpoint
from .data_statistics import DataStatistics
from .interactions import listed_pairs, warn_of_unused_pairs
from .prepare import prepare_linear
from .screening import screen
from .settings import FeatureSettings, FitSettings


@dataclass(frozen=True, eq=False)
class Expanding(Reshaping):
    """As a view of the rows, it puts the splines' features, rounded to float32, in place of the variables."""

    splines: Splines

    def __call__(self, chunk: Chunk) -> Chunk:
        return self.splines(chunk, np.float32)

    def shape(self, stored: Shape) -> Shape:
        width, dense = self.splines.width, 8 * stored.n_columns
        sparse = replace(stored, values_per_row=width, row_bytes=8 * width + 24 + dense, sparse=True)
        return replace(sparse, n_columns=self.splines.n_features, overlapping=True)


@dataclass(frozen=True)
class ChosenSplines:
    splines: Splines
    evidence: Evidence
    rows: Chunk  # on which to measure the effects

    def linear(self, settings: FitSettings) -> FitSettings:
        """The settings of the fit on the splines' features, with nothing left to choose."""
        return on_splines(settings.given(settings.choose(lambda: self.evidence)))

    def first_guess(self, settings: FitSettings) -> Model:
        """The sample's ridge regression on the splines' features, as a warm start."""
        design, residuals = self.evidence.design, self.evidence.residuals
        coef, unit = residuals.ridge.coef * design.scaling.y_scale, design.scaling.y_scale
        centre = self.splines.times(design.sample, coef[None])[0] - design.sample.y
        prediction = Linear(coef, -float(centre @ design.sample_weights) / design.weight)
        loss = settings.losses[0]
        outside = loss.width_cost / loss.cap if loss.learns_epsilon else 0.5
        low, high = residuals.quantiles(np.array([outside / 2, 1 - outside / 2]))
        summary = Summary(0, 0, epsilon=float(high - low) / 2 * unit)
        return Model(settings.kind, {}, Schema(len(coef)), FeatureMap(), prediction, Band(), summary)


def on_splines(settings: FitSettings) -> FitSettings:
    """For rows that are screened already, and whose features have their scales."""
    scale = "none" if settings.features.scale == "none" else "centre"
    return replace(settings, features=FeatureSettings(scale, seed=settings.features.seed), skips_wild=False)


def choose(
    passes: Passes, schema: Schema, statistics: DataStatistics, settings: FeatureSettings, plan: SplinePlan
) -> ChosenSplines:
    """From the rows that `statistics` describe. It takes one pass."""
    sample = _drawn(passes, statistics, settings.seed, plan)
    described = thinned(sample.weighted(None))
    # Copies of a row are one row's evidence, however many there are.
    keys = replace(statistics.keys(settings.seed), sample=sample.rows)
    copies, rows = keys.copies_per_row(passes.n_rows), keys.distinct(sample.numbers)
    rows, y = rows[np.argsort(sample.numbers[rows])], np.asarray(sample.rows.y)
    weights = sample.weighted(None).row_weights()[rows]
    matrix, own = sample.rows.take(rows).matrix(), sample.rows.row_weights()[rows]
    columns = np.ascontiguousarray(densified(matrix).T, float)
    del matrix, sample, keys
    design = prepare_linear(passes, statistics, settings, FeatureMap()).designs[0]
    unit, y = float(np.std(y[rows] / np.abs(y).max()) * np.abs(y).max()) if y.any() else 0.0, y[rows]
    found = choose_splines(
        variables_of(schema),
        columns,
        Scaling.of("auto", *statistics.moments[0]).multiplier,
        (y - y.mean()) / (unit or 1),
        weights / weights.max(),
        listed_pairs(schema, settings.interactions),
        plan.most_features,
        passes.resources.threads,
    )
    n_rows = effective_rows(design, statistics.sample.rows)
    residuals = found.for_all_rows(
        (unit or 1) / design.scaling.y_scale,
        copies * float(own @ np.asarray(found.noise_weights)),
        min(len(y) * copies / n_rows, 1),
    )
    return ChosenSplines(
        found.splines, Evidence(residuals, design, n_rows, plentiful=False, needs_smooth=True), described
    )


def _drawn(passes: Passes, statistics: DataStatistics, seed: int, plan: SplinePlan) -> Sample:
    return draw_sample(passes, plan.sample_rows, seed + 5, statistics.sampled)


def fit_splines(
    passes: Passes,
    schema: Schema,
    settings: FitSettings,
    monitor: Monitor,
    start: Model | None,
    checkpoint: Checkpoint | None,
    on_wild: Callable[[WildRows], None] | None,
    fit_linear: Callable[..., Model],
) -> Model:
    """`fit_linear` is `fit_model`, with this fit's checkpoint and plan."""
    plan, seed = plan_splines(passes.shape, passes.resources), settings.features.seed
    listed_pairs(schema, settings.features.interactions)  # a wrong name is refused before any pass
    hold_out = HoldOut.for_fit(passes.n_rows, settings)
    screened = screen(passes, settings, hold_out, splits=hold_out is not None)
    if screened.wild and on_wild:
        on_wild(screened.wild)
    monitor.stage("choosing the splines")
    return_freed_memory()  # here and below: or each step's sample would add to the next one's peak
    if checkpoint and (saved := checkpoint.choices.get("splines")):
        splines, guess = Splines.from_dict(saved["splines"]), None
        linear = on_splines(settings.given(Choice(**saved["choice"])))
        if splines.n_variables != passes.n_features:
            raise checkpoint.of_other_data()
        rows = thinned(_drawn(screened.passes, screened.statistics, seed, plan).weighted(None))
    else:
        chosen = choose(screened.passes, schema, screened.statistics, settings.features, plan)
        splines, linear = chosen.splines, chosen.linear(settings)
        guess, rows = chosen.first_guess(linear), chosen.rows
        del chosen
    return_freed_memory()
    if checkpoint:
        checkpoint.choices["splines"] = {"splines": asdict(splines), "choice": asdict(linear.choice)}
    warn_of_unused_pairs(schema, settings.features.interactions, splines)
    passes = (screened.passes.viewed(_with_keys) if hold_out else screened.passes).viewed(Expanding(splines))
    start = replace(start, splines=None) if start and start.splines == splines else guess
    model = fit_linear(passes, Schema(splines.n_features), linear, monitor, start, n_skipped=screened.n_wild)
    summary = replace(
        model.summary,
        factors=(linear.choice.strength, linear.choice.tube),
        chosen=(model.summary.chosen or {}) | {"outliers": settings.outliers},
        near_copy_groups=screened.statistics.n_groups,
    )
    schema = with_fills(schema, screened.statistics.moments[0][0])
    return with_effects(replace(model, schema=schema, splines=splines, summary=summary), rows)


def _with_keys(chunk: Chunk) -> Chunk:
    """So that the linear fit holds out the same rows."""
    return replace(chunk, keys=chunk.row_keys())

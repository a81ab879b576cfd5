"""A model of several targets: each one's own figures, each one's own model, and one model from many."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..data import Schema
from ..data.chunk import Array
from ..errors import ParameterError
from .model import Band, Linear, Model, Summary

_OWN_EXTRAS = ("overlaps",)  # which have a row for each target
_FACTORS = ("strength", "tube")
_TYPES = {"objective": float, "duality_gap": float, "converged": bool, "epsilon": float, "passes": int}
_TYPES |= {"skipped": int}


def target_names(schema: Schema, count: int) -> tuple[str, ...]:
    """Those without names are y0, y1, ..."""
    return schema.targets if len(schema.targets) == count else tuple(f"y{j}" for j in range(count))


def require_one_target(count: int, what: str, remedy: str = "fit each target by itself") -> None:
    if count > 1:
        raise ParameterError(f"{what} is for one target, and here there are {count:,}; {remedy}")


def with_figures(model: Model, figures: dict[str, Array]) -> Model:
    """The summary then speaks for all: it has the sum of the objectives, and the worst of the rest."""
    summary = replace(model.summary, epsilon=None, objective=None, duality_gap=None, converged=None)
    summary = replace(summary, passes=int(figures["passes"].max()), skipped=int(figures["skipped"].max()))
    if "objective" in figures:
        objective, gap = float(figures["objective"].sum()), float(figures["duality_gap"].max())
        summary = replace(
            summary, objective=objective, duality_gap=gap, converged=bool(figures["converged"].all())
        )
    chosen = {name: value for name, value in (summary.chosen or {}).items() if name not in figures}
    rows = model.summary.rows + model.summary.skipped - summary.skipped
    summary = replace(summary, rows=rows, chosen=chosen, factors=(1.0, 1.0))
    return replace(model, summary=summary, by_target=figures)


def loss_weights(model: Model) -> dict[str, Array]:
    """Each target's `C` and the like, strength included."""
    return {name: each for name, each in model.by_target.items() if name not in (*_TYPES, *_FACTORS)}


def of_target(model: Model, number: int) -> Model:
    if model.n_targets == 1:
        return model

    def own(value: Any) -> float:
        return float(value[number] if np.ndim(value) else value)

    def function(each: Linear) -> Linear:
        return Linear(None if each.coef is None else each.coef[number], own(each.intercept))

    figures, band = model.by_target, model.band
    facts: Any = {name: kind(figures[name][number]) for name, kind in _TYPES.items() if name in figures}
    facts["rows"] = model.summary.rows + model.summary.skipped - facts["skipped"]
    chosen = {name: own(each) for name, each in loss_weights(model).items()} | (model.summary.chosen or {})
    strength, tube = (own(figures[name]) for name in _FACTORS)
    sides = map(function, (band.half_gap, band.below, band.above))
    return replace(
        model,
        schema=model.schema.with_targets(model.schema.targets[number : number + 1]),
        prediction=function(model.prediction),
        band=Band(next(sides), next(sides), next(sides), own(band.floor), own(band.factor), band.level),
        summary=replace(model.summary, **facts, chosen=chosen, factors=(strength, tube), gaps=()),
        extras={name: each[number] if name in _OWN_EXTRAS else each for name, each in model.extras.items()},
        by_target={},
    )


def joined(groups: Sequence[tuple[Array, Model]]) -> Model:
    """One model from those of groups of targets, each with its targets' numbers. They share any kernel."""
    models, count = [model for _, model in groups], sum(len(numbers) for numbers, _ in groups)
    if len(groups) == 1:
        return models[0]

    def stacked(parts: Sequence[Any], rank: int = 0) -> Array:
        out = np.empty((count, *np.shape(parts[0])[-1:] * rank), np.asarray(parts[0]).dtype)
        for (numbers, _), part in zip(groups, parts, strict=True):
            out[numbers] = part
        return out

    def function(parts: Sequence[Linear]) -> Linear:
        coef = None if parts[0].coef is None else stacked([each.coef for each in parts], 1)
        return Linear(coef, stacked([np.asarray(each.intercept, float) for each in parts]))

    first, bands = max(models, key=lambda each: each.summary.rows), [model.band for model in models]
    sides = [function([getattr(band, name) for band in bands]) for name in ("half_gap", "below", "above")]
    floor, factor = (stacked([getattr(band, name) for band in bands]) for name in ("floor", "factor"))
    tables = [model.by_target or _figures(model.summary) for model in models]
    extras = {name: each for name, each in first.extras.items() if name not in ("target", *_OWN_EXTRAS)}
    for name in _OWN_EXTRAS:
        if all(name in model.extras for model in models):
            extras[name] = stacked([model.extras[name] for model in models], 1)
    summaries = [model.summary for model in models]
    gaps: dict[int, float] = {}
    for passes, gap in sorted(pair for each in summaries for pair in each.gaps):
        gaps[passes] = gap
    summary = replace(
        first.summary,
        methods=tuple(dict.fromkeys(method for each in summaries for method in each.methods)),
        stop=next((each.stop for each in summaries if not each.converged), first.summary.stop),
        gaps=tuple(gaps.items()),
        plan=(first.summary.plan or {}) | {"groups": len(groups)},
    )
    band = Band(sides[0], sides[1], sides[2], floor, factor, first.band.level)
    prediction = function([model.prediction for model in models])
    whole = replace(first, prediction=prediction, band=band, summary=summary, extras=extras)
    names = [name for name in tables[0] if all(name in table for table in tables)]
    return with_figures(whole, {name: stacked([table[name] for table in tables]) for name in names})


def _figures(summary: Summary) -> dict[str, Any]:
    figures = {
        name: kind(value) for name, kind in _TYPES.items() if (value := getattr(summary, name)) is not None
    }
    figures |= {name: value for name, value in (summary.chosen or {}).items() if not isinstance(value, str)}
    return figures | dict(zip(_FACTORS, map(float, summary.factors), strict=True))

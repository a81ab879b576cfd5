"""How `info` ranks a model's columns, and a spline model's effects."""

import math
from typing import Any

import numpy as np

from ..data.encoding.encoder import NUMBER
from ..model.effects import effects_of
from ..model.importance import importances, source_columns
from ..model.model import Model
from .console import say
from .report import show_table


def effect_facts(model: Model, top: int) -> dict[str, Any]:
    return {
        "importances": _ranked_columns(model, top),
        "coefficients": _largest_coefficients(model, top)
        if model.is_linear and not model.by_target
        else None,
        "effects": _ranked_effects(model, top) if model.splines else None,
    }


def show_effects(model: Model, facts: dict[str, Any]) -> None:
    ranked, detail = facts["importances"], "width" if model.features.kernel else "coefficient"
    has_detail = any(each[detail] is not None for each in ranked)
    say(f"\nThe columns by their effect on predictions{f', with each {detail}' * has_detail}:")
    for_people = ("" if each[detail] is None else f"{each[detail]: .6g}" for each in ranked)
    show_table(
        (f"  {each['column']}", f"{each['importance']:6.1%}", text)
        for each, text in zip(ranked, for_people, strict=True)
    )
    if effects := facts["effects"]:
        units = "as a share of the prediction" if model.link else "in the target's units"
        say(f"\nThe effects of single columns and of pairs, by their standard deviation {units}:")
        show_table(
            (
                f"  {_joined(each['columns'])}",
                f"{math.expm1(each['deviation']):.1%}" if model.link else float(f"{each['deviation']:.3g}"),
                f"after what {_joined(each['cancelled_by'])} cancels" if each["cancelled_by"] else "",
            )
            for each in effects
        )


def column_labels(model: Model) -> list[str]:
    schema = model.schema.raw_columns()
    return list(schema.feature_names or (f"column {schema.label(j)}" for j in range(schema.n_features)))


def _joined(columns: list[str | int]) -> str:
    return " x ".join(map(str, columns))


def _ranked_effects(model: Model, top: int) -> list[dict[str, Any]]:
    schema = model.schema.raw_columns()
    return [
        {
            "columns": [schema.label(j) for j in effect.columns],
            "deviation": effect.deviation,
            "gross_deviation": effect.variance**0.5,
            "cancelled_by": [schema.label(j) for j in effect.opposite] or None,
        }
        for effect in effects_of(model)[:top]
    ]


def _largest_coefficients(model: Model, top: int) -> list[dict[str, Any]]:
    coef = np.asarray(model.prediction.coef)
    return [
        {"column": model.schema.label(j), "coefficient": float(coef[j])}
        for j in np.argsort(-np.abs(coef), kind="stable")[:top].tolist()
    ]


def _ranked_columns(model: Model, top: int) -> list[dict[str, Any]]:
    """The `top` columns by importance. A number also gets its coefficient, or width 1 / sqrt(2 gamma)."""
    schema, kernel, shares = model.schema, model.features.kernel, importances(model)
    owners, details = source_columns(schema)[0], np.asarray(model.prediction.coef)
    if kernel:
        gamma = np.asarray(kernel.gamma)
        slopes = np.sqrt(2 * (gamma.diagonal() if gamma.ndim == 2 else gamma)) * kernel.multiplier
        has_width = (slopes > 0) & (kernel.name != "poly")
        details = np.divide(1, slopes, out=np.full(len(slopes), np.nan), where=has_width)

    def detail(j: int) -> float | None:
        if (
            model.splines
            or (model.by_target and not kernel)
            or (schema.encoder and schema.encoder.columns[j].kind != NUMBER)
        ):
            return None
        value = float(details[np.argmax(owners == j)])
        return None if np.isnan(value) else value

    columns, name = schema.raw_columns(), "width" if kernel else "coefficient"
    return [
        {"column": columns.label(j), "importance": float(shares[j]), name: detail(j)}
        for j in np.argsort(-shares, kind="stable")[:top].tolist()
    ]

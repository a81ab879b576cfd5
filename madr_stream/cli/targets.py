"""What the commands print about several targets."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..model.model import Model
from ..model.targets import loss_weights, target_names
from .console import say
from .report import show_table

SHOWN = 10
SCORES = ("rmse", "mae", "bias", "r2", "coverage", "mean_width")


def target_facts(model: Model) -> dict[str, dict[str, Any]]:
    """Each target's figures, by name. A model of one target has none."""
    if not (own := model.by_target):
        return {}
    names = ("epsilon", "objective", "duality_gap", "converged", "passes", "skipped")
    columns = {**loss_weights(model), **{name: own[name] for name in names if name in own}}
    columns["intercept"] = model.prediction.intercept
    rows = zip(*(np.asarray(each).tolist() for each in columns.values()), strict=True)
    return {
        name: dict(zip(columns, row, strict=True))
        for name, row in zip(target_names(model.schema, model.n_targets), rows, strict=True)
    }


def show_fits(model: Model, most: int = SHOWN) -> None:
    gap = ["duality_gap"] * ("duality_gap" in model.by_target)
    show_targets(target_facts(model), (*loss_weights(model), "epsilon", *gap, "passes", "skipped"), most)


def show_targets(facts: Mapping[str, Mapping[str, Any]], columns: tuple[str, ...], most: int = SHOWN) -> None:
    """Print a table of these figures for the first `most` targets, if there are any."""
    if not facts:
        return
    say()
    rows = [[name, *(each[column] for column in columns)] for name, each in list(facts.items())[:most]]
    show_table([["target", *(column.replace("_", " ") for column in columns)], *rows])
    if len(facts) > most:
        say(f"and {len(facts) - most:,} more, which --json gives")

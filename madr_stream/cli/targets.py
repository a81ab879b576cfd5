"""What the commands print about several targets."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..data import Schema
from ..data.source import listing
from ..model.model import Model
from ..model.targets import loss_weights, target_names
from .report import counted, show_table

SHOWN = 10


def describe_targets(schema: Schema, count: int) -> str | None:
    if count == 1:
        return schema.target
    names = listing(schema.targets, SHOWN, str) if schema.targets else None
    place = schema.target if schema.target != ",".join(schema.targets) else None
    return counted(count, "target") + f" in {place}" * bool(place) + f": {names}" * bool(names)


def target_facts(model: Model) -> dict[str, dict[str, Any]]:
    """Each one's own figures, by name. A model of one target has none."""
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


def show_targets(
    facts: Mapping[str, Mapping[str, Any]], columns: tuple[str, ...] = (), most: int = SHOWN
) -> None:
    """The first few, with these of their figures or with all."""
    if not facts:
        return
    columns = columns or tuple(next(iter(facts.values())))
    print()
    rows = [[name, *(each[column] for column in columns)] for name, each in list(facts.items())[:most]]
    show_table([["target", *(column.replace("_", " ") for column in columns)], *rows])
    if len(facts) > most:
        print(f"and {len(facts) - most:,} more, which --json gives")

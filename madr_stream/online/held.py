"""The certified fit of a stream's first rows, while all of them are in its buffer."""

from dataclasses import replace

import numpy as np

from ..automatic.wild import WildRows
from ..data import Chunk, Schema
from ..data.chunk import Array
from ..fit.run import fit_model
from ..fit.settings import FitSettings
from ..model.model import Linear, Model
from ..progress import Monitor
from ..system.resources import Resources
from .digest import passes_over


def fit_buffer(
    rows: Chunk, schema: Schema, settings: FitSettings, resources: Resources
) -> tuple[Model, WildRows | None]:
    """Fit these rows. If most columns are empty, solve without them: their coefficients are zero."""
    width = schema.n_features
    found: list[WildRows] = []
    if rows.indices is None or settings.features.kernel != "linear" or not 0 < rows.values.size < width / 4:
        with passes_over([rows], resources) as passes:
            return fit_model(passes, schema, settings, Monitor(), on_wild=found.append), next(
                iter(found), None
            )
    used, indices = np.unique(rows.indices, return_inverse=True)

    def report(wild: WildRows) -> None:
        found.append(renumbered(wild, np.append(used, width)))

    with passes_over([replace(rows, indices=indices, n_features=len(used))], resources) as passes:
        model = fit_model(
            passes, Schema(len(used)), settings, Monitor(), on_wild=report, n_empty=width - len(used)
        )

    def padded(array: Array) -> Array:
        wide = np.zeros((*array.shape[:-1], width), array.dtype)
        wide[..., used] = array
        return wide

    def widened(linear: Linear) -> Linear:
        return linear if linear.coef is None else replace(linear, coef=padded(linear.coef))

    extras = {"columns": padded(model.extras["columns"]), "target": model.extras["target"]}
    old = model.band
    band = replace(old, half_gap=widened(old.half_gap), below=widened(old.below), above=widened(old.above))
    model = replace(model, schema=schema, prediction=widened(model.prediction), band=band, extras=extras)
    return model, next(iter(found), None)


def renumbered(wild: WildRows, numbers: Array) -> WildRows:
    """Found among some of the columns, whose `numbers` end with the target's."""
    fences = replace(wild.fences, columns=numbers[wild.fences.columns])
    return replace(wild, fences=fences, column=int(numbers[wild.column]))

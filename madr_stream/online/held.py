"""The certified fit of a stream's first rows, while all of them are in its buffer."""

from dataclasses import replace

import numpy as np

from ..automatic.wild import WildRows
from ..data import Chunk, Schema
from ..data.chunk import Array
from ..features.spline_growth import Embedding
from ..fit.run import fit_model
from ..fit.settings import FitSettings
from ..model.model import Model
from ..progress import Monitor
from ..system.resources import Resources
from .digest import passes_over
from .growth import embedded


def fit_buffer(
    rows: Chunk, schema: Schema, settings: FitSettings, resources: Resources
) -> tuple[Model, WildRows | None]:
    """Fit these rows. If most columns are empty, solve without them: their coefficients are zero."""
    width = schema.n_features
    found: list[WildRows] = []
    if rows.indices is None or settings.features.kernel != "linear" or not 0 < rows.values.size < width / 4:
        with passes_over([rows], resources) as passes:
            model = fit_model(passes, schema, settings, Monitor(), on_wild=found.append)
        return model, next(iter(found), None)
    used, indices = np.unique(rows.indices, return_inverse=True)

    def report(wild: WildRows) -> None:
        found.append(renumbered(wild, np.append(used, width)))

    with passes_over([replace(rows, indices=indices, n_features=len(used))], resources) as passes:
        model = fit_model(
            passes, Schema(len(used)), settings, Monitor(), on_wild=report, n_empty=width - len(used)
        )
    origins = np.full(width, -1)
    origins[used] = np.arange(len(used))
    model = replace(model, schema=schema, extras={name: model.extras[name] for name in ("columns", "target")})
    return embedded(model, Embedding(used, origins)), next(iter(found), None)


def renumbered(wild: WildRows, numbers: Array) -> WildRows:
    """Found among some of the columns, whose `numbers` end with the target's."""
    fences = replace(wild.fences, columns=numbers[wild.fences.columns])
    return replace(wild, fences=fences, column=int(numbers[wild.column]))

"""A fit that holds out rows and scores them. They have no say in the encoder either."""

from typing import Any

from ..data import Dataset
from ..data.encoding.expansion import TermExpansion
from ..errors import DataError
from ..fit.groups import judging_targets
from ..fit.screening import screen
from ..fit.settings import FitSettings
from ..model.metrics import Scoring
from ..passes.cluster import learned_from, open_passes
from ..progress import Monitor
from ..search.splits import Blocks
from .base import Estimator
from .training_rows import TrainingRows


def fit_and_score(
    estimator: Estimator, dataset: Dataset, monitor: Monitor, share: float | None, **more: Any
) -> tuple[Dataset, dict[str, Any] | None]:
    """Gives the data set as the fit read it, and the scores and the count of any held-out rows."""
    if share is None:
        estimator._fit_dataset(dataset, monitor, **more)
        return dataset, None
    settings, by_column = estimator._settings(), bool(dataset.options.groups or dataset.options.time)
    blocks = Blocks.of_column(dataset, settings.features.seed) if by_column else _at_random(dataset, settings)
    rest, held = blocks.split(share)
    rows = TrainingRows(selection=rest.rows(), n_held=held.n_rows, blocks=rest if by_column else None)
    with learned_from(dataset, rest.rows()) as dataset:
        model = estimator._fit_dataset(dataset, monitor, rows=rows, **more).model_
        encoder, scoring = model.schema.encoder, Scoring(model, held.rows())
        view = dataset.viewed(TermExpansion(encoder), model.schema) if encoder else dataset
        with open_passes(view, dataset.resources, monitor.rows_done) as passes:
            sums, target = passes.run([scoring])[0]
    if not target.weight.any():
        raise DataError("no held-out row has a weight above zero; hold out more")
    return dataset, {"rows": held.n_rows, **scoring.scores((sums, target))}


def _at_random(dataset: Dataset, settings: FitSettings) -> Blocks:
    """Copies of a row stay together."""
    seed = settings.features.seed
    dataset.reuse()
    with open_passes(dataset, dataset.resources) as passes:
        passes = judging_targets(passes, 1)
        screened = screen(passes, settings.plain(), flexible=settings.features.kernel != "linear")
        keys = screened.statistics.keys(seed)
        return Blocks.at_random(passes, keys if keys.has_copies(screened.passes) else None, seed)

"""`partial_fit` over a whole data set, from a model to a model."""

from dataclasses import replace

import numpy as np

from ..data import Dataset
from ..data.encoding.decision import require_familiar
from ..fit.calibration import HoldOut, calibrated
from ..model.log_target import amounts_of
from ..model.model import Model
from ..model.targets import require_one_target
from ..online.growth import with_new_levels
from ..online.stream import Stream
from ..passes.jobs import selected
from ..passes.local import Passes
from ..progress import Monitor
from .base import Estimator


def updated(estimator: Estimator, dataset: Dataset, monitor: Monitor) -> tuple[Model, Dataset]:
    """The fitted model with these rows added, and the rows under its encoder.

    Calibrated intervals are calibrated again, on new rows that are held out for it.
    """
    require_one_target(
        max(estimator.model_.n_targets, dataset.n_targets), "update", "train again on all the rows"
    )
    settings, resources = estimator._settings(), dataset.resources
    old = with_new_levels(estimator.model_, dataset, resources)
    dataset = dataset if old.schema == estimator.model_.schema else dataset.encoded_again(old.schema)
    require_familiar(dataset, old.schema)
    coverage, n_held = settings.coverage, 0
    hold_out = HoldOut.for_fit(dataset.n_rows, settings)
    stream = Stream.start(old.schema, replace(settings, coverage=None), resources, old)
    with Passes(dataset, resources) as passes:
        if old.link:
            amounts_of(passes)  # which names the place of a negative target
        for chunk in dataset.chunks():
            dataset.require_finite(chunk)
            rows = np.flatnonzero(selected(chunk, hold_out).row_weights())
            n_held += int(np.count_nonzero(chunk.row_weights())) - len(rows)
            if len(rows):
                stream.add(replace(chunk.take(rows), dropped=None))
            monitor.rows_done(chunk.n_rows)
        dataset.require_unchanged()
        model = stream.described(stream.model())
        if hold_out and coverage:
            band = replace(old.band if len(settings.losses) == 1 else model.band, factor=1.0)
            logs = passes.viewed(old.link.logs) if old.link else passes
            band = calibrated(replace(model, band=band, link=None), old.band.floor, hold_out, coverage, logs)
            model = replace(model, band=band)
    n_rows, skipped = model.summary.rows + n_held, model.summary.skipped + dataset.n_dropped
    return replace(model, summary=replace(model.summary, rows=n_rows, skipped=skipped)), dataset

"""A race of models on a sample: each trains on the same rows, and is scored on the same others.

Copies of a row and groups stay on one side. Where there is a time, the latest rows are held out.
"""

import copy
import warnings
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ..data import Chunk, Dataset, Schema
from ..data.chunk import Array
from ..data.encoding.encoder import TIME
from ..data.encoding.expansion import CodedRows
from ..data.storage.held import HeldRows
from ..features.statistics import Sample, draw_sample
from ..fit.screening import screen
from ..model.model import Model
from ..passes.cluster import open_passes
from ..passes.jobs import scramble
from ..plan import memory
from ..progress import Monitor
from ..search.splits import N_BLOCKS, Blocks
from ..system.calls import return_freed_memory
from ..system.resources import SMALLEST_MEMORY
from .training_rows import TrainingRows

if TYPE_CHECKING:
    from .base import Estimator

FEWEST_ROWS = 30
HELD_SHARE, N_FOLDS, LATEST_SHARE = 0.25, 2, 0.1
SAMPLE_ROWS, SAMPLED_SHARE, MOST_SAMPLE_ROWS = 60_000, 1 / 12, 130_000
SAMPLE_MEMORY = 1 / 16
TRIAL_TOL = 3e-3


@dataclass(frozen=True)
class Trial:
    model: Model
    squares: Array  # of the held-out rows' errors, times their shares of the weight


@dataclass(frozen=True)
class Race:
    estimator: "Estimator"
    schema: Schema
    rows: Chunk  # coded ones, if they are a table's
    folds: list[Array]  # the rows that each holds out; no row is in two
    latest: Array | None = None  # rows, if the table has a time by which the folds do not go

    @classmethod
    def of(
        cls, estimator: "Estimator", dataset: Dataset, monitor: Monitor, rows: TrainingRows
    ) -> "Race | None":
        """None if there are too few rows."""
        seed = estimator._settings().features.seed
        left = (1 - 3 * SAMPLE_MEMORY) * estimator._resources().memory
        trial = copy.copy(estimator).set_params(coverage=None, checkpoint=None, warm_start=False)
        trial.set_params(
            memory=max(int(left), SMALLEST_MEMORY), random_state=seed, tol=max(trial.tol, TRIAL_TOL)
        )
        sample = _sample(trial, dataset, monitor, rows)
        if len(sample.numbers) < FEWEST_ROWS:
            return None
        drawn = replace(sample.weighted(None), dropped=None, keys=None, start=0)
        if np.ptp(sample.rows.row_weights()) == 0:
            drawn.weights = sample.rows.weights
        race, blocks = cls(trial, dataset.schema, drawn, []), rows.blocks
        tame, keys = race._screened()
        if not blocks and (dataset.options.groups or dataset.options.time):
            blocks = Blocks.of_column(dataset, seed)
        numbers = (blocks.block_of(sample.numbers) if blocks else scramble(keys, seed + 9) % N_BLOCKS)[tame]
        blocks = Blocks(
            numbers.take, np.bincount(numbers, minlength=N_BLOCKS), "rows", bool(blocks and blocks.in_time)
        )
        for fold in range(1 if blocks.in_time else N_FOLDS):
            if np.count_nonzero(blocks.counts) > 1:
                blocks, held = blocks.split(HELD_SHARE / (1 - fold * HELD_SHARE))
                race.folds.append(held.counts[numbers] > 0)
        drawn = drawn.take(tame)
        latest = None if blocks.in_time else _latest(drawn, dataset.schema)
        return replace(race, rows=drawn, latest=latest) if race.folds else None

    def run(self, parameters: dict[str, Any], held_out: Array) -> Trial:
        training, held = (self.rows.take(np.flatnonzero(held_out == side)) for side in (False, True))
        estimator = copy.copy(self.estimator).set_params(**parameters)
        with warnings.catch_warnings(action="ignore"):  # the winner's own fit gives its warnings
            model = estimator._fit_dataset(self._dataset(training, self.schema), Monitor()).model_
        del training
        return_freed_memory()  # or each kind would add its own to the peak
        with open_passes(dataset := self._dataset(held, model.schema), dataset.resources) as passes:
            errors = np.concatenate(list(model.predict_chunks(passes))) - held.y
        return Trial(model, errors**2 * (held.row_weights() / held.row_weights().sum()))

    def _screened(self) -> tuple[Array, Array]:
        """The places of the rows without wild values, and every row's key."""
        settings, dataset = self.estimator._settings().plain(), self._dataset(self.rows, self.schema)
        rows = TrainingRows(keyed=True)
        with rows.passes(dataset, dataset.resources, settings, lambda _: None) as (passes, _, _):
            screened = screen(passes, settings, flexible=True)
            keys = screened.statistics.keys(settings.features.seed)
            weights, found = (
                np.concatenate(list(screened.passes.map(each))) for each in (Chunk.row_weights, keys)
            )
        return np.flatnonzero(weights), found

    def _dataset(self, rows: Chunk, schema: Schema) -> Dataset:
        return Dataset([HeldRows("a sample of the rows", rows, schema)], self.estimator._resources())


def _latest(rows: Chunk, schema: Schema) -> Array | None:
    """By the first time that the table has."""
    if schema.encoder is None:
        return None
    for column, place in zip(schema.encoder.columns, schema.encoder.places, strict=False):
        if column.kind == TIME and not np.isnan(times := rows.values[:, place]).all():
            latest = times > np.nanquantile(times, 1 - LATEST_SHARE)
            if latest.any():
                return latest
    return None


def _sample(estimator: "Estimator", dataset: Dataset, monitor: Monitor, rows: TrainingRows) -> Sample:
    """In the rows' order."""
    encoder, resources = dataset.schema.encoder, estimator._resources()
    coded = dataset.viewed(CodedRows(encoder)) if encoder else dataset
    with open_passes(coded, resources, monitor.rows_done) as passes:
        n_rows, row_bytes = passes.n_rows, passes.shape.row_bytes + memory.SAMPLED_ROW_BYTES
        wanted = min(max(SAMPLE_ROWS, SAMPLED_SHARE * n_rows), MOST_SAMPLE_ROWS)
        size = int(min(wanted, SAMPLE_MEMORY * resources.memory / row_bytes)) + 1
        sample = draw_sample(passes, size, estimator._settings().features.seed + 9, rows.selection)
    return sample.take(np.argsort(sample.numbers))

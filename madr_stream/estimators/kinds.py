"""`kernel="auto"`: the kinds of model race on a sample, and the winner is fitted to all rows.

Each is trained on the same rows, and scored on the same others. Copies of a row and groups stay on one side,
and where there is a time, the latest rows are the ones held out.
"""

import copy
import math
import warnings
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ..data import Chunk, Dataset, Schema
from ..data.encoding.expansion import CodedRows
from ..data.storage.held import HeldRows
from ..errors import BudgetError, ParameterError
from ..features.statistics import SampleJob
from ..fit.checkpoint import Checkpoint
from ..fit.screening import screen
from ..fit.settings import FeatureSettings
from ..fit.splines import listed_pairs
from ..model.metrics import Scoring
from ..model.model import Model
from ..passes.cluster import open_passes
from ..passes.jobs import scramble
from ..plan import memory
from ..progress import Monitor
from ..search.splits import N_BLOCKS, Blocks
from ..system.resources import SMALLEST_MEMORY, Resources
from .training_rows import TrainingRows

if TYPE_CHECKING:
    from .base import Estimator

Kind = dict[str, Any]  # parameters

LINEAR, SPLINE = {"kernel": "linear"}, {"kernel": "spline"}
FEWEST_ROWS = 30  # with fewer, splines are taken, which stay straight without evidence
HELD_SHARE = 0.25
SAMPLE_ROWS, SAMPLED_SHARE, MOST_SAMPLE_ROWS = 50_000, 1 / 12, 130_000
SAMPLE_MEMORY = 1 / 16
TRIAL_TOL = 3e-3
LEAST_GAIN = 0.0025  # of the RMSE, for a kind to beat an earlier one, which is simpler
LOSING = 1.1  # an RMSE this many times the best is more than another smoothness makes up


def fit_best_kind(
    estimator: "Estimator",
    dataset: Dataset,
    monitor: Monitor,
    rows: TrainingRows,
    checkpoint: Checkpoint | None,
) -> Model:
    saved = checkpoint.choices.get("kinds") if checkpoint else None
    kinds = tuple(saved or compare_kinds(estimator, dataset, monitor, rows))
    winner = copy.copy(estimator).set_params(**kinds[0]["parameters"])
    if checkpoint:
        checkpoint.choices["kinds"], checkpoint.kernel = kinds, winner.kernel
    model = winner._fit_kind(winner._settings(), dataset, monitor, None, rows, checkpoint)
    parameters = model.parameters | {name: getattr(estimator, name) for name in kinds[0]["parameters"]}
    return replace(model, parameters=parameters, summary=replace(model.summary, kinds=kinds))


def compare_kinds(
    estimator: "Estimator", dataset: Dataset, monitor: Monitor, rows: TrainingRows
) -> tuple[dict[str, Any], ...]:
    """As `Summary.kinds`."""
    listed_pairs(dataset.schema, estimator._settings().features.interactions)
    dataset.reuse()
    monitor.begin(dataset.n_rows)
    race = _Race.of(estimator, dataset, monitor, rows)
    if race is None:
        return ({"parameters": SPLINE if dataset.schema.raw.n_features < FEWEST_ROWS else LINEAR},)
    if dataset.sparse and not dataset.schema.encoder or dataset.schema.raw.n_features > 256:
        gamma = "learn"  # a full metric needs dense landmarks, and grows with the square of the columns
    else:
        gamma = "learn-full"
    race.run(LINEAR)
    race.run(SPLINE)
    middle = race.run({"kernel": "matern", "smoothness": 1.5, "gamma": gamma})
    if middle <= LOSING * race.least:
        gamma = race.results[-1]["parameters"]["gamma"]
        # The error has one minimum in the smoothness, so the roughest is tried only if the smoothest loses.
        if race.run({"kernel": "rbf", "gamma": gamma}) > middle:
            race.run({"kernel": "matern", "smoothness": 0.5, "gamma": gamma})
    best = race.results[0]
    for each in race.results[1:]:
        best = each if each.get("rmse", math.inf) < (1 - LEAST_GAIN) * best.get("rmse", math.inf) else best
    return best, *(each for each in race.results if each is not best)


@dataclass
class _Race:
    estimator: "Estimator"
    monitor: Monitor
    training: Dataset
    held: Chunk  # coded rows, if they are a table's
    results: list[dict[str, Any]]

    @classmethod
    def of(
        cls, estimator: "Estimator", dataset: Dataset, monitor: Monitor, rows: TrainingRows
    ) -> "_Race | None":
        """None if there are too few rows."""
        settings, resources, schema = estimator._settings(), estimator._resources(), dataset.schema
        seed, encoder = settings.features.seed, schema.encoder
        coded = dataset.viewed(CodedRows(encoder)) if encoder else dataset
        with open_passes(coded, resources, monitor.rows_done) as passes:
            shape = passes.shape
            size = min(max(SAMPLE_ROWS, SAMPLED_SHARE * shape.n_rows), MOST_SAMPLE_ROWS)
            size = int(
                min(size, SAMPLE_MEMORY * resources.memory / (shape.row_bytes + memory.SAMPLED_ROW_BYTES))
            )
            job = SampleJob(
                size + 1,
                shape.n_rows,
                seed + 9,
                rows.selection,
                4 * size * shape.row_bytes * coded.has_weights,
            )
            ((sample,),) = passes.run([job])
        if len(sample.numbers) < FEWEST_ROWS:
            return None
        sample = sample.take(np.argsort(sample.numbers))
        drawn = replace(sample.weighted(None), dropped=None, keys=None, start=0)
        if sample.rows.weights is None or np.ptp(sample.rows.weights) == 0:
            drawn.weights = sample.rows.weights
        resources = replace(resources, memory=int((1 - 2 * SAMPLE_MEMORY) * resources.memory))
        plain = replace(settings, features=FeatureSettings(seed=seed))
        in_keys = TrainingRows(keyed=True).passes(
            _as_dataset(drawn, schema, resources), resources, plain, monitor.rows_done
        )
        with in_keys as (passes, _, _):
            screened = screen(passes, plain, flexible=True)
            tame = np.concatenate(list(screened.passes.map(Chunk.row_weights))) > 0
            keys = np.concatenate(list(screened.passes.map(screened.statistics.keys(seed))))
        blocks = rows.blocks
        if not blocks and (dataset.options.groups or dataset.options.time):
            blocks = Blocks.of_column(dataset, seed)
        numbers = blocks.block_of(sample.numbers) if blocks else scramble(keys, seed + 9) % N_BLOCKS
        counts = np.bincount(numbers[tame], minlength=N_BLOCKS)
        if np.count_nonzero(counts) < 2:
            return None
        held = (
            replace(blocks or Blocks(lambda _: numbers, counts, "rows"), counts=counts)
            .split(HELD_SHARE)[1]
            .counts[numbers]
            > 0
        )
        trial = copy.copy(estimator).set_params(
            coverage=None,
            checkpoint=None,
            warm_start=False,
            memory=max(resources.memory, SMALLEST_MEMORY),
            random_state=seed,
        )
        trial.tol = max(trial.tol, TRIAL_TOL)
        training = _as_dataset(drawn.take(np.flatnonzero(tame & ~held)), schema, resources)
        return cls(trial, monitor, training, drawn.take(np.flatnonzero(tame & held)), [])

    @property
    def least(self) -> float:
        return min(each.get("rmse", math.inf) for each in self.results)

    def run(self, kind: Kind) -> float:
        """Its held-out RMSE. A kind that is refused, as for lack of memory, loses."""
        self.monitor.stage(f"trying {kind['kernel']}")
        try:
            with warnings.catch_warnings(action="ignore"):  # the winner's own fit gives its warnings
                model = (
                    copy.copy(self.estimator).set_params(**kind)._fit_dataset(self.training, Monitor()).model_
                )
        except (BudgetError, ParameterError) as error:
            if kind is LINEAR:
                raise
            self.results.append({"parameters": kind, "refused": str(error)})
            return math.inf
        if kernel := model.features.kernel:
            gamma = np.asarray(kernel.gamma)
            is_full = gamma.ndim == 2 and np.count_nonzero(gamma) > np.count_nonzero(gamma.diagonal())
            kind = kind | {"gamma": "learn-full" if is_full else "learn"}
        scoring, resources = Scoring(model), self.training.resources
        with open_passes(_as_dataset(self.held, model.schema, resources), resources) as passes:
            rmse = float(scoring.scores(passes.run([scoring])[0])["rmse"] or 0)
        self.results.append({"parameters": kind, "rmse": rmse, "rows": model.summary.rows})
        return rmse


def _as_dataset(rows: Chunk, schema: Schema, resources: Resources) -> Dataset:
    return Dataset([HeldRows("a sample of the rows", rows, schema)], resources)

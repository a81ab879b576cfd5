"""`kernel="auto"`: the kinds of model race on a sample, and the winner is fitted to all rows."""

import copy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ..data import Dataset
from ..data.chunk import Array
from ..errors import BudgetError, ParameterError
from ..fit.checkpoint import Checkpoint
from ..fit.interactions import listed_pairs
from ..model.model import Model
from ..progress import Monitor
from .race import FEWEST_ROWS, Race
from .training_rows import TrainingRows

if TYPE_CHECKING:
    from .base import Estimator

Kind = dict[str, Any]  # parameters

LINEAR, SPLINE = {"kernel": "linear"}, {"kernel": "spline"}
MOST_MIXED_COLUMNS = 256  # for a full metric, whose cost grows with their square
# As shares of the RMSE: the gain by which a kind must beat a simpler one, and a loss that is worth a check.
LEAST_GAIN, LEAST_REGRET = 0.0025, 0.01
LOSING = 1.06  # an RMSE this many times the best is more than another smoothness makes up
MOST_LATE_LOSS = 1.25  # a kernel's RMSE on the latest rows, over that of a model with a trend
DOUBT = 1.5  # standard errors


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
    n_columns = dataset.schema.raw.n_features
    if (race := Race.of(estimator, dataset, monitor, rows)) is None:
        return ({"parameters": SPLINE if n_columns < FEWEST_ROWS else LINEAR},)
    entries: list[_Entry] = []

    def enter(kind: Kind) -> _Entry:
        monitor.stage(f"trying {kind['kernel']}")
        entries.append(entry := _Entry.of(race, kind))
        return entry

    enter(LINEAR)
    enter(SPLINE)
    may_mix = n_columns <= MOST_MIXED_COLUMNS and (dataset.schema.encoder or not dataset.sparse)
    middle = enter({"kernel": "matern", "smoothness": 1.5, "gamma": "learn-full" if may_mix else "learn"})
    in_reach = middle.rmse <= LOSING * min(entry.rmse for entry in entries) and "rmse" in middle.facts
    # The error has one minimum in the smoothness, so the roughest is tried only if the smoothest loses.
    if in_reach and enter({"kernel": "rbf", "gamma": middle.kind["gamma"]}).rmse > middle.rmse:
        enter(middle.kind | {"smoothness": 0.5})
    best = _best(entries)
    second = _best([entry for entry in entries if entry is not best])
    if len(race.folds) > 1 and _is_in_doubt(best, second):
        monitor.stage("trying the best two again")
        finalists = [entry for entry in entries if entry is best or entry is second]
        for entry in finalists:
            entry.run_again(race)
        best = _best(finalists)
    if race.latest is not None and best.kind not in (LINEAR, SPLINE):
        # A kernel may do best between the times that it has seen, and yet fall back to the mean after them.
        monitor.stage("trying the latest rows")
        plain = _best(entries[:2])
        own, other = (entry.run_on_latest(race, race.latest) for entry in (best, plain))
        best = plain if own > MOST_LATE_LOSS * other else best
    return best.facts, *(entry.facts for entry in entries if entry is not best)


@dataclass(eq=False)
class _Entry:
    kind: Kind
    squares: Array  # as in Trial
    facts: dict[str, Any]

    @classmethod
    def of(cls, race: Race, kind: Kind) -> "_Entry":
        """A kind that is refused, as for lack of memory, loses. A diagonal metric is not called full."""
        try:
            trial = race.run(kind, race.folds[0])
        except (BudgetError, ParameterError) as error:
            if kind is LINEAR:
                raise
            return cls(kind, np.full(1, np.inf), {"parameters": kind, "refused": str(error)})
        if kernel := trial.model.features.kernel:
            gamma = np.asarray(kernel.gamma)
            is_full = gamma.ndim == 2 and np.count_nonzero(gamma) > np.count_nonzero(gamma.diagonal())
            kind = kind | {"gamma": "learn-full" if is_full else "learn"}
        rmse, n_rows = float(trial.squares.sum()) ** 0.5, trial.model.summary.rows
        return cls(kind, trial.squares, {"parameters": kind, "rmse": rmse, "rows": n_rows})

    @property
    def rmse(self) -> float:
        return float(self.squares.sum()) ** 0.5

    def run_again(self, race: Race) -> None:
        self.squares = np.append(self.squares, race.run(self.kind, race.folds[1]).squares) / 2
        self.facts["rmse_of_two_folds"] = self.rmse

    def run_on_latest(self, race: Race, latest: Array) -> float:
        self.facts["rmse_of_latest_rows"] = rmse = float(race.run(self.kind, latest).squares.sum()) ** 0.5
        return rmse


def _best(entries: list[_Entry]) -> _Entry:
    """The first that is about as good as any."""
    least = min(entry.rmse for entry in entries)
    return next(entry for entry in entries if (1 - LEAST_GAIN) * entry.rmse <= least)


def _is_in_doubt(best: _Entry, second: _Entry) -> bool:
    """Whether the second may well be the better, by a margin that matters."""
    if "refused" in second.facts:
        return False
    losses = second.squares - best.squares
    chance = DOUBT * float(losses.std()) * len(losses) ** 0.5
    return bool(chance - losses.sum() > 2 * LEAST_REGRET * best.squares.sum())

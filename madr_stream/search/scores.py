"""The scores of many models on one fold's held-out rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..data.chunk import Array, Chunk
from ..errors import DataError
from ..features.moments import Moments, MomentSums
from ..model.metrics import unexplained_share
from ..objective import Loss
from ..passes.jobs import MapReduceJob, Selection, only
from ..solvers.design import Design
from ..solvers.evaluation import Evaluation
from ..solvers.problem import Problem

METRICS = ("r2", "rmse", "mae")


class HeldOutScores(MapReduceJob):
    """A job whose result `scores` turns into a row of METRICS for each model."""

    def __init__(self, design: Design, thetas: Sequence[Array], rows: Selection):
        absolute = Problem(design, Loss(curvature=0.0, mean_curvature=0.0, above=1.0, below=1.0))
        queries = [absolute.query(theta[absolute.function], 1.0, slopes=False) for theta in thetas]
        self._errors = Evaluation([replace(each, selection=None, wants_row_sum=False) for each in queries])
        self._rows, self._y_scale, self.row_cost = rows, design.scaling.y_scale, self._errors.row_cost / 4

    def start(self) -> tuple[Any, MomentSums]:
        return self._errors.start(), MomentSums(1)

    def add(self, sums: tuple[Any, MomentSums], chunk: Chunk) -> None:
        held = only(chunk, self._rows)
        if held.n_rows:
            self._errors.add(sums[0], held)
            sums[1].add_target(held)

    def finish(self, sums: tuple[Any, MomentSums]) -> tuple[Any, Any]:
        return self._errors.finish(sums[0]), sums[1].moments()

    def merge(self, results: Sequence[tuple[Any, Any]]) -> tuple[Any, Any]:
        errors, targets = zip(*results, strict=True)
        return self._errors.merge(errors), sum(targets[1:], targets[0])

    def scores(self, result: tuple[Any, Any]) -> Array:
        errors, target = result
        sums = [(each.totals["square"], each.totals["hinge"]) for each in self._errors.answers(errors)]
        squares, sizes = np.array(sums).T
        return metrics(squares * self._y_scale**2, sizes * self._y_scale, target)


def metrics(squares: Array, sizes: Array, target: Moments) -> Array:
    """A row of METRICS for each weighted sum of squared and of absolute errors, on rows with this target."""
    if not target.weight:
        raise DataError("a fold holds out no row with a weight above zero; use fewer folds")
    squares, sizes = squares / target.weight, sizes / target.weight
    return np.column_stack([1 - unexplained_share(squares, target.variance), np.sqrt(squares), sizes])

"""Between two solves, a tracker moves the solved model by each new row, under a Gaussian approximation.

It moves the prediction alone. For that, every loss is a square and a symmetric tube: a twin model's two
sides average to the tube between its bounds. It gives up, so that the stream solves, once the rows have
grown by a fixed factor or are unlike those that were solved for.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._core.rows import Rows
from .._core.tracking import are_within
from ..automatic.wild import FEW_ROWS, GAP, MOST_SHARE, Fences
from ..data.chunk import Array, Chunk
from ..features.moments import Moments
from ..fit.settings import FitSettings
from ..model.model import Linear, Model
from .digest import unproven

FAR = GAP / 2  # times a column's reach: no nearer value can be wild, or change the column's unit much
BLOCK_VALUES = 1 << 17  # that are made dense at once
CHANCE = 4  # standard errors


@dataclass(eq=False)
class Tracker(ABC):
    """Its fields are plain data, which a stream holds as a dict."""

    solved: Model
    n_rows: int
    most_rows: float
    weight: float
    curvature: float  # a row's loss is curvature / 2 * r^2 + cap * max(0, |r| - width), in the user's units
    cap: float
    usual: tuple[Array, Array, Array]  # Fences, around the columns and the target of the solved rows
    wild: tuple[Array, Array, Array] | None  # those by which the solve skipped rows
    skipped: int  # since the solve

    @staticmethod
    def common_fields(
        solved: Model, settings: FitSettings, moments: tuple[Moments, Moments], sample: Chunk, judged: Array
    ) -> dict[str, Any]:
        """`judged` are the columns in which a far value calls for a solve."""
        (columns, target), loss = moments, settings.resumed(solved).losses[0]
        assert sample.y is not None
        if sample.indices is None:
            reach = np.abs(sample.values - columns.mean).max(axis=0)[judged]
        else:
            _, places, values = values_in(sample, judged)
            np.maximum.at(
                reach := np.zeros(len(judged)), places, np.abs(values - columns.mean[judged][places])
            )
        units = np.sqrt(columns.scatter[judged] / (columns.present[judged] + 1e-300))
        y_deviation = float(target.variance[0]) ** 0.5
        y_reach = max(np.abs(sample.y - target.mean).max(), y_deviation)
        centres = np.append(columns.mean[judged], target.mean)
        radii = FAR * np.append(np.maximum(reach, units), y_reach)
        y_scale = 1.0 if settings.features.scale == "none" else y_deviation or 1.0
        return {
            "solved": replace(solved, extras={}),
            "n_rows": solved.summary.rows,
            "weight": target.weight,
            "curvature": loss.curvature or loss.mean_curvature,
            "cap": (loss.above + loss.below) / 2 * y_scale,
            "usual": (np.append(judged, sample.n_features), centres, radii),
            "wild": None,
            "skipped": 0,
        }

    def add(self, chunk: Chunk, settings: FitSettings) -> bool:
        """Take in these rows. After False a solve is due, and this tracker is spoilt."""
        count, chunk = chunk.n_rows, self.tamed(chunk)
        self.n_rows, self.skipped = self.n_rows + chunk.n_rows, self.skipped + count - chunk.n_rows
        if self.skipped > FEW_ROWS + 2 * MOST_SHARE * (self.n_rows - self.solved.summary.rows):
            return False  # the data has moved
        if not (chunk.n_rows and (chunk.weights is None or chunk.weights.any())):
            return True
        return self.n_rows < self.most_rows and self._is_usual(chunk) and self._update(chunk, settings)

    def tamed(self, chunk: Chunk) -> Chunk:
        return without_wild(chunk, self.wild and Fences(*self.wild))

    def model(self, settings: FitSettings) -> Model:
        summary = unproven(self.solved.summary, self.n_rows, self.solved.summary.skipped + self.skipped)
        return replace(
            self.solved, parameters=settings.parameters, prediction=self._prediction(), summary=summary
        )

    @abstractmethod
    def _update(self, chunk: Chunk, settings: FitSettings) -> bool: ...

    @abstractmethod
    def _prediction(self) -> Linear: ...

    def _is_usual(self, chunk: Chunk) -> bool:
        if not chunk.sparse:
            return are_within(Rows(chunk), *self.usual)
        _, centres, radii = self.usual
        assert chunk.y is not None
        if np.abs(chunk.y - centres[-1]).max() > radii[-1]:
            return False
        largest = max(chunk.values.max(initial=0), -chunk.values.min(initial=0))
        if largest <= (radii - np.abs(centres))[:-1].min(initial=np.inf):  # within every column's fence
            return True
        return not _outside(Fences(*self.usual), chunk).any()


def edge_density(margins: Array, weights: Array, noise: float) -> float:
    """The density of |r| - width at zero. Times the cap, it is the tube's expected curvature."""
    window = noise / 2 + 1e-150
    return max(float(weights @ (np.abs(margins) <= window) / weights.sum()), 0.05) / (2 * window)


def values_in(rows: Chunk, columns: Array) -> tuple[Array, Array, Array]:
    """The CSR rows' values in these rising columns: their rows, their places in `columns`, and themselves."""
    assert rows.indices is not None and rows.indptr is not None
    is_wanted = np.zeros(rows.n_features, bool)
    is_wanted[columns] = True
    found = np.flatnonzero(is_wanted[rows.indices])
    numbers = np.arange(rows.n_rows).repeat(np.diff(rows.indptr))[found]
    return numbers, np.searchsorted(columns, rows.indices[found]), rows.values[found]


def without_wild(chunk: Chunk, fences: Fences | None) -> Chunk:
    return chunk.take(np.flatnonzero(~_outside(fences, chunk))) if fences else chunk


def _outside(fences: Fences, chunk: Chunk) -> Array:
    step = BLOCK_VALUES // len(fences.columns) + 1
    return np.concatenate([fences.outside(part).any(axis=1) for part in chunk.blocks(step)])

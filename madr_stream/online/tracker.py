"""Between two solves, a filter moves the last solved model by each new row."""

import copy

import numpy as np
from scipy.linalg import blas, lapack

from .._core.rows import Rows
from .._core.sums import finish_sparse_moments, whiten
from .._core.tracking import COLUMN, new_columns, stiffness, track, track_whitened
from ..data.chunk import Array, Chunk
from ..features.moments import Moments
from ..features.scaling import LEAST_VARIANCE, Scaling
from ..model import Band, Linear, Model, Summary
from ..recap import FEWEST_CORRELATED, Recap
from ..recipe import Recipe
from .digest import with_total_weight

BLOCK_ROWS = 256
SETTLED = 1e30  # the weight of a whitened column, which no row may rescale


class Tracker:
    """The filter treats columns as unrelated, so with a sample of the solved rows it is given whitened ones.

    It moves the prediction and a learned epsilon. The two sides of a twin model average to a tube.
    """

    def __init__(self, solved: Model, recipe: Recipe, sample: Chunk | None = None, entangled: bool = False):
        recap, loss, scale = Recap.read(solved), recipe.losses[0], recipe.features.scale
        weight, y_scale = recap.target.weight, Scaling.of(scale, recap.target, recap.target).y_scale
        self._solved, self._n_rows = solved, solved.summary.rows
        self._outside = 1 - recipe.level if recipe.level and len(recipe.losses) == 1 else None
        self._state = state = {
            "curvature": loss.curvature or loss.mean_curvature,
            "cap": (loss.above + loss.below) / 2 * y_scale,
            "width": solved.band.below.intercept,
            "outside": self._outside or 0.0,
            "width_rate": 4 / self._outside**0.5 if self._outside else 0.0,
            "penalty": 0.0,
            "first_trust": 1.0,
            "intercept": solved.prediction.intercept,
            "weight": weight,
            "noise": 0.8 * recap.noise,
            "mean_residual": 0.0,
            "excess": 0.0,
            "next_centring": np.inf,
        }
        self._coef, self._lent = np.asarray(solved.prediction.coef), True
        self._columns = new_columns(len(self._coef))
        self._whitener: Array | None = None
        self._curvatures: Array | None = None  # in place of the columns, if all are whitened
        gain = stiffness(state["curvature"], state["cap"], state["noise"])
        if sample is None:
            gain = self._start_columns(recap, scale, gain)
            mean = self._coef @ recap.columns.mean + state["intercept"]
            state |= {"mean_residual": float(recap.target.mean[0] - mean), "next_centring": 0.0}
            if entangled:
                # Columns that move together would each take the whole step.
                density = recap.columns.density
                self._columns["curvature"] *= np.maximum(density * density.sum(), 1)
        elif (whitened := self._whiten(with_total_weight(sample, gain * weight), recap, scale)).all():
            self._curvatures = np.ones(len(whitened))
        else:
            self._start_columns(recap, scale, gain)
            self._columns[whitened] = SETTLED, 0.0, 0.0, 1.0
        state["precision"] = gain * weight + 1

    def copy(self) -> "Tracker":
        """Of one that is not whitened."""
        other = copy.copy(self)
        other._columns, other._lent, self._lent = new_columns(len(self._columns)), True, True
        other._columns[:] = self._columns
        return other

    def add(self, chunk: Chunk) -> None:
        if self._lent:
            self._coef, self._lent = self._coef.copy(), False
        if self._solved.band.half_gap.coef is not None:
            _, lower, upper = self._solved.predict_chunk(chunk, interval=True).T
            self._state = self._state | {"width": float((upper - lower).mean()) / 2}
        self._n_rows += chunk.n_rows
        if self._whitener is None:
            self._state = track(Rows(chunk), self._state, self._columns, self._coef)
            return
        for start in range(0, chunk.n_rows, BLOCK_ROWS):
            part = (
                chunk.slice(start, min(start + BLOCK_ROWS, chunk.n_rows))
                if chunk.n_rows > BLOCK_ROWS
                else chunk
            )
            features = self._solved.features.rows(part).dense()
            features -= self._centre
            whiten(features, self._whitener)
            rows = Rows(Chunk.dense(features, part.y, part.weights))
            if self._curvatures is None:
                self._state = track(rows, self._state, self._columns, self._coef)
            else:
                self._state = track_whitened(rows, self._state, self._curvatures, self._coef)

    def model(self) -> Model:
        solved, coef, intercept = self._solved, self._coef, self._state["intercept"]
        if self._whitener is None:
            self._lent = True
        else:
            coef = coef @ self._whitener
            intercept -= float(coef @ self._centre)
        band, epsilon = solved.band, solved.summary.epsilon
        if self._outside:
            epsilon = self._state["width"]
            band = Band(below=Linear(None, epsilon), above=Linear(None, epsilon), level=band.level)
        summary = Summary(self._n_rows, passes=1, epsilon=epsilon)
        prediction = Linear(coef, intercept)
        return Model(
            solved.kind, solved.parameters, solved.schema, solved.features, prediction, band, summary
        )

    def moments(self) -> Moments:
        """Of the columns over all rows, if they are not whitened."""
        columns, weight, sums = self._columns, self._state["weight"], np.zeros((len(self._columns), 4))
        sums[:, 0], sums[:, 1] = columns["typical"], columns["present"]
        sums[:, 3] = columns["spread"] * columns["present"]
        mean, scatter, present = finish_sparse_moments(sums, weight)
        return Moments(weight, mean, scatter, present, self._n_rows, fractional=True)

    def _start_columns(self, recap: Recap, scale: str, curvature: float) -> float:
        """Fill in what the solved rows have settled. Gives the curvature that each of them counts for."""
        every, state = recap.columns, self._state
        seen = np.flatnonzero(every.present)
        columns = Moments(
            every.weight, every.mean[seen], every.scatter[seen], every.present[seen], self._n_rows, True
        )
        density, present, scatter = columns.density, columns.present, columns.scatter
        units, floor = scatter / present, float(scale == "none")
        if scale == "auto":
            state["penalty"] = float(density @ (scatter > 0)) or 1.0
            # Where `fit` distrusts the unit of a column with one value, so does the filter.
            single = (present < 1.5 * present.min(initial=np.inf)) & (density < 0.05)
            trust = Scaling.of(scale, columns, recap.target).multiplier[single] ** 2 * units[single]
            state["first_trust"] = min(state["penalty"] * np.quantile(trust, 0.05), 1) if len(trust) else 0.0
        elif scale == "standard":
            state["penalty"] = 1 / every.weight
        else:
            self._columns["curvature"] = floor
        penalties, gain = floor + state["penalty"] * units + LEAST_VARIANCE, min(curvature, 1.0)
        for _ in range(4):
            gain = 1 / (1 / curvature + float(scatter @ (1 / (penalties + gain * scatter))) / every.weight)
        typical = columns.mean / density
        spread = np.maximum(units - typical**2 * (1 - density), 0)
        # The filter adds a column's curvature only where it is not zero.
        precision = floor + gain * present * (spread + typical**2 * (density <= 0.9))
        self._columns[seen] = np.column_stack([present, typical, spread, precision]).view(COLUMN)[:, 0]
        return gain

    def _whiten(self, sample: Chunk, recap: Recap, scale: str) -> Array:
        """Go over to features whose curvature is the identity, and say which. Rare columns stay as they are.

        The sample's weights are curvatures.
        """
        kernel, weights = self._solved.features.kernel, sample.row_weights()
        features = self._solved.features.rows(sample).dense()
        if kernel is None:
            multiplier = Scaling.of(scale, recap.columns, recap.target).multiplier
            common = np.count_nonzero(features, axis=0) >= min(FEWEST_CORRELATED, sample.n_rows / 2)
            whitened = common & (multiplier > 0)
            self._centre = recap.columns.mean * whitened
            penalty = np.diag(np.where(whitened, multiplier, 1) ** -2.0)
        else:
            whitened = np.ones(len(self._coef), bool)
            self._centre, penalty = weights @ features / weights.sum(), kernel.rows(kernel.landmarks).dense()
        features -= self._centre
        features *= np.sqrt(weights)[:, None]
        if kernel is None:
            features *= whitened
        curvature = blas.dsyrk(1.0, features.T, 1.0, penalty.T, overwrite_c=True)
        diagonal, ridge, failed = curvature.diagonal().copy(), 1e-13, True
        if kernel is None:
            # The sample may have missed a column's largest values.
            exact = recap.columns.variance * whitened * weights.sum()
            diagonal = np.where(diagonal < exact / 2, exact, diagonal)
        while failed and ridge < 1e3:
            np.fill_diagonal(curvature, diagonal * (1 + ridge * whitened) + LEAST_VARIANCE)
            upper, failed = lapack.dpotrf(curvature)
            ridge *= 100
        self._state["intercept"] += float(self._coef @ self._centre)
        self._coef = upper @ self._coef
        self._whitener = lapack.dtrtri(upper, overwrite_c=True)[0].T
        return whitened

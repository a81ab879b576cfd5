"""Ridge regression's exact leave-one-out errors, for every penalty from one eigendecomposition.

With the scatter matrix V diag(s) V' and a centred row's z = V' x, its leverage is
h = w (sum z^2 / (s + penalty) + 1 / W), and its error when left out is its residual over 1 - h.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..data.chunk import Array, Chunk
from ..linalg import by_rows, product
from ..passes.jobs import MapReduceJob, Selection, selected
from ..plan.costs import TILE
from ..solvers.design import Design, dense_features
from .copies import RowKeys, groups_by_size
from .ridge import STEP, Ridge, RidgePath, explained_variance

# Up to so many targets get every row's own error. More get those of fewer rows, but at least so many.
EXACT_TARGETS, FEWEST_EXACT_ROWS = 24, 32
SUMS_ERROR = 1e-11  # the relative error of a sum of squares, so that rounding never gives a perfect fit


class LeaveOneOutPath(RidgePath):
    """The errors of some rows, each left out with its copies.

    Unlike the mean leverage, they show what a weak penalty does to the rows that lie far from the others.
    With very many targets, only the rows of highest leverage get their own errors. The rest come from sums.
    """

    patience, least_gain = 20, 1e-4

    def __init__(
        self,
        design: Design,
        rows: Chunk,
        targets_of: Callable[[Array], Array] | None = None,
        near: bool = False,
    ):
        """`rows` have keys, and come with all their copies. `targets_of` gives the y of some of them.

        If the copies are only `near`, all rows with one key are left out together.
        """
        assert design.gram is not None and rows.keys is not None
        super().__init__(design, float(design.gram.scatter.trace()))
        self._gram, threads = design.gram, design.threads if design.size > TILE else 1
        self._values, self._vectors = self._spectrum = design.spectrum()
        cross = design.gram.cross
        self._cross = product(np.atleast_2d(cross), self._vectors, threads).reshape(cross.shape)
        self._cross_squares = (self._cross / design.weight) ** 2
        features = dense_features(design.features, design.scaling, rows)
        features -= design.mean[:-1]
        identities = np.arange(rows.n_rows) if near else _identities(features, rows.keys)
        _, first, places = np.unique(identities, return_index=True, return_inverse=True)
        self._groups = groups_by_size(rows.keys) if near else []
        self._weights = np.bincount(places, rows.row_weights())
        self._rotated = rotated = np.empty((len(first), design.size))

        def rotate(run: slice) -> None:
            np.matmul(features[first[run]], self._vectors, out=rotated[run])

        by_rows(rotate, 0, len(first), threads)
        self._squares = np.square(rotated, out=features[: len(first)])
        self._exact = exact = np.arange(len(first))
        count = max(EXACT_TARGETS * len(first) // design.n_targets, FEWEST_EXACT_ROWS)
        if count < len(first) and not near:
            self._exact = exact = np.argsort(-self._leverages(self.trace / design.size / STEP**3))[:count]
            self._rotated = rotated[exact]
        targets = targets_of(first[exact]) if targets_of else np.asarray(rows.y)[first[exact]]
        self._targets = ((targets - design.scaling.y_centre) / design.scaling.y_scale - design.y_mean).T

    def fit(self, penalty: float) -> Ridge:
        inverse, leverages = 1 / (self._values + penalty), self._leverages(penalty)
        shares, exact = self._weights / self._weights.sum(), self._exact
        factors = shares / np.maximum(1 - leverages, 1e-9) ** 2
        if self._design.n_targets < len(exact):
            squares = self._targets - (self._cross * inverse) @ self._rotated.T
        else:
            squares = self._targets - self._cross @ (self._rotated * inverse).T
        for groups in self._groups:  # the errors are (I - H)^-1 r, with a group's block H of the hat matrix
            rows, residuals = self._rotated[groups], np.atleast_2d(squares).T
            hats = rows * inverse @ rows.swapaxes(1, 2) + 1 / self._design.weight
            hats *= self._weights[groups][:, None]
            residuals[groups] = np.linalg.solve(
                (1 + 1e-9) * np.eye(groups.shape[1]) - hats, residuals[groups]
            )
            factors[groups], leverages[groups] = shares[groups], hats.sum(axis=2)
        squares *= squares
        error = squares @ factors[exact]
        if len(exact) < len(shares):
            # The other rows' squares are those of all, less these.
            mean = self._gram.target_scatter / self._design.weight * (1 + SUMS_ERROR)
            mean -= self._cross_squares @ (self._design.weight * inverse * (1 + penalty * inverse))
            others = np.maximum(mean - squares @ shares[exact], 0)
            error += others * np.delete(factors, exact).sum() / np.delete(shares, exact).sum()
        parts = squares * factors[exact] if self._design.shape.of_kernel else None
        solution = partial(_unrotated, self._cross, inverse, self._vectors)
        return Ridge(penalty, solution, error + self._floor, float(leverages @ shares), parts)

    def _leverages(self, penalty: float) -> Array:
        return self._weights * (self._squares @ (1 / (self._values + penalty)) + 1 / self._design.weight)

    def may_improve(self, weakest: Ridge, error: Array) -> Array:
        # Shrinkage adds at most this to the squared error.
        lengths = self._cross_squares @ (self._design.weight / (self._values + weakest.penalty)) ** 2
        bias = weakest.penalty * lengths / self._design.weight
        return (bias > self.least_gain * error) & (weakest.error < 2 * error)

    def explained(self, products: Array, penalty: float) -> float:
        return explained_variance(self._spectrum, products, penalty) * self._design.weight


def _identities(features: Array, keys: Array) -> Array:
    """Rows that share a key are copies if they agree in a further projection too."""
    return np.round(features @ np.cos(np.arange(features.shape[1])) * 1e5) + 1j * keys.astype(float)


def _unrotated(cross: Array, inverse: Array, vectors: Array) -> Array:
    return (cross * inverse) @ vectors.T


@dataclass(frozen=True)
class RowsByKey(MapReduceJob):
    """Gives the selected rows whose keys are in the lowest `share`, with their keys, as a list of chunks.

    In place of several targets, y holds the rows' numbers.
    """

    keys: RowKeys
    selection: Selection | None
    share: float

    def start(self) -> list[Chunk]:
        return []

    def add(self, sums: list[Chunk], chunk: Chunk) -> None:
        chunk = self.keys.view(selected(chunk, self.selection))
        if chunk.n_targets > 1:
            chunk = replace(chunk, y=np.arange(chunk.start, chunk.start + chunk.n_rows, dtype=float))
        sums.append(
            chunk.take(np.flatnonzero((chunk.row_keys() <= self.share * 2.0**63) & (chunk.row_weights() > 0)))
        )

"""Cholesky factors of I / weight + covariance, in float32, for the few weights that a fit needs."""

import math

import numpy as np

from ..data.chunk import Array
from ..features.triangle import Triangle

FIRST_RIDGE = 3e-7  # as a share of the diagonal, for float32's rounding
DAMPING = 1.3  # (1 - t)^(DAMPING * log k) is near 1 / (1 + (k - 1) t), for t in [0, 1]


class Factors:
    def __init__(self, squares: Triangle, mean: Array | None, count: int, slack: float):
        """The covariance is squares - mean mean'. A factor serves within `slack` times its own weight."""
        self._squares, self._mean, self._count, self._slack = squares, mean, count, slack
        self._known: dict[float, Triangle] = {}  # the last used is last

    def solve(self, vector: Array, weight: float) -> Array:
        """About (I + weight * covariance)^-1 vector, and rather less than more."""
        nearest = self._ready(weight + 1)  # far below one, all weights act alike
        return self._known[nearest].solve_square(vector) / max(nearest, weight + 1)

    def at(self, weight: float) -> Triangle:
        return self._known[self._ready(weight + 1)]

    def damped(self, vector: Array, weight: float) -> Array:
        """About (I / weight + covariance)^-1 vector, by the nearest factor. Large eigenvalues fare best.

        If that factor is for k times the weight and gives the inverse R, the true result is
        R vector / (1 + (k - 1) t), where t = R / (k * weight).
        """
        factor, nearest = self.near(weight), self._nearest(weight + 1)
        solution, power = factor.solve_square(vector), DAMPING * math.log(nearest / (weight + 1))
        for _ in range(count := math.ceil(power)):
            solution -= power / count / nearest * factor.solve_square(solution)
        return solution

    def near(self, weight: float) -> Triangle:
        """The nearest that there is."""
        return self._known[self._nearest(weight + 1)] if self._known else self.at(weight)

    def _nearest(self, weight: float) -> float:
        return min(self._known, key=lambda each: abs(math.log(each / weight)), default=math.inf)

    def _ready(self, weight: float) -> float:
        """The weight of a factor that serves for this one, which is built if there is none."""
        nearest, known = self._nearest(weight), self._known
        if not weight / self._slack <= nearest <= weight * self._slack:
            if len(known) == self._count:
                del known[next(iter(known))]
            known[nearest := weight] = self._factorised(weight)
        known[nearest] = known.pop(nearest)
        return nearest

    def _factorised(self, weight: float) -> Triangle:
        """With the least ridge that rounding allows."""
        ridge = FIRST_RIDGE
        while True:
            matrix = self._squares.copy(np.float32)
            matrix.add_diagonal(1 / weight + ridge * self._squares.diagonal())
            if self._mean is not None:
                matrix.add_outer(self._mean, -1.0)
            try:
                matrix.factorise()
                return matrix
            except np.linalg.LinAlgError:
                if ridge > len(matrix):
                    raise
                ridge *= 30
                del matrix

"""Solves A x = b, for a positive definite A, by preconditioned conjugate gradients."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy.linalg import blas

from ..data.chunk import Array


def conjugate_gradients(
    solution: Array,
    residual: Array,
    preconditioned: Callable[[Array], Array],
    times: Callable[[Array], Array],
    dot: Callable[[Array, Array], Any] = np.dot,
) -> Iterator[Any]:
    """Update x and its residual b - A x in place, and yield each step's fall in x'A x - 2 b'x.

    It ends only if no residual is left. With a `dot` that goes by rows, each row is a system of its own.
    """
    direction, last = np.zeros_like(solution), np.inf
    while True:
        step = preconditioned(residual)
        size = dot(residual, step)
        if not np.any(size > 0):
            return
        direction *= (size / last)[..., None]
        direction += step
        del step
        curved = times(direction)
        length, last = size / (dot(direction, curved) + 1e-300), size + 1e-300
        add_multiples(solution, length, direction)
        add_multiples(residual, -length, curved)
        yield length * size


def add_multiples(totals: Array, factors: Any, vectors: Array) -> None:
    """totals += factors * vectors with no temporary, for a contiguous float64 vector or each row of such."""
    rows = np.atleast_2d(totals)
    for total, factor, vector in zip(
        rows, np.broadcast_to(factors, len(rows)), np.atleast_2d(vectors), strict=True
    ):
        total[:] = blas.daxpy(vector, total, a=factor)

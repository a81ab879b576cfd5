"""Dense factorisations on all threads, by blocks. Triangular matrices are lower, in C order.

BLAS's own threads are a setting of the whole process, so they would make overlapping fits unrepeatable.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.linalg import blas, lapack

from ._core.dense import apply_triangle
from .data.chunk import Array
from .plan.costs import TILE
from .system.threads import in_parallel

SMALLEST_THREADED = 4 * TILE  # rows of a square matrix


def by_rows(work: Callable[[slice], object], start: int, stop: int, threads: int) -> None:
    """Call `work` on runs that cover these rows, the last run first."""
    height = max(-((start - stop) // threads), TILE // 4)
    firsts = reversed(range(start, stop, height))
    in_parallel([partial(work, slice(first, min(first + height, stop))) for first in firsts], threads)


def even_parts(values: Array, most: int) -> list[Array]:
    """The fewest runs of at most so many, as equal as may be. There must be some values."""
    return np.array_split(values, -(-len(values) // most))


def cholesky(matrix: Array, threads: int) -> Array:
    """Overwrite a symmetric matrix by L, where it is L L'. The method is left-looking."""
    size = len(matrix)
    width = TILE if threads > 1 and size >= SMALLEST_THREADED else size

    def update(rows: slice) -> None:
        matrix[rows, panel] -= matrix[rows, :first] @ matrix[panel, :first].T

    def divide(rows: slice) -> None:
        apply_triangle(matrix[rows, panel], matrix[panel, panel], inverse=True)

    for first in range(0, size, width):
        panel = slice(first, first + width)
        by_rows(update, first, size if first else 0, threads)
        upper, failed = lapack.dpotrf(matrix[panel, panel].T, overwrite_a=True)
        if failed:
            raise np.linalg.LinAlgError("rounding has made the matrix indefinite")
        matrix[panel, panel], matrix[panel, panel.stop :] = upper.T, 0
        by_rows(divide, panel.stop, size, threads)
    return matrix


def inverse_triangle(lower: Array, threads: int) -> Array:
    if threads == 1 or len(lower) < SMALLEST_THREADED:
        return lapack.dtrtri(lower.T)[0].T
    inverse = np.eye(len(lower))

    def solve(first: int, stop: int) -> None:
        apply_triangle(inverse[first:stop, :stop], lower[:stop, :stop], inverse=True, transposed=False)

    in_parallel([partial(solve, i, i + TILE) for i in reversed(range(0, len(lower), TILE))], threads)
    return inverse


def solve_transposed(lower: Array, rows: Array) -> Array:
    """L'^-1 x, for a vector x or for each row."""
    return blas.dtrsv(lower.T, rows) if rows.ndim == 1 else blas.dtrsm(1.0, lower.T, rows.T).T


def whiten(matrix: Array, whitener: Array, threads: int = 1) -> None:
    """Replace each row x by `whitener` x."""
    threads = threads if len(whitener) >= SMALLEST_THREADED else 1
    by_rows(lambda rows: apply_triangle(matrix[rows], whitener), 0, len(matrix), threads)


def add_products(rows: Array, upper: Array, threads: int) -> None:
    """Add R'R, where R is `rows`, to the upper triangle of a matrix. Each task has a tile to itself."""
    side = TILE * max(len(upper) // (TILE * 4 * int(threads**0.5)), 1)

    def add(i: int, j: int) -> None:
        tile = rows[:, i : i + side].T @ rows[:, j : j + side]
        upper[i : i + side, j : j + side] += np.triu(tile) if i == j else tile

    firsts = range(0, len(upper), side)
    in_parallel([partial(add, i, j) for i in firsts for j in firsts if i <= j], threads)


def product(left: Array, right: Array, threads: int) -> Array:
    """left @ right"""
    out = np.empty((len(left), right.shape[1]), np.result_type(left, right))
    threads = threads if left.size * right.shape[1] >= SMALLEST_THREADED**3 // 8 else 1
    by_rows(lambda rows: np.matmul(left[rows], right, out=out[rows]), 0, len(left), threads)
    return out

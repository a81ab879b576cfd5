"""A large lower triangular matrix, held as panels of rows so that its zeros take no room.

All work is in short steps on many threads. So Ctrl-C is soon seen, and no matrix is too large for LAPACK.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import lapack

from .._core.dense import add_product, apply_triangle, solve_triangle
from ..data.chunk import Array
from ..plan.memory import PANEL_ROWS
from ..system.threads import in_parallel

FEWEST_SHARED_BYTES = 1 << 21  # of a panel, for each thread that multiplies a vector by it
MOST_TASKS_PER_PANEL = 8


class Triangle:
    """A panel has its rows' entries up to its last row's diagonal."""

    def __init__(self, size: int, dtype: Any, threads: int):
        stops = [min(first + PANEL_ROWS, size) for first in range(0, size, PANEL_ROWS)]
        self._panels = [np.zeros(((stop - 1) % PANEL_ROWS + 1, stop), dtype) for stop in stops]
        self.dtype, self._threads = dtype, threads

    def __len__(self) -> int:
        return self._panels[-1].shape[1]

    def __iter__(self) -> Iterator[tuple[slice, Array]]:
        """Each panel's rows, and the panel."""
        return ((slice(panel.shape[1] - len(panel), panel.shape[1]), panel) for panel in self._panels)

    def fill(self, work: Callable[[slice, Array], object]) -> None:
        """Call `work` on all panels side by side, the longest first."""
        in_parallel([partial(work, *each) for each in self][::-1], self._threads)

    def copy(self, dtype: Any) -> "Triangle":
        other = Triangle(0, dtype, self._threads)
        other._panels = in_parallel([partial(panel.astype, dtype) for panel in self._panels], self._threads)
        return other

    def diagonal(self) -> Array:
        return np.concatenate([panel[:, rows].diagonal() for rows, panel in self]).astype(np.float64)

    def add_diagonal(self, values: Array) -> None:
        for rows, panel in self:
            np.einsum("ii->i", panel[:, rows])[:] += values[rows]

    def first_column(self) -> Array:
        return np.concatenate([panel[:, 0] for panel in self._panels])

    def row_addresses(self) -> Array:
        """For compiled code."""
        starts = [panel.ctypes.data + panel.strides[0] * np.arange(len(panel)) for panel in self._panels]
        return np.concatenate(starts).astype(np.uintp)

    def add(self, other: "Triangle") -> None:
        for panel, addend in zip(self._panels, other._panels, strict=True):
            panel += addend

    def add_outer(self, vector: Array, factor: float) -> None:
        column = vector.astype(self.dtype)[:, None]
        self.fill(lambda rows, panel: add_product(panel, column[rows], column[: rows.stop], factor))

    def scale_to_single(self, factors: Array) -> None:
        """Multiply rows and columns by these, and round to float32, with no second copy of the whole."""

        def convert(number: int, rows: slice) -> None:
            panel = self._panels[number]
            panel *= factors[: rows.stop]
            self._panels[number] = np.multiply(
                panel, factors[rows, None], out=np.empty(panel.shape, np.float32)
            )

        in_parallel([partial(convert, number, each[0]) for number, each in enumerate(self)], self._threads)
        self.dtype = np.float32

    def add_squares(self, block: Array) -> None:
        """Add B'B, for a block of rows that may lack the last columns."""

        def add(rows: slice, panel: Array) -> None:
            width = min(rows.stop, block.shape[1])
            if rows.start < width:
                left = block[:, rows.start : width]
                add_product(panel[: width - rows.start, :width], left, block[:, :width], 1.0, of_columns=True)

        self.fill(add)

    def factorise(self, least_pivot: float = 0.0) -> Array:
        """Overwrite a symmetric matrix by its Cholesky factor, and give the numbers of the rows in that.

        A row is left out if those before it explain all but `least_pivot` of its diagonal entry.
        The method is left-looking, and pivots within a panel.
        """
        waiting, kept, done = list(self), [], 0
        self._panels = []
        while waiting:
            rows, panel = waiting.pop(0)
            corner, order = _factor_corner(panel[:, rows].astype(np.float64), least_pivot)
            if len(order) == len(panel) and done == rows.start and (order == np.arange(len(order))).all():
                panel[:, rows] = corner
            else:
                panel = np.hstack([panel[order, :done], corner.astype(self.dtype)])
            if len(order):
                self._eliminate(waiting, panel, rows.start + order)
                self._panels.append(panel)
                kept.append(rows.start + order)
                done += len(order)
        return np.concatenate(kept)

    def _eliminate(self, waiting: list[tuple[slice, Array]], pivots: Array, columns: Array) -> None:
        """Finish these columns of the later panels, and take their products from each panel's corner."""
        done, stop = pivots.shape[1] - len(pivots), pivots.shape[1]
        moves = not np.array_equal(columns, np.arange(done, stop))

        def divide(part: Array) -> None:
            if moves:
                part[:, done:stop] = part[:, columns]
            add_product(part[:, done:stop], part[:, :done], pivots[:, :done], -1.0)
            apply_triangle(part[:, done:stop], pivots[:, done:], inverse=True)

        def update_corner(rows: slice, panel: Array) -> None:
            add_product(panel[:, rows], panel[:, done:stop], panel[:, done:stop], -1.0)

        cuts = min(-(-2 * self._threads // max(len(waiting), 1)), MOST_TASKS_PER_PANEL)
        parts = [part for _, panel in waiting for part in np.array_split(panel, cuts)]
        in_parallel([partial(divide, part) for part in parts], self._threads)
        in_parallel([partial(update_corner, *each) for each in waiting], self._threads)

    def times(self, vector: Array, transposed: bool = False) -> Array:
        vector, product = vector.astype(self.dtype), np.zeros(len(self))
        for rows, panel in self:
            if transposed:
                product[: rows.stop] += self._product(panel.T, vector[rows])
            else:
                product[rows] = self._product(panel, vector[: rows.stop])
        return product

    def solve(self, vector: Array, transposed: bool = False) -> Array:
        unit = float(np.abs(vector).max()) or 1.0  # keeps float32 in range
        solution = (vector / unit).astype(self.dtype)
        for rows, panel in list(self)[:: -1 if transposed else 1]:
            before = slice(0, rows.start)
            if not transposed:
                solution[rows] -= self._product(panel[:, before], solution[before])
            solve_triangle(panel[:, rows], solution[rows], transposed)
            if transposed:
                solution[before] -= self._product(panel[:, before].T, solution[rows])
        return unit * solution.astype(np.float64)

    def solve_rows(self, block: Array) -> None:
        """Replace each row x by L^-1 x, on one thread."""
        for rows, panel in self:
            add_product(block[:, rows], block[:, : rows.start], panel[:, : rows.start], -1.0)
            apply_triangle(block[:, rows], panel[:, rows], inverse=True)

    def solve_square(self, vector: Array) -> Array:
        """Against L L'."""
        return self.solve(self.solve(vector), transposed=True)

    def _product(self, matrix: Array, vector: Array) -> Array:
        count = min(self._threads, matrix.nbytes // FEWEST_SHARED_BYTES)
        if count < 2:
            return matrix @ vector
        tasks = [partial(np.matmul, part, vector) for part in np.array_split(matrix, count)]
        return np.concatenate(in_parallel(tasks, self._threads))


def _factor_corner(matrix: Array, least_pivot: float) -> tuple[Array, Array]:
    """The Cholesky factor of a small lower triangle, and the rows that it has, in its order."""
    upper, failed = lapack.dpotrf(matrix.T)
    if not failed and upper.diagonal().min() ** 2 > least_pivot:
        return upper.T, np.arange(len(matrix))
    if not least_pivot:
        raise np.linalg.LinAlgError("rounding has made the matrix indefinite")
    upper, order, rank, _ = lapack.dpstrf(matrix.T, tol=least_pivot)
    rank *= matrix.diagonal().max() > least_pivot  # LAPACK takes the first pivot unseen
    return np.triu(upper[:rank, :rank]).T, order[:rank].astype(np.int64) - 1

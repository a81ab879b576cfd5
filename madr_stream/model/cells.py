"""A sample's rows, sorted into cells along one variable."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..data.chunk import Array
from .effects import Axis

TAIL = 0.003  # the share of rows, at each end, that may lie beyond the cells
SKEWED = 0.125  # of the range: if three in four positive values lie below this, the cells are logarithmic
MOST_KNOTS, ROWS_PER_KNOT = 24, 50


@dataclass(frozen=True)
class Cells:
    axis: Axis
    places: Array  # each row's cell, or the nearest
    weights: Array  # of the rows, with a mean of 1
    inside: Array  # the same, but 0 for a row that lies beyond its cell
    is_ordered: bool

    @classmethod
    def of_keys(cls, variable: int, keys: Array, weights: Array, gaps: Array | None = None) -> "Cells":
        keys = keys.astype(np.intp)
        present = np.bincount(keys) > 0
        cells = np.flatnonzero(present).astype(float).repeat(3).reshape(-1, 3)
        inside = weights if gaps is None else weights * ~gaps
        return cls(Axis(variable, cells), (np.cumsum(present) - 1)[keys], weights, inside, False)

    @classmethod
    def of_numbers(cls, variable: int, x: Array, weights: Array, most: int, gaps: Array | None) -> "Cells":
        """One for each value, or about `most` of even width. Gaps have the last; the caller flags it."""
        gaps = np.zeros(len(x), bool) if gaps is None else gaps
        ordered = np.sort(x[~gaps])
        distinct, cut = ordered[np.append(True, np.diff(ordered) > 0)], int(TAIL * len(ordered))
        low, high = ordered[[cut, -1 - cut] if ordered[cut] < ordered[-1 - cut] else [0, -1]]
        is_log = bool(low > 0 and ordered[3 * len(ordered) // 4] - low < SKEWED * (high - low))
        within = distinct[(distinct >= low) & (distinct <= high)] if len(distinct) > most else distinct
        if len(within) <= most:
            lows = highs = within
            places = (within[1:] / 2 + within[:-1] / 2).searchsorted(x)
            low, high = within[0], within[-1]
        else:
            to, back = (np.log, np.exp) if is_log else (np.positive, np.positive)
            start, width = to(low), (to(high) - to(low)) / most * (1 + 1e-9)
            if not is_log and width < 50 * (step := np.diff(within).min()):  # as of whole numbers or days
                start, width = low - step / 2, step * np.ceil(width / step)
            places = ((to(x.clip(low, high)) - start) / (width or 1)).astype(np.intp)
            edges = back(start + width * np.arange(places.max() + 2))
            lows, highs = edges[:-1], edges[1:]
        places[gaps] = len(lows)
        inside = weights * (gaps | ((x >= low) & (x <= high)))
        masses = np.bincount(places, inside, len(lows) + 1)
        bounds = np.c_[lows, highs]
        bounds, used = np.vstack([bounds, [x[gaps.argmax()]] * 2]), masses > 0
        offsets = np.bincount(places, inside * (x - bounds[places, 0]), len(masses))[used] / masses[used]
        axis = Axis(variable, np.c_[bounds[used, 0] + offsets, bounds[used]], is_log)
        return cls(axis, np.maximum(np.cumsum(used) - 1, 0)[places], weights, inside, True)

    @property
    def size(self) -> int:
        return len(self.axis.cells)

    @cached_property
    def masses(self) -> Array:
        return np.bincount(self.places, self.weights, self.size)

    def only(self, chosen: Array) -> "Cells":
        places = np.full(self.size, -1)
        places[chosen] = np.arange(len(chosen))
        places = places[self.places]
        axis = replace(self.axis, cells=self.axis.cells[chosen], flag=-1)
        return replace(self, axis=axis, places=np.maximum(places, 0), inside=self.inside * (places >= 0))

    def coarser(self, most: int) -> "Cells":
        """Without the gaps: neighbours merged, or the commonest keys."""
        if not self.is_ordered:
            return self.only(np.sort(np.argsort(-self.masses, kind="stable")[:most]))
        fine = self.only(np.arange(self.size - (self.axis.flag >= 0)))
        (means, lows, highs), masses = fine.axis.cells.T, self.masses[: fine.size]
        slots = np.arange(fine.size)
        if fine.size > 1 and highs[0] > lows[0]:  # of even width, and those without rows count too
            bottoms, tops = np.log([lows, highs]) if self.axis.is_log else (lows, highs)
            slots = np.rint((bottoms - bottoms[0]) / (tops[0] - bottoms[0])).astype(np.intp)
        _, starts, groups = np.unique(
            slots // (slots[-1] // most + 1), return_index=True, return_inverse=True
        )
        means = np.add.reduceat(means * masses, starts) / np.add.reduceat(masses, starts)
        cells = np.c_[means, lows[starts], np.maximum.reduceat(highs, starts)]
        return replace(fine, axis=replace(fine.axis, cells=cells), places=groups[fine.places])

    def expected(self, values: Array) -> Array:
        """For each row, an estimate of the values' mean given its cell, which holds little of their noise."""
        sums = np.bincount(self.places, weighted := self.weights * values, self.size)
        if self.is_ordered:
            hats, inverse = self._smoother
            return (hats @ (inverse @ (sums @ hats))).take(self.places)
        # Random effects, with the variances by the method of moments.
        between, n_rows = float(sums @ (sums / self.masses)), len(values)
        noise = max(float(weighted @ values) - between, 0) / max(n_rows - self.size, 1)
        signal = (between - self.size * noise) / n_rows * (n_rows > self.size)
        return (sums / (self.masses + noise / signal) if signal > 0 else 0 * sums).take(self.places)

    @cached_property
    def _smoother(self) -> tuple[Array, Array]:
        """Hats in the cells, and the inverse of their normal equations. Knots go by rows and by cells."""
        n_gaps = int(self.axis.flag >= 0)
        x = self.axis.cells[: self.size - n_gaps, 0]
        ranks = np.cumsum(self.masses[: len(x)] / len(self.places) + 0.5 / len(x))
        wanted = np.linspace(ranks[0], ranks[-1], min(MOST_KNOTS, len(self.places) // ROWS_PER_KNOT + 2))
        knots = x if len(x) <= len(wanted) else x[np.unique(ranks.searchsorted(wanted).clip(0, len(x) - 1))]
        places = np.append(np.interp(x, knots, np.arange(len(knots))), [len(knots)] * n_gaps)
        hats = np.maximum(1 - np.abs(places[:, None] - np.arange(len(knots) + n_gaps)), 0)
        # Each knot's distance from the line through its neighbours is penalised, which steadies the tails.
        unit, share = np.eye(len(knots), hats.shape[1]), np.diff(knots)[1:] / (knots[2:] - knots[:-2])
        bends = unit[1:-1] - share[:, None] * unit[:-2] - (1 - share[:, None]) * unit[2:]
        gram = hats.T * self.masses @ hats + ROWS_PER_KNOT * bends.T @ bends
        return hats, np.linalg.pinv(gram, hermitian=True)

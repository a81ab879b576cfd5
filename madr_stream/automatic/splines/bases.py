"""The bases that a variable may have, from coarse to fine, and those that two may have together."""

import math
from dataclasses import replace

import numpy as np

from ...data.chunk import Array
from ...data.encoding.encoder import GAP
from ...features.splines import HATS, LEVELS, LINE, SCORES, Basis
from ...features.variables import Variable

SEGMENTS = 4, 16, 64, 256
MOST_PAIRED_KNOTS, MOST_CROSSED_KNOTS = 66, 33  # in a pair; and of the coarser, where both have hats
FEWEST_SEGMENT_ROWS = 4
EVEN_SHARE = 0.3  # of the knots, that are spread over the range rather than over the rows
LINE_TAIL = 0.002  # the share of rows, at each end, over which a line within a pair is flat
FEWEST_SCORED, ROWS_PER_SCORE = 8, 100  # levels. With fewer rows, a score would hold its own rows' noise

Bases = tuple[Basis, ...]


class Sampled:
    """A variable, its values in the sample, and its bases."""

    def __init__(self, variable: Variable, values: Array):
        self.variable, self.values = variable, values
        distinct, counts = np.unique(values, return_counts=True)
        self.low, self.high = float(distinct[0]), float(distinct[-1])
        # A span that overflows, or vanishes when inverted, has no knots to interpolate between.
        self.varies = 1e-290 < self.high - self.low < 1e300
        self.levels = Basis(variable.number, LEVELS, variable.n_keys) if variable.n_keys else None
        self.curves = self._curves(distinct, counts) if variable.is_ordered and self.varies else []
        # One function of the variable: for a number its line, and for a key its scores once there are any.
        self.simplest = self._line(distinct, counts) if self.varies and variable.has_line else None

    @property
    def singles(self) -> list[Basis]:
        return [basis for basis in (*self.curves, self.levels) if basis]

    @property
    def paired(self) -> list[Basis]:
        curves = (basis for basis in self.curves if basis.size <= MOST_PAIRED_KNOTS)
        return [basis for basis in (self.simplest, *curves, self.levels) if basis]

    @property
    def grids(self) -> list[Basis]:
        """Those of `paired` whose cells serve to screen pairs."""
        return self.paired if self.levels else self.curves[:2] or self.paired

    def set_scores(self, effects: Array, masses: Array) -> None:
        """Its levels' own effects. Effects that multiply are a product with these (Mandel 1961)."""
        scores = effects - effects @ masses / masses.sum()
        if FEWEST_SCORED <= len(scores) <= len(self.values) / ROWS_PER_SCORE and scores.any():
            scores = np.round(scores / np.abs(scores).max(), 6)
            self.simplest = Basis(self.variable.number, SCORES, 1, tuple(scores.tolist()))

    def _curves(self, values: Array, counts: Array) -> list[Basis]:
        """Hats. If there are few values, the finest have a knot at each, unless they have levels."""
        bases, gap = list[Basis](), [float(GAP)] * self.variable.is_cycle
        if gap:  # a missing time has a hat of its own, and so takes no hour's or season's effect
            values, counts = values[values != GAP], counts[values != GAP]
        for segments in SEGMENTS if len(values) > 2 else ():
            complete = len(values) <= 2 * segments
            if (bases and segments * FEWEST_SEGMENT_ROWS > len(self.values)) or (complete and self.levels):
                break
            knots = *gap, *(values if complete else _knots(values, counts, segments)).tolist()
            bases.append(Basis(self.variable.number, HATS, len(knots), knots))
            if complete:
                break
        return bases

    def _line(self, values: Array, counts: Array) -> Basis | None:
        shares = np.cumsum(counts) / counts.sum()
        low, high = values[np.minimum(shares.searchsorted([LINE_TAIL, 1 - LINE_TAIL]), len(values) - 1)]
        low, high = (float(low), float(high)) if low < high else (self.low, self.high)
        centre = float(np.clip(values, low, high) @ (counts / counts.sum()))
        return Basis(self.variable.number, LINE, 1, (low, centre, high)) if low < centre < high else None


def _knots(values: Array, counts: Array, segments: int) -> Array:
    """Mostly at quantiles, in which no tied value counts for much more than a segment."""
    masses = np.minimum(counts, counts.sum() / segments)
    masses = np.minimum(masses, masses.sum() / segments)
    places = np.cumsum(masses) - masses / 2
    places = (1 - EVEN_SHARE) * (places - places[0]) / (places[-1] - places[0])
    places += EVEN_SHARE * (values - values[0]) / (values[-1] - values[0])
    chosen = np.rint(np.interp(np.linspace(0, 1, segments + 1), places, np.arange(len(values))))
    return values[np.unique(chosen).astype(int)]


def crossed(pair: tuple[Sampled, Sampled], bases: Bases, most_cells: int) -> Bases | None:
    """The bases in their term's order, if it has few enough cells. A category may lose its rarest levels."""
    (small, _), (large, owner) = sorted(zip(bases, pair, strict=True), key=lambda each: each[0].size)
    if small.kind == large.kind == HATS and small.size > MOST_CROSSED_KNOTS:
        return None
    if small.size * large.size > most_cells:
        if not (owner.variable.is_ranked and large.kind == LEVELS and small.size**2 <= most_cells):
            return None
        large = replace(large, size=most_cells // small.size)
    return tuple(sorted((small, large), key=lambda basis: (basis.kind == HATS, -basis.size, basis.variable)))


def n_cells(bases: Bases) -> int:
    return math.prod(basis.size for basis in bases)


def n_entries(bases: Bases) -> int:
    """In a row."""
    return math.prod(basis.width for basis in bases)

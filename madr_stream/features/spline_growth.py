"""Splines with further knots and keys, for rows beyond those that they were chosen on.

The old functions lie in the span of the new. A new hat repeats the one at its end, and a new level the
rare ones', so coefficients that are copied likewise predict as before.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..data.chunk import Array, Chunk, densified
from ..data.encoding.encoder import OTHER
from .splines import HATS, LEVELS, SCORES, Basis, Splines
from .variables import Variable

FEWEST_BEYOND = 8  # rows, for a knot; fewer may be wild
LEAST_STEP = 0.25  # of the knots' spacing
FADED = 0.02  # an end whose coefficients are under this share of the others' size has had no rows


@dataclass(frozen=True, eq=False)
class Embedding:
    """Old features among new ones."""

    places: Array  # of the old, rising
    origins: Array  # for each new feature, the old one whose coefficient it starts with, or -1

    def coefficients(self, old: Array) -> Array:
        return np.append(old, 0)[self.origins]

    def padded(self, old: Array) -> Array:
        """With zeros for the new features, along the last axis."""
        new = np.zeros((*old.shape[:-1], len(self.origins)), old.dtype)
        new[..., self.places] = old
        return new

    def rows(self, old: Chunk) -> Chunk:
        size = len(self.origins)
        if old.indices is None:
            return replace(old, values=self.padded(old.values), n_features=size)
        return replace(old, indices=self.places.astype(old.indices.dtype)[old.indices], n_features=size)


def extents(splines: Splines, chunks: Iterable[Chunk]) -> dict[int, tuple[float, float]]:
    """The range of each variable that has hats, without its few furthest rows. Empty if rows are too few."""
    curved = sorted({basis.variable for term in splines.terms for basis in term.bases if basis.kind == HATS})
    ends = np.empty((0, len(curved)))
    for chunk in chunks if curved else ():
        ends = np.vstack([ends, densified(chunk.matrix()[:, curved])[chunk.row_weights() > 0]])
        if len(ends) > 2 * FEWEST_BEYOND:
            ends = np.partition(ends, [FEWEST_BEYOND, -FEWEST_BEYOND], axis=0)
            ends = np.vstack([ends[:FEWEST_BEYOND], ends[-FEWEST_BEYOND:]])
    if len(ends) < FEWEST_BEYOND:
        return {}
    lows, highs = np.sort(ends, axis=0)[[FEWEST_BEYOND - 1, -FEWEST_BEYOND]].tolist()
    return dict(zip(curved, zip(lows, highs, strict=True), strict=True))


def grown_splines(
    splines: Splines,
    coef: Array,
    variables: Sequence[tuple[Variable, Variable]],
    ranges: dict[int, tuple[float, float]],
) -> tuple[Splines, Embedding]:
    """`variables` are each as it was and as it is, and `ranges` the new rows' `extents`."""
    first = len(splines.lines)
    terms, places, origins = [], [np.arange(first)], [np.arange(first)]
    for term, table in splines.tables(coef):
        bases, numbers = [], first + np.arange(table.size).reshape(table.shape)
        is_old = np.ones(table.shape, bool)
        for axis, basis in enumerate(term.bases):
            if basis.kind == HATS and basis.variable in ranges:
                sizes = np.linalg.norm(np.moveaxis(table, axis, 0).reshape(basis.size, -1), axis=1)
                new, n_before = _with_knots(basis, *ranges[basis.variable], sizes < FADED * sizes.mean())
                sources = np.clip(np.arange(new.size) - n_before, 0, basis.size - 1)
            else:
                new, n_before = _with_keys(basis, *variables[basis.variable]), 0
                rare = OTHER if variables[basis.variable][0].is_ranked else -1
                sources = np.append(np.arange(basis.size), np.full(new.size - basis.size, rare))
            widths = [(0, 0)] * table.ndim
            widths[axis] = 0, 1
            numbers = np.pad(numbers, widths, constant_values=-1).take(sources, axis)
            widths[axis] = n_before, new.size - basis.size - n_before
            is_old = np.pad(is_old, widths)
            bases.append(new)
        places.append(sum(map(len, origins)) + np.flatnonzero(is_old))
        origins.append(numbers.ravel())
        terms.append(replace(term, bases=tuple(bases)))
        first += table.size
    return replace(splines, terms=tuple(terms)), Embedding(np.concatenate(places), np.concatenate(origins))


def _with_knots(basis: Basis, low: float, high: float, faded: Array) -> tuple[Basis, int]:
    """Also gives the number of new knots below the old. They are evenly spaced, and at most as many again."""
    knots = basis.knots
    usual = (knots[-1] - knots[0]) / (basis.size - 1)

    def steps(beyond: float, fades: bool, last_step: float) -> Array:
        """Hats that faded to nothing beyond their rows go on doing so."""
        beyond += last_step * fades
        if not LEAST_STEP * usual < beyond < 1e150:
            return np.zeros(0)
        step = max(usual, beyond / basis.size)
        return step * np.arange(1, math.ceil(beyond / step - LEAST_STEP) + 1)

    below = knots[0] - steps(knots[0] - low, faded[0], knots[1] - knots[0])[::-1]
    above = knots[-1] + steps(high - knots[-1], faded[-1], knots[-1] - knots[-2])
    new = np.concatenate([below, knots, above])
    if not (np.diff(new) > 0).all():  # the steps are lost in rounding
        return basis, 0
    return replace(basis, size=len(new), knots=tuple(new.tolist())), len(below)


def _with_keys(basis: Basis, old: Variable, new: Variable) -> Basis:
    """A basis that leaves out the rarest levels leaves out new ones too."""
    if basis.kind == LEVELS and basis.size == old.n_keys:
        return replace(basis, size=new.n_keys)
    if basis.kind == SCORES and old.is_ranked:
        return replace(basis, knots=basis.knots + (basis.knots[OTHER],) * (new.n_keys - len(basis.knots)))
    return basis

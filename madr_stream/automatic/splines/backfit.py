"""Ridge regression on a sample, with a penalty for each term, by backfitting (Buja et al. 1989).

A visit to a term solves for it alone, against the residuals of all the others, with the penalty that
maximises its marginal likelihood there (Tipping and Faul 2003). So terms that explain nothing fade out.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..._core.backfitting import Block, best_penalty
from ...data.chunk import Array
from ...features.splines import HATS, LEVELS, Basis, Line
from ..ridge import NEGLIGIBLE_ERROR
from .bases import Bases, Sampled

# Penalties: as a share of a row's part in the trace of a term's Gram matrix, and of the whole trace.
WEAKEST, STRONGEST = 1e-7, 10.0
MOST_DEVIATION = 0.7  # of a term's prior, in the target's. With more, a few rows could throw its corners far
INTERPOLATING = 1e-3  # the weakest for lines that outnumber the rows
FIRST_PENALTY = 100  # rows
MOST_DISCOUNTED = 8  # mixtures of lines
FEWEST_SWEEPS, MOST_SWEEPS, MOST_LINE_SWEEPS, LEAST_PROGRESS = 2, 8, 100, 0.01


@dataclass(eq=False)
class Fitted:
    """A term, or the lines in the axes that make their Gram matrix diagonal."""

    bases: Bases
    block: "Block | _Lines"
    band: Array  # its Gram matrix
    trace: float
    penalty: float
    coef: Array
    gain: float = 0.0  # of log marginal likelihood, at the last visit


class _Lines:
    """With the methods of a Block. They are few beside the rows, so no row has much say in them."""

    def __init__(self, lines: Sequence[Line], variables: Sequence[Sampled], weights: Array):
        self._rows = np.empty((len(lines), len(weights)))
        for row, line in zip(self._rows, lines, strict=True):
            row[:] = (variables[line.variable].values - line.centre) * line.scale
        gram = np.zeros((len(lines), len(lines)))
        for top in range(0, len(weights), 4096):
            part = self._rows[:, top : top + 4096] * np.sqrt(weights[top : top + 4096])
            gram += part @ part.T
        values, self.axes = np.linalg.eigh(gram)
        self.spectrum, self.noise = np.maximum(values, 0), 1.0

    def products(self, weights: Array, residuals: Array, coef: Array) -> Array:
        products = self._rows @ (weights * residuals) @ self.axes + self.spectrum * coef
        return np.column_stack([products, self.noise * self.spectrum])

    def mixture(self, axis: int) -> Array:
        return self.axes[:, axis] @ self._rows

    def subtract(self, coef: Array, residuals: Array) -> None:
        residuals -= self.axes @ coef @ self._rows


class Backfit:
    """The lines share one penalty, as a linear model's columns do. `weights` sum to the effective rows."""

    def __init__(self, variables: Sequence[Sampled], lines: Sequence[Line], y: Array, weights: Array):
        self.variables, self.lines, self.weights = variables, lines, weights
        self.n_rows, self._located = float(weights.sum()), dict[Basis, tuple[Array, Array]]()
        self._lines = _Lines(lines, variables, weights)
        self.straight = self._empty((), self._lines, self._lines.spectrum[:, None])
        self.terms: dict[Bases, Fitted] = {}
        self._start(y)

    def explained(self, y: Array) -> float:
        """The variance that the same terms explain of another target."""
        other = copy.copy(self)
        other.straight, *terms = (
            replace(term, coef=np.zeros_like(term.coef)) for term in (self.straight, *self.terms.values())
        )
        other.terms = {term.bases: term for term in terms}
        other._start(y)
        return max(other.variance - other.noise, 0.0)

    @property
    def leverage(self) -> float:
        """The mean, as the residuals are smaller than the noise by that share."""
        return float(np.clip(1 - self.weights @ self.residuals**2 / (self.n_rows * self.noise), 0, 0.99))

    @property
    def line_coef(self) -> Array:
        return self._lines.axes @ self.straight.coef

    @property
    def line_squares(self) -> Array:
        """Each one's sum of squares."""
        return self.line_coef**2 * (self._lines.axes**2 @ self._lines.spectrum)

    def effects(self) -> Array:
        """For each variable, about the gain of its line and of all its terms."""
        effects = np.zeros(len(self.variables))
        effects[[line.variable for line in self.lines]] = self.line_squares / (2 * self.noise)
        for term in self.terms.values():
            effects[[basis.variable for basis in term.bases]] += term.gain
        return effects

    def located(self, basis: Basis, keep: bool = True) -> tuple[Array, Array]:
        found = self._located.get(basis) or basis.locate(self.variables[basis.variable].values)
        return self._located.setdefault(basis, found) if keep else found

    def candidate(self, bases: Bases, residuals: Array, over_dates: bool) -> Fitted:
        """A term that is fitted to these residuals, and not yet added. Threads may make many at once.

        With `over_dates`, it may take over what the effects of single dates explain.
        """
        parts = [(*self.located(each, keep=len(bases) > 1), each.size, each.kind == HATS) for each in bases]
        block = Block(parts[0] if len(bases) > 1 else None, parts[-1])
        empty = self._empty(bases, block, block.gram(self.weights))
        found = [self._solved(empty, empty.band, block.products(self.weights, residuals, empty.coef))]
        if over_dates and (dates := self._dates(bases)):
            found.append(self._solved(empty, *self._between_levels(block, dates, residuals)))
        return max(found, key=lambda term: term.gain)

    def noisiness(self, candidate: Fitted) -> float:
        """The mean squared residual that it would leave where it acts, over the noise of all rows."""
        assert isinstance(block := candidate.block, Block)
        block.subtract(candidate.coef, left := self.residuals.copy())
        squares, sizes = block.products(self.weights, left, np.zeros(block.size))[:, 1], candidate.coef**2
        return float(sizes @ squares / (sizes @ candidate.band[:, 0] or 1)) / self.noise

    def add(self, candidate: Fitted) -> None:
        candidate.block.subtract(candidate.coef, self.residuals)
        self.terms[candidate.bases] = candidate
        if dates := self._dates(candidate.bases):  # they give up what it now explains
            self._visit(dates)
        self._visit(candidate)
        self._measure_noise()

    def remove(self, term: Fitted) -> None:
        term.block.subtract(-term.coef, self.residuals)
        del self.terms[term.bases]

    def settle(self) -> None:
        """Sweep until the noise falls slowly."""
        for count in range(1, (MOST_SWEEPS if self.terms else MOST_LINE_SWEEPS) + 1):
            before = self.noise
            self._sweep()
            if count >= FEWEST_SWEEPS and self.noise > (1 - LEAST_PROGRESS) * before:
                break

    def discount_lines(self) -> None:
        """Choose the lines' penalty again, with the levels' effects integrated out and not taken as known.

        A mixture of lines that is constant within levels, as of a month and its date, has only the levels
        for its evidence. Were it credited with their rows, lines that nearly cancel could grow without bound.
        """
        keys = [term for bases, term in self.terms.items() if len(bases) == 1 and bases[0].kind == LEVELS]
        lines, spectrum = self.straight, self._lines.spectrum.copy()
        if not (keys and self.lines):
            return
        for j in np.argsort(-np.abs(lines.coef))[:MOST_DISCOUNTED]:
            mixture, explained = self._lines.mixture(j), 0.0
            for term in keys:
                sums = term.block.products(self.weights, mixture, np.zeros_like(term.coef))[:, 0]
                explained = max(explained, sums**2 @ (1 / (term.band[:, 0] + term.penalty)))
            spectrum[j] = max(spectrum[j] - explained, 0)
        products = np.column_stack([(spectrum + lines.penalty) * lines.coef, self.noise * spectrum])
        limits = lines.penalty, max(STRONGEST * lines.trace, lines.penalty)
        lines.penalty, _, coef = best_penalty(spectrum[:, None], products, self.noise, limits[1], *limits)
        lines.block.subtract(coef - lines.coef, self.residuals)
        lines.coef = coef
        for term in keys:
            self._visit(term)

    def _dates(self, bases: Bases) -> Fitted | None:
        """The effects of single dates, if they are fitted and could stand in for this term."""
        variable = self.variables[bases[0].variable].variable
        if len(bases) > 1 or not variable.follows_date:
            return None
        for each in self.variables:
            if each.levels and (each.variable.column, each.variable.part) == (variable.column, "key"):
                return self.terms.get((each.levels,))
        return None

    def _between_levels(self, block: Block, levels: Fitted, residuals: Array) -> tuple[Array, Array]:
        """A block's Gram matrix and products, with the levels' random effects integrated out.

        Taken as known, those would hide any term that is constant within levels, though only such a term
        predicts for a new level. The mean of a level with the weight W counts with 1 / (1 / W + 1 / penalty).
        """
        (places, known), masses = self.located(levels.bases[0]), levels.band[:, 0]
        means = levels.block.products(self.weights, residuals, levels.coef)[:, 0] / (masses + (masses == 0))
        weights = self.weights * np.where(known, levels.penalty / (levels.penalty + masses[places]), 1)
        band = block.gram(weights)
        products = block.products(weights, np.where(known, means[places], residuals), np.zeros(block.size))
        products[:, 1] = self.noise * band[:, 0]
        return band, products

    def _solved(self, term: Fitted, band: Array, products: Array) -> Fitted:
        """With the best penalty, and the gain and the coefficients that go with it."""
        least = self.noise / self.variance / MOST_DEVIATION**2 if term.bases else 0.0
        least = max(least, WEAKEST * term.trace / self.n_rows)
        if not term.bases and len(term.coef) >= self.n_rows - 1:  # they could interpolate, whatever the noise
            least = INTERPOLATING * term.trace / self.n_rows
        limits = least, max(STRONGEST * term.trace, least)
        # The lines' evidence has a second peak if the target follows a difference of nearly equal columns.
        starts = [term.penalty] if term.bases else [term.penalty, least]
        found = (best_penalty(band, products, self.noise, start, *limits) for start in starts)
        penalty, gain, coef = max(found, key=lambda each: each[1])
        return replace(term, penalty=penalty, gain=gain, coef=coef)

    def _visit(self, term: Fitted) -> None:
        new = self._solved(term, term.band, term.block.products(self.weights, self.residuals, term.coef))
        term.block.subtract(new.coef - term.coef, self.residuals)
        term.penalty, term.gain, term.coef = new.penalty, new.gain, new.coef

    def _sweep(self) -> None:
        self.residuals -= self.weights @ self.residuals / self.n_rows
        self._lines.noise = self.noise
        for term in [self.straight] * bool(self.lines) + list(self.terms.values()):
            self._visit(term)
        self._measure_noise()

    def _measure_noise(self) -> None:
        """Where the likelihood is highest, the ridge objective is the noise times the rows less one."""
        penalties = sum(
            term.penalty * (term.coef @ term.coef) for term in (self.straight, *self.terms.values())
        )
        objective = float(self.weights @ self.residuals**2 + penalties)
        self.noise = max(objective / max(self.n_rows - 1, 1), NEGLIGIBLE_ERROR * self.variance)

    def _start(self, y: Array) -> None:
        self.residuals = y - self.weights @ y / self.n_rows
        self.noise = self.variance = float(self.weights @ self.residuals**2) / self.n_rows or 1.0
        self.settle()

    def _empty(self, bases: Bases, block: "Block | _Lines", band: Array) -> Fitted:
        trace = float(band[:, 0].sum()) or 1.0
        return Fitted(bases, block, band, trace, FIRST_PENALTY * trace / self.n_rows, np.zeros(len(band)))

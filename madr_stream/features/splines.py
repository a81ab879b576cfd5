"""The features of `kernel="spline"`: an ANOVA spline kernel, written out as sparse rows.

The *variables* are a matrix's columns, or what `Encoder.keyed` makes of a table's. Each number has a straight
line, which goes on beyond the training range. A *term* adds a basis of one variable, or the products of
two bases. The objective penalises all coefficients alike, so a term's scale is its prior deviation.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from .._core.rows import Rows
from .._core.splines import KINDS, Expander, locate
from ..data.chunk import Array, Chunk

LEVELS, LINE, SCORES, HATS = "levels", "line", "scores", "hats"
UNLIMITED = 1e300
DENSE_VALUES = 1 << 17  # that a prediction converts at a time


@dataclass(frozen=True, order=True)
class Basis:
    """Functions of one variable, all of which are constant beyond the ends of their range.

    "levels" has an indicator for each key below `size`. "hats" are the linear B-splines on the knots.
    "line" has the knots (low, centre, high), and is (x - centre) / (high - low).
    "scores" is one function of a key, whose values stand in place of knots. Any other key scores 0.
    """

    variable: int
    kind: str
    size: int
    knots: tuple[float, ...] = ()

    @property
    def width(self) -> int:
        """Its non-zeros in a row."""
        return 1 + (self.kind == HATS)

    def locate(self, values: Array) -> tuple[Array, Array]:
        """As _core/splines.pyx describes."""
        places, numbers = np.empty(len(values), np.int32), np.empty(len(values), np.float32)
        knots, values = np.array(self.knots, float), np.ascontiguousarray(values, float)
        locate(KINDS[self.kind], self.size, knots, values, places, numbers)
        return places, numbers


@dataclass(frozen=True)
class SplineTerm:
    bases: tuple[Basis, ...]  # one or two
    scale: float

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(basis.size for basis in self.bases)


@dataclass(frozen=True)
class Line:
    """The feature (x - centre) * scale, with x held between the limits."""

    variable: int
    centre: float
    scale: float
    low: float = -UNLIMITED
    high: float = UNLIMITED


@dataclass(frozen=True)
class Splines:
    """The features are the lines, and then those of the terms."""

    n_variables: int
    lines: tuple[Line, ...]
    terms: tuple[SplineTerm, ...]

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Splines":
        """Raises KeyError, TypeError or ValueError if the parts do not fit together."""

        def basis(variable: int, kind: str, size: int, knots: list[float]) -> Basis:
            if not all(map(math.isfinite, knots)) or not (kind == SCORES or (np.diff(knots) > 0).all()):
                raise ValueError("its knots do not rise")
            return Basis(range(fields["n_variables"]).index(variable), kind, int(size), tuple(knots))

        lines = tuple(Line(**each) for each in fields["lines"])
        terms = tuple(
            SplineTerm(tuple(basis(**each) for each in term["bases"]), term["scale"])
            for term in fields["terms"]
        )
        numbers = [term.scale for term in terms] + [value for line in lines for value in vars(line).values()]
        if not all(map(math.isfinite, numbers)) or not all(len(term.bases) in (1, 2) for term in terms):
            raise ValueError("its splines are malformed")
        splines = cls(fields["n_variables"], lines, terms)
        splines._expander  # noqa: B018
        return splines

    def __getstate__(self) -> dict[str, Any]:
        return {"n_variables": self.n_variables, "lines": self.lines, "terms": self.terms}

    @property
    def n_features(self) -> int:
        return self._expander.n_features

    @property
    def width(self) -> int:
        """The entries of a row."""
        return self._expander.width

    @property
    def row_cost(self) -> float:
        """About the nanoseconds that a row's features take."""
        return 2.0 * (self.width + self.n_variables)

    def __call__(self, chunk: Chunk, dtype: Any = float) -> Chunk:
        """The same rows as CSR. The variables must be finite."""
        shape, size = (chunk.n_rows, self.width), np.dtype(dtype).itemsize
        # The allocator keeps one large block for the next chunk, but would return two to the system.
        block = np.empty((size // 4 + 1, *shape), np.int32)
        values, indices = block[:-1].reshape(-1).view(dtype).reshape(shape), block[-1]
        self._expander.expand(_matrix(chunk), values, indices)
        indptr = np.arange(0, values.size + 1, self.width, dtype=np.int64)
        return replace(
            chunk, values=values.ravel(), indices=indices.ravel(), indptr=indptr, n_features=self.n_features
        )

    def times(self, chunk: Chunk, coefs: Array) -> Array:
        """The products of the features with each row of `coefs`."""
        step = DENSE_VALUES // self.n_variables + 1
        if chunk.n_rows <= step:
            return self._expander.times(_matrix(chunk), coefs)
        return np.hstack([self.times(block, coefs) for block in chunk.blocks(step)])

    def tables(self, coef: Array) -> Iterator[tuple[SplineTerm, Array]]:
        """Each term, with the coefficients on its bases' own functions."""
        first = len(self.lines)
        for term in self.terms:
            yield (
                term,
                term.scale * coef[first : (first := first + math.prod(term.shape))].reshape(term.shape),
            )

    def slopes(self, coef: Array) -> Iterator[tuple[Line, float]]:
        return ((line, line.scale * each) for line, each in zip(self.lines, coef.tolist(), strict=False))

    @cached_property
    def _expander(self) -> Expander:
        bases = sorted({basis for term in self.terms for basis in term.bases})
        numbers = {basis: number for number, basis in enumerate(bases)}
        return Expander(
            self.n_variables,
            [tuple(vars(line).values()) for line in self.lines],
            [(KINDS[basis.kind], basis.variable, basis.size, len(basis.knots)) for basis in bases],
            np.fromiter(chain.from_iterable(basis.knots for basis in bases), float),
            [[numbers[basis] for basis in term.bases] for term in self.terms],
            [term.scale for term in self.terms],
        )


def _matrix(chunk: Chunk) -> Array:
    return chunk.values if not chunk.sparse and chunk.values.dtype == float else Rows(chunk).dense()

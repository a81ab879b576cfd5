"""The pairs of columns that splines combine: those that `interactions` allows, and those left unused."""

import warnings

from ..automatic.splines.selection import Pair
from ..data import Schema
from ..data.columns.matching import ColumnFinder
from ..data.columns.positions import column_names
from ..data.source import listing
from ..errors import ParameterError
from ..features.splines import Splines
from ..features.variables import combined_columns

NamedPairs = tuple[tuple[int | str, ...], ...]


def listed_pairs(schema: Schema, interactions: int | NamedPairs) -> int | set[Pair]:
    """The most pairs, or the pairs by their columns' numbers. A column that the data lacks is refused."""
    return interactions if isinstance(interactions, int) else set(_numbered(schema, interactions))


def warn_of_unused_pairs(schema: Schema, interactions: int | NamedPairs, splines: Splines) -> None:
    if isinstance(interactions, int):
        return
    used, numbered = combined_columns(schema, splines), _numbered(schema, interactions)
    if unused := [pair for pair, columns in zip(interactions, numbered, strict=True) if columns not in used]:
        pairs = listing(unused, 5, lambda pair: ":".join(map(str, pair)))
        warnings.warn(f"the data shows no joint effect of {pairs}, so the model has none", stacklevel=4)


def _numbered(schema: Schema, pairs: NamedPairs) -> list[Pair]:
    names = column_names(schema.raw_columns())
    if schema.zero_based is False:  # as in the file
        names = [str(j + 1) for j in range(len(names))]
    finder = ColumnFinder("for interactions, the data", names)

    def number(column: int | str) -> int:
        if isinstance(column, str):
            return finder.one(column)
        if not 0 <= column < len(names):
            raise ParameterError(
                f"interactions names column {column}, but they run from 0 to {len(names) - 1}"
            )
        return column

    return [frozenset(map(number, pair)) for pair in pairs]

"""The text of cells that were read as numbers.

A block of a text table may look like numbers in a column that all rows together show to be a category. Read
as such, it has lost spellings that are levels: NA, 1E5, True or 20 digits. Its file is then read again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .pieces import Piece


@dataclass(frozen=True)
class Spellings:
    """`read` gives the pieces of these columns of a file, as text. `columns` are those of the features."""

    read: Callable[[frozenset[int]], dict[int, list["Piece"]]]
    columns: Sequence[int]
    found: dict[int, list["Piece"]] = field(default_factory=dict)

    def of(self, features: Sequence[int]) -> list[list["Piece"]]:
        if wanted := frozenset(self.columns[k] for k in features).difference(self.found):
            self.found.update(self.read(wanted))
        return [self.found[self.columns[k]] for k in features]

    def reordered(self, order: Sequence[int]) -> "Spellings":
        return replace(self, columns=[self.columns[k] for k in order])

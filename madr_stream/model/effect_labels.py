"""The words and numbers on pictures of effects."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from ..data.chunk import Array
from ..data.encoding.encoder import CATEGORY, LIST, MONTHS, WEEKDAYS, YEAR, Column
from ..features.variables import Variable, variables_of
from .effects import Axis
from .model import Model


@dataclass(frozen=True)
class Labels:
    """The user's names and units."""

    model: Model
    names: Sequence[str]
    shown: Callable[[str], str]

    @cached_property
    def _variables(self) -> list[Variable]:
        return variables_of(self.model.schema)

    @property
    def target(self) -> str:
        return self.text(self.model.schema.target or "the target", 28)

    def text(self, text: str, most: int) -> str:
        """Names often differ only at their ends, so it is the middle that goes."""
        text = self.shown(text)
        return text if len(text) <= most else f"{text[: most - most // 3 - 1]}…{text[-(most // 3) :]}"

    def columns(self, columns: Sequence[int], most: int) -> str:
        room = max(most // len(columns), most - min(len(self.names[j]) for j in columns) * (len(columns) - 1))
        return " \N{MULTIPLICATION SIGN} ".join(self.text(self.names[j], room) for j in columns)

    def size(self, deviation: float) -> str:
        if self.model.link and deviation > 0.4:
            return f"\N{MULTIPLICATION SIGN}/÷{short_number(math.exp(min(deviation, 700)), 3)}"
        return f"±{percent(deviation).lstrip('+') if self.model.link else short_number(deviation, 3)}"

    def column(self, axis: Axis) -> Column | None:
        encoder = self.model.schema.encoder
        return encoder.columns[self._variables[axis.variable].column] if encoder else None

    def part(self, axis: Axis) -> str:
        return self._variables[axis.variable].part

    def axis(self, axis: Axis, most: int) -> str:
        column, j, part = self.column(axis), self._variables[axis.variable].column, self.part(axis)
        if column and column.kind == LIST and part == "value":
            first = next(each.number for each in self._variables if each.column == j)
            return f"{self.text(self.names[j], most - 5)}[{axis.variable - first}]"
        ending = f" ({part})" * (part in ("hour", "weekday", "month"))
        return self.text(self.names[j], most - len(ending)) + ending

    def keys(self, axis: Axis, most: int) -> list[str] | None:
        """The names of its cells, unless it is a scale."""
        column, keys = self.column(axis), axis.cells[:, 0]
        if column and column.kind == CATEGORY:
            names = "(missing)", "(other)", *column.levels
            return [self.text(names[int(key)], most) for key in keys]
        if self.part(axis) == "gap":
            return [("present", "missing")[int(key)] for key in keys]
        cycle = {"weekday": WEEKDAYS, "month": MONTHS}.get(self.part(axis))
        return [cycle[int(key) - 1] for key in keys] if cycle else None

    def cells(self, axis: Axis) -> Array:
        """Without that of the gaps. Times are in days since 1970."""
        cells, column = axis.cells[: len(axis.cells) - (axis.flag >= 0)], self.column(axis)
        if column and self.part(axis) == "trend":
            return (cells * YEAR + column.fills[0]) / 86400
        return cells - (self.part(axis) == "hour")


def percent(log: float) -> str:
    return "+" * bool(log > 0) + f"{short_number(100 * math.expm1(min(log, 700)), 3)}%"


def short_number(value: float, digits: int) -> str:
    value = float(f"{value:.{digits}g}") + 0.0
    return (f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:g}").replace(
        "-", "\N{MINUS SIGN}", value < 0
    )

"""A coded row in SQL: each cell is read as the encoder reads it, whether it is typed or text."""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from math import isfinite

from ...data import Schema
from ...data.encoding.decision import encoder_of
from ...data.encoding.encoder import CATEGORY, FIRST_LEVEL, GAP, LIST, NUMBER, OTHER, Column
from ...data.raw.levels import BOOLEANS, DECIMAL, FALSE, MISSING, TIMESTAMP, TRUE, answers_among, level_of
from ...errors import ParameterError
from .dialects import Dialect, case, number

_BLANKS = 9, 10, 13, 32, 0x202F, 0x3000
_NANS = "NaN", "nan", "NAN"
_SEASON_SHIFT = 5 * 146097  # days: whole eras of 400 years, which make every date's number positive
_DAYS_TO_1970 = 719_162  # from 0001-01-01, a Monday


class CodedRow:
    """Terms ask for its values by their places, and the inner query then selects what they need."""

    def __init__(self, schema: Schema, dialect: Dialect):
        self.encoder, self.dialect = encoder_of(schema), dialect
        self.fills = bool(schema.encoder or schema.fills)  # if not, a gap makes the prediction NULL
        self._codes = schema.missing_values
        self._selected: dict[str, tuple[str, str]] = {}  # by alias: the column's name, and the expression

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for name, _ in self._selected.values()))

    def query(self) -> str:
        seen: dict[object, str] = {}
        for name in self.names:
            if (other := seen.setdefault(self.dialect.identity(name), name)) != name:
                raise ParameterError(
                    f"{self.dialect.title} cannot tell the columns {other!r} and {name!r} apart; rename one"
                )
        columns = [f"{expression} AS {alias}" for alias, (_, expression) in self._selected.items()] or ["1"]
        self.dialect.require_room(len(columns))
        return "  SELECT\n    " + ",\n    ".join(columns) + f"\n  FROM data{self.dialect.barrier}"

    def kept(self, name: str) -> str:
        self._selected[alias := f"k{len(self._selected) + 1}"] = name, self._cell(name)
        return alias

    def value(self, place: int) -> str:
        """A number, a time in seconds, or a category's text. A gap is NULL, or in a category ''."""
        j = self._number_of(place)
        column, alias = self.encoder.columns[j], f"c{j + 1}"
        if alias not in self._selected:
            self._selected[alias] = column.name, self._coded(column)
        if column.placeholders:
            days = ", ".join(map(str, column.placeholders))
            return f"(CASE WHEN {self._day(alias)} IN ({days}) THEN NULL ELSE {alias} END)"
        if column.kind != LIST:
            return alias
        return self._without_codes(self.dialect.element(alias, place - self.encoder.places[j]))

    def scaled(self, place: int, origin: float, scale: float, fill: float) -> str:
        """(value - origin) * scale, or for a gap `fill`."""
        value = self.value(place)
        value = value if (origin, scale) == (0, 1) else f"({value} - {number(origin)}) * {number(scale)}"
        return f"coalesce({value}, {number(fill)})" if self.fills else value

    def code(self, place: int) -> str:
        """A category's."""
        column = self.encoder.columns[self._number_of(place)]
        return self.dialect.looked_up(self.value(place), self._spellings(column), OTHER)

    def by_code(self, place: int, results: Sequence[str]) -> str:
        """The one of these expressions that a category's code picks."""
        column = self.encoder.columns[self._number_of(place)]
        pairs = ((self.dialect.text(text), results[code]) for text, code in self._spellings(column).items())
        return case(self.value(place), pairs, results[OTHER])

    def calendar(self, place: int, part: str) -> str:
        """A time's "hour", "weekday", "month" or "season", from 0, or its "day" since 1970."""
        seconds, whole = f"({self.value(place)} + {number(86400 * _DAYS_TO_1970)})", self.dialect.whole
        day = whole(f"{seconds} / 86400")
        return {
            "hour": f"{whole(f'{seconds} / 3600')} % 24",
            "weekday": f"{day} % 7",
            "month": f"{self.dialect.month(day)} - 1",
            "season": whole(
                f"(({self._day(self.value(place))} + {_SEASON_SHIFT}) % 146097 * 400 % 146097) / 400.0"
            ),
            "day": self._day(self.value(place)),
        }[part]

    def _day(self, seconds: str) -> str:
        """Since 1970. Only what is positive can be rounded down, and a zone may reach before the year 1."""
        shift = _DAYS_TO_1970 + 1
        return f"{self.dialect.whole(f'({seconds} + {number(86400 * shift)}) / 86400')} - {shift}"

    def _number_of(self, place: int) -> int:
        return bisect_right(self.encoder.places, place) - 1

    def _cell(self, name: str) -> str:
        return f"data.{self.dialect.name(name)}"  # unqualified, SQLite takes an unknown name for a string

    def _coded(self, column: Column) -> str:
        cell, dialect = self._cell(column.name), self.dialect
        if column.kind == LIST:
            return cell
        if column.kind == CATEGORY:
            return self._level(cell, column)
        text = f"trim(CAST({cell} AS TEXT))"
        gaps = f"WHEN {text} IN ({dialect.texts([*MISSING, *_NANS, 'NaT', *self._codes])}) THEN NULL"
        if column.kind == NUMBER:
            truths = (
                f"WHEN {text} IN ({dialect.texts(each)}) THEN {k}" for k, each in enumerate((FALSE, TRUE))
            )
            return self._without_codes(dialect.number(cell, text, " ".join([gaps, *truths])))
        if column.day_first is not None:
            text = dialect.year_first(text, column.day_first)
        if column.fills[0] // 86400 == 0:  # times of day
            text = f"(CASE WHEN {text} LIKE '__:%' THEN '1970-01-01 ' ELSE '' END || {text})"
        text = f"({text} || CASE WHEN {text} LIKE '____-__' THEN '-01' ELSE '' END)"  # months
        from ...data.raw.dates import times_among

        seconds = dialect.seconds(text, column.zone)
        for code in times_among(self._codes):
            seconds = f"nullif({seconds}, {number(code)})"
        return f"CASE WHEN {cell} IS NULL THEN NULL {gaps} ELSE {seconds} END"

    def _without_codes(self, value: str) -> str:
        for code in self._codes:
            with suppress(ValueError):
                value = f"nullif({value}, {number(float(code))})" if isfinite(float(code)) else value
        return value

    def _level(self, cell: str, column: Column) -> str:
        """Trimmed text. If any level is a number, numbers are spelled as `_key` spells them."""
        dialect = self.dialect
        text = f"replace(CAST({cell} AS TEXT), {dialect.characters([0xA0])}, ' ')"
        text = f"coalesce(trim({text}, {dialect.characters(_BLANKS)}), '')"
        if not self._has_numbers(column):
            return text
        sign = f"CASE WHEN {text} LIKE '-%' THEN ' -' ELSE ' ' END"
        digits = f"CASE WHEN {text} LIKE '%.%' THEN rtrim(rtrim({text}, '0'), '.') ELSE {text} END"
        return f"CASE WHEN {dialect.is_decimal(text)} THEN {sign} || ltrim({digits}, '+-0') ELSE {text} END"

    def _has_numbers(self, column: Column) -> bool:
        return any(re.match(DECIMAL, text) for text in (*column.levels, *self._codes))

    def _spellings(self, column: Column) -> dict[str, int]:
        """The code of each text that `_level` may give. A level's own spelling comes before any other's."""
        levels = dict.fromkeys(["", *map(level_of, self._codes)], GAP)
        levels |= {level: code for code, level in enumerate(column.levels, FIRST_LEVEL)}
        levels |= {truth: FIRST_LEVEL + k for truth, k in answers_among(column.levels).items()}
        key = _key if self._has_numbers(column) else str
        spellings = {key(level): code for level, code in levels.items()}
        for level, code in levels.items():
            for text in self._other_spellings(level):
                spellings.setdefault(key(text), code)
        if column.levels and all(re.match(DECIMAL, level) for level in column.levels):
            spellings |= dict.fromkeys(_NANS, GAP)
        return spellings

    def _other_spellings(self, level: str) -> Iterator[str]:
        yield unicodedata.normalize("NFD", level)
        if level in BOOLEANS:
            yield from (text for text, meaning in BOOLEANS.items() if meaning == level)
            yield from [str(int(level == "true"))] * self.dialect.truths_are_numbers
        elif re.match(TIMESTAMP, time := f"{level} 00:00:00" if len(level) == 10 else level):
            yield from (time, time.replace(" ", "T", 1))
        elif level == "0":
            yield "-0"
        elif re.match(DECIMAL, level) and "." in level:  # as a database prints a float
            yield from (repr(float(level)), re.sub(r"^(-?\d)e", r"\1.0e", f"{float(level):.15g}"))


def _key(level: str) -> str:
    """A number begins with a space, which no level does, and has no leading zero."""
    return " " + "-" * level.startswith("-") + level.lstrip("-0") if re.match(DECIMAL, level) else level

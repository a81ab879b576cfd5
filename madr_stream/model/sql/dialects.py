"""What the databases spell differently. All of the user's text passes through `name` or `text`."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ...data.chunk import Array
from ...data.raw.levels import DECIMAL
from ...errors import ParameterError

_OFFSET = "(:[0-9.]+) ?(Z|UTC|[-+][0-9][0-9](:?[0-9][0-9]){0,2})$"
# A database would pass over what else follows a time, such as PM or EST.
_TIME = "^[0-9]{4}[-/.0-9]*([T ]+[0-9:.]+ ?(Z|UTC|[-+][0-9:]+)?)?$"
_NOT_A_TIME = "not a time like 2024-12-31 23:59:00+01:00: "
_ZONE_DAYS = -25_567, 47_482  # 1900 to 2100: SQLite is given a zone's offsets for these
_BRANCHES = 6  # of each CASE in a search


def number(value: float) -> str:
    """With an exponent, as DuckDB otherwise reads a decimal of few digits."""
    text = repr(float(value) + 0.0)
    text += "e0" * ("e" not in text)
    return f"({text})" if value < 0 else text


def case(key: str, pairs: Iterable[tuple[str, str]], otherwise: str) -> str:
    lines = [f"\n      WHEN {value} THEN {result}" for value, result in pairs if result != otherwise]
    return f"CASE {key}{''.join(lines)}\n      ELSE {otherwise} END" if lines else otherwise


def _searched(value: str, bounds: Sequence[str], results: Sequence[str]) -> str:
    """The result after the last bound that the value reaches."""
    if not bounds:
        return results[0]
    step = math.ceil(len(results) / _BRANCHES)
    starts = range(0, len(results), step)
    *parts, last = (_searched(value, bounds[k : k + step - 1], results[k : k + step]) for k in starts)
    lines = [f"WHEN {value} < {bounds[k - 1]} THEN {part}" for k, part in zip(starts[1:], parts, strict=True)]
    return f"\n      CASE {' '.join(lines)} ELSE {last} END"


def _digits(values: Array) -> list[str]:
    return [repr(value + 0.0).removesuffix(".0") for value in values.tolist()]


class Dialect:
    """DuckDB's, from which the others differ. Arguments and results are SQL, but for the user's own text."""

    title, truths_are_numbers = "DuckDB", False
    barrier = ""  # ends the inner query, so that its expressions are not copied into every term
    _GREATEST, _LEAST, _MOST_COLUMNS = "greatest", "least", math.inf

    def require_room(self, n_columns: int) -> None:
        if n_columns > self._MOST_COLUMNS:
            raise ParameterError(
                f"this query needs {n_columns:,} columns at once, and {self.title} allows "
                f"{self._MOST_COLUMNS:,}; use --dialect duckdb, or train on fewer columns"
            )

    def name(self, name: str) -> str:
        if not name:
            raise ParameterError("SQL cannot name a column that has no name; name it, or train without it")
        return self._quoted(name, '"')

    def identity(self, name: str) -> object:
        """Equal for names that mean the same column."""
        return name.encode(errors="replace").lower()

    def text(self, text: str) -> str:
        return self._quoted(text, "'")

    def texts(self, texts: Iterable[str]) -> str:
        return ", ".join(map(self.text, texts))

    def characters(self, points: Iterable[int]) -> str:
        return " || ".join(f"chr({point})" for point in points)

    def clipped(self, value: str, low: float, high: float | None = None) -> str:
        value = f"{self._GREATEST}({value}, {number(low)})"
        return value if high is None else f"{self._LEAST}({value}, {number(high)})"

    def whole(self, positive: str) -> str:
        return f"CAST(floor({positive}) AS INTEGER)"

    def entry(self, values: Array, index: str) -> str:
        """Of a constant array, from 0."""
        return f"(CAST('[{','.join(_digits(values))}]' AS DOUBLE[]))[1 + {index}]"

    def looked_up(self, text: str, codes: Mapping[str, int], otherwise: int) -> str:
        """The code of a text."""
        place = f"enum_code(TRY_CAST({text} AS ENUM({self.texts(codes)})))"
        return self.entry(np.array([*codes.values(), otherwise]), f"coalesce({place}, {len(codes)})")

    def interpolated(self, value: str, knots: Array, heights: Array) -> str:
        """As `numpy.interp`."""
        segments = zip(heights, np.diff(heights), knots, np.diff(knots), strict=False)
        lines = [
            f"{number(height)} + {number(rise)} * (({value} - {number(knot)}) / {number(run)})"
            for height, rise, knot, run in segments
        ]
        return _searched(value, list(map(number, knots)), [number(heights[0]), *lines, number(heights[-1])])

    def month(self, day: str) -> str:
        """From 1, of a day since 0001-01-01."""
        return f"extract(month FROM DATE '0001-01-01' + {day})"

    def element(self, cell: str, index: int) -> str:
        return f"nullif(CAST({cell}[{index + 1}] AS DOUBLE PRECISION), 'NaN')"

    def is_decimal(self, text: str) -> str:
        return self._matches(text, DECIMAL)

    def number(self, cell: str, text: str, words: str) -> str:
        """`words` are the WHEN clauses for text that is not digits."""
        cast = f"CAST({cell} AS DOUBLE)"
        return f"CASE WHEN typeof({cell}) <> 'VARCHAR' THEN nullif({cast}, 'NaN') {words} ELSE {cast} END"

    def year_first(self, text: str, day_first: bool) -> str:
        """31/03/2024 as 2024-03-31."""
        return self._replaced(
            text, "^([0-9][0-9]?)[-/.]([0-9][0-9]?)[-/.]([0-9]{4})", r"\3-\2-\1" if day_first else r"\3-\1-\2"
        )

    def seconds(self, text: str, zone: str | None) -> str:
        """Since 1970 on the zone's clock. Text needs its year first, and a 24-hour clock."""
        checked = f"CASE WHEN {self._matches(text, _TIME)} THEN '' ELSE {self.text(_NOT_A_TIME)} END || "
        if zone is None:
            clock = self._replaced(text, _OFFSET, r"\1")
            return self._epoch(f"CAST({checked}{clock} AS TIMESTAMP)")
        instant, offset = f"CAST({checked}{text} AS TIMESTAMPTZ)", _fixed_offset(zone)
        if offset is None:
            local = self._epoch(f"({instant} AT TIME ZONE {self.text(zone)})")
        else:
            local = f"{self._epoch(instant)} + {number(offset)}"
        naive = self._epoch(f"CAST({checked}{text} AS TIMESTAMP)")
        return f"CASE WHEN {self._matches(text, _OFFSET)} THEN {local} ELSE {naive} END"

    def _epoch(self, time: str) -> str:
        return f"CAST(extract(epoch FROM {time}) AS DOUBLE PRECISION)"

    def _matches(self, text: str, pattern: str) -> str:
        return f"regexp_matches({text}, {self.text(pattern)})"

    def _replaced(self, text: str, pattern: str, replacement: str) -> str:
        return f"regexp_replace({text}, {self.texts([pattern, replacement])})"

    def _quoted(self, text: str, quote: str) -> str:
        if re.search("[\0\ud800-\udfff]", text):
            raise ParameterError(f"SQL cannot hold a character of {text!r}; remove it, and train again")
        return quote + text.replace(quote, 2 * quote) + quote


class Postgres(Dialect):
    title, barrier = "PostgreSQL", " OFFSET 0"
    _MOST_COLUMNS = 1664

    def identity(self, name: str) -> object:
        return name.encode(errors="replace")[:63]

    def text(self, text: str) -> str:
        """In a plain string, what a backslash means depends on a setting."""
        return "E" * ("\\" in text) + super().text(text.replace("\\", "\\\\"))

    def entry(self, values: Array, index: str) -> str:
        return f"({self._array(values)})[1 + {index}]"

    def looked_up(self, text: str, codes: Mapping[str, int], otherwise: int) -> str:
        self.texts(codes)  # refuses what JSON would escape, but no text can hold
        table = self.text(json.dumps(codes, ensure_ascii=False))
        return f"coalesce(CAST(CAST({table} AS JSONB) ->> {text} AS INTEGER), {otherwise})"

    def interpolated(self, value: str, knots: Array, heights: Array) -> str:
        """From arrays, since it would compile a tree of cases for longer than it runs."""
        value = f"CAST({self.clipped(value, knots[0], knots[-1])} AS DOUBLE PRECISION)"
        place = f"width_bucket({value}, {self._array(knots[:-1])}) - 1"
        height, rise, knot, run = (
            self.entry(each, place) for each in (heights, np.diff(heights), knots, np.diff(knots))
        )
        return f"({height} + {rise} * (({value} - {knot}) / {run}))"

    def _array(self, values: Array) -> str:
        return f"CAST('{{{','.join(_digits(values))}}}' AS DOUBLE PRECISION[])"

    def number(self, cell: str, text: str, words: str) -> str:
        """Through text, since a boolean has no cast to a float."""
        single = f"WHEN CAST(pg_typeof({cell}) AS TEXT) = 'real' THEN CAST({text} AS REAL)"
        return f"CASE {words} {single} ELSE CAST({text} AS DOUBLE PRECISION) END"

    def _matches(self, text: str, pattern: str) -> str:
        return f"{text} ~ {self.text(pattern)}"


class Sqlite(Dialect):
    """It has no regular expressions and no time zones, and its casts never fail."""

    title, truths_are_numbers, barrier = "SQLite", True, " LIMIT -1 OFFSET 0"
    _GREATEST, _LEAST, _MOST_COLUMNS = "max", "min", 2000

    def characters(self, points: Iterable[int]) -> str:
        return f"char({', '.join(map(str, points))})"

    def whole(self, positive: str) -> str:
        return f"CAST({positive} AS INTEGER)"

    def entry(self, values: Array, index: str) -> str:
        """It has no arrays, but finds a field of fixed width in a blob at once. Repeats are written once."""
        distinct, places = np.unique(values, return_inverse=True)
        texts = _digits(values)
        if (width := max(map(len, texts))) > 8 and 2 * len(distinct) < len(values):
            return self.entry(distinct, self.entry(places, index))
        size = f"{width} * length(CAST('0' AS BLOB))"  # a character's bytes depend on the database
        fields = "".join(text.ljust(width) for text in texts)
        return f"CAST(substr(CAST('{fields}' AS BLOB), 1 + ({index}) * ({size}), {size}) AS REAL)"

    def looked_up(self, text: str, codes: Mapping[str, int], otherwise: int) -> str:
        """Among those with the same last character."""
        groups: dict[str, list[tuple[str, str]]] = {}
        for level, code in codes.items():
            groups.setdefault(level[-1:], []).append((self.text(level), str(code)))
        cases = ((self.text(last), case(text, pairs, str(otherwise))) for last, pairs in groups.items())
        return case(f"substr({text}, -1)", cases, str(otherwise))

    def month(self, day: str) -> str:
        return f"strftime('%m', {day} + 1721425.5)"

    def element(self, cell: str, index: int) -> str:
        return f"json_extract({cell}, '$[{index}]')"

    def is_decimal(self, text: str) -> str:
        return f"{text} NOT GLOB '*[^-+.0-9]*' AND {self._is_number(text)}"

    def number(self, cell: str, text: str, words: str) -> str:
        usual = f"WHEN {cell} IS NULL OR {self._is_number(cell)} THEN CAST({cell} AS REAL)"
        return f"CASE {usual} {words} ELSE {self._error('not a number: ', text)} END"

    def year_first(self, text: str, day_first: bool) -> str:
        day, month = (f"substr({text}, {start}, 2)" for start in ((1, 4) if day_first else (4, 1)))
        turned = f"substr({text}, 7, 4) || '-' || {month} || '-' || {day} || substr({text}, 11)"
        return f"CASE WHEN {text} GLOB '??[-/.]??[-/.]????*' THEN {turned} ELSE {text} END"

    def seconds(self, text: str, zone: str | None) -> str:
        # Its own functions round to milliseconds, so the fraction of a second is read apart.
        whole = "iif(substr(t, 20, 1) = '.', substr(t, 1, 19) || ltrim(substr(t, 20), '.0123456789'), t)"
        valid = "t GLOB '????-??-??*' AND julianday(t) IS NOT NULL"
        seconds = f"CASE WHEN {valid} THEN strftime('%s', {whole if zone else 'substr(t, 1, 19)'}) + 0 END"
        seconds = f"coalesce({seconds}, {self._error(_NOT_A_TIME, 't')})"
        fraction = "CASE WHEN substr(t, 20, 1) = '.' THEN CAST(substr(t, 20) AS REAL) ELSE 0.0 END"
        offset = (
            f" + CASE WHEN substr(t, 11) GLOB '*[-+Z]*' THEN {_offsets('s', zone)} ELSE 0 END" if zone else ""
        )
        # It knows an offset only as Z or +01:00. Others write UTC, +01 or +0100.
        respelled = (
            "CASE WHEN u GLOB '*:*[-+]??' THEN u || ':00' "
            "WHEN u GLOB '*:*[-+]????' THEN substr(u, 1, length(u) - 2) || ':' || substr(u, -2) "
            "ELSE replace(u, 'UTC', 'Z') END"
        )
        times = f"(SELECT {respelled} AS t FROM (SELECT {text} AS u))"
        return f"(SELECT s + {fraction}{offset} FROM (SELECT t, {seconds} AS s FROM {times}))"

    def _is_number(self, value: str) -> str:
        """The comparison converts text only if all of it is a number."""
        return f"CAST({value} AS NUMERIC) = {value}"

    def _error(self, cause: str, text: str) -> str:
        """A query can raise no error of its own, but that for a bad JSON path quotes the path."""
        return f"json_extract('{{}}', {self.text(cause)} || {text})"


DIALECTS = {"duckdb": Dialect(), "sqlite": Sqlite(), "postgres": Postgres()}


def _fixed_offset(zone: str) -> int | None:
    if found := re.fullmatch(r"([-+])(\d\d):?(\d\d)", zone):
        return int(f"{found[1]}{3600 * int(found[2]) + 60 * int(found[3])}")
    return 0 if zone == "UTC" else None


def _offsets(instant: str, zone: str) -> str:
    """The seconds by which a zone's clock is ahead of UTC, by bisection among its changes."""
    if (offset := _fixed_offset(zone)) is not None:
        return number(offset)
    from ...data.raw.dates import on_clock

    days = 86400.0 * np.arange(*_ZONE_DAYS)
    days = np.append(days[0], days[:-1][np.diff(on_clock(days, zone) - days) != 0])
    quarters = np.unique(days[:, None] + 900 * np.arange(97))
    offsets = on_clock(quarters, zone) - quarters

    def among(starts: list[int]) -> str:
        if len(starts) == 1:
            return str(int(offsets[starts[0]]))
        earlier, later = starts[: len(starts) // 2], starts[len(starts) // 2 :]
        return f"iif({instant} < {int(quarters[later[0]])}, {among(earlier)}, {among(later)})"

    return among([0, *(np.flatnonzero(np.diff(offsets)) + 1).tolist()])

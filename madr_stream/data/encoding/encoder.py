"""What each column of a table becomes. It is plain data, and part of a model.

A *coded row* has one value for each used column, and a list's values side by side: a number, a level's code,
or a time in seconds since 1970 on the column's own clock. A gap is NaN, or in a category the code `GAP`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta
from functools import cached_property
from itertools import accumulate
from typing import Any

NUMBER, CATEGORY, TIME, LIST, UNUSED = "number", "category", "time", "list", "unused"
GAP, OTHER, FIRST_LEVEL = 0, 1, 2  # a category's codes. OTHER is any level that is rare or new
YEAR = 365.2425 * 86400  # seconds: the unit of a trend
CYCLES = {"weekday": 7, "month": 12, "hour": 24}
NUMBERED = CYCLES | {"season": 366}  # the cycles that may be one number. The last is the day of a mean year
COMPACT_LEVELS = 12  # in the compact form: the levels with their own indicator, and the shared indicators
WEEKDAYS = "Mon Tue Wed Thu Fri Sat Sun".split()  # noqa: SIM905
MONTHS = "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split()  # noqa: SIM905
_COUNTED = [f"{name} {form}" for name in NUMBERED for form in ("number", "code")]
_PARTS = {
    NUMBER: ("value", "gap"),
    LIST: ("value", "gap"),
    CATEGORY: ("level", "shared", "effect", "key"),
    TIME: ("trend", "gap", "day", "effect", "key", *CYCLES, *_COUNTED),
    UNUSED: (),
}


@dataclass(frozen=True)
class Column:
    """A column of the table."""

    name: str
    kind: str
    fills: tuple[float, ...] = ()  # what stands in for a gap: one, or one for each element of a list
    levels: tuple[str, ...] = ()  # in the order of their codes, which begins with the commonest
    days: tuple[int, ...] = ()  # since 1970: the dates that have an indicator
    zone: str | None = None  # of the clock; None if the times had none
    day_first: bool | None = None  # how 03/04/2024 is read, if the training data settled that
    gap_share: float = 0.0  # of the training rows
    rare_share: float = 0.0  # of the training rows: about how many rows to come will have an unknown level
    reason: str = ""  # why it is unused
    placeholders: tuple[int, ...] = ()  # since 1970: dates such as 9999-12-31, which count as gaps

    @property
    def width(self) -> int:
        """How many values it has in a coded row."""
        return len(self.fills) if self.kind == LIST else int(self.kind != UNUSED)

    @property
    def n_codes(self) -> int:
        return FIRST_LEVEL + len(self.levels) if self.kind == CATEGORY else 0


@dataclass(frozen=True)
class Term:
    """A run of features that come from one part of a column.

    Their keys run from `first`: codes for "level", places in `Column.days` for "day", and so on.
    "shared" deals the codes from `first` on among its features, in turn.
    A cycle's "number" and "code" count from 1. A gap's number is the cycle's middle, and its code is `GAP`.
    """

    column: int
    part: str
    first: int = 0
    count: int = 1
    values: tuple[float, ...] = ()  # of an "effect": by code, or for each of `Column.days` and any other day

    @property
    def meaning(self) -> str:
        """Its part; of a cycle, the name alone."""
        return self.part.partition(" ")[0]


@dataclass(frozen=True)
class Encoder:
    """The features are those of the terms, in order. So to append levels and terms changes no old feature."""

    columns: tuple[Column, ...]
    terms: tuple[Term, ...]

    @classmethod
    def of_numbers(cls, names: Sequence[str], fills: Sequence[float]) -> "Encoder":
        """An encoder under which each column is a feature as it stands."""
        columns = tuple(Column(name, NUMBER, (fill,)) for name, fill in zip(names, fills, strict=True))
        return cls(columns, tuple(Term(j, "value") for j in range(len(columns))))

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Encoder":
        def column(values: dict[str, Any]) -> Column:
            tuples: dict[str, Any] = {
                name: tuple(each) for name, each in values.items() if isinstance(each, list)
            }
            return Column(**values | tuples)

        columns = map(column, fields["columns"])
        return cls(
            tuple(columns),
            tuple(Term(**term | {"values": tuple(term.get("values", ()))}) for term in fields["terms"]),
        )

    def __getstate__(self) -> dict[str, Any]:
        return {"columns": self.columns, "terms": self.terms}  # and nothing that is cached

    def __hash__(self) -> int:
        return hash(self.n_features)

    @cached_property
    def n_features(self) -> int:
        return sum(term.count for term in self.terms)

    @cached_property
    def used(self) -> tuple[Column, ...]:
        return tuple(column for column in self.columns if column.kind != UNUSED)

    @cached_property
    def places(self) -> tuple[int, ...]:
        """Where each column begins in a coded row, and then that row's width."""
        return tuple(accumulate((column.width for column in self.columns), initial=0))

    @cached_property
    def cache(self) -> dict[Any, Any]:
        """A cache for what other modules derive from this encoder."""
        return {}

    @property
    def is_plain(self) -> bool:
        """Whether the features are just the columns."""
        return self.n_features == len(self.columns) and all(each.kind == NUMBER for each in self.columns)

    @property
    def is_compact(self) -> bool:
        """Whether levels share features, as only `compact` and `keyed` make them do."""
        return any(term.part in ("shared", "effect", "key") for term in self.terms)

    def not_plain(self) -> list[str]:
        """The names of the columns that are more than one feature as it stands."""
        flagged = {term.column for term in self.terms if term.part == "gap"}
        return [each.name for j, each in enumerate(self.columns) if each.kind != NUMBER or j in flagged]

    def feature_names(self) -> Iterator[str]:
        for term in self.terms:
            column = self.columns[term.column]
            yield from (_feature_name(column, term, term.first + k) for k in range(term.count))

    def feature_columns(self) -> list[int]:
        """The column that each feature comes from."""
        return [term.column for term in self.terms for _ in range(term.count)]

    def order_by_name(self) -> list[int]:
        """The features in an order that does not depend on where their columns stand in the table."""
        names = [self.columns[j].name for j in self.feature_columns()]
        return sorted(range(len(names)), key=names.__getitem__)

    def compact(self, effects: bool = False) -> "Encoder":
        """The same coded rows as a few dense features, for a kernel.

        Of many levels, the less common ones share a few indicators. With `effects`, they and the dates get
        one feature in place of those, which holds their keys until `with_effects` gives it values.
        """
        terms, shared = [], FIRST_LEVEL + COMPACT_LEVELS
        for term in self.terms:
            column = self.columns[term.column]
            if term.part in CYCLES:
                terms.append(Term(term.column, f"{term.part} number"))
            elif term.part == "level" and term.first + term.count > shared + COMPACT_LEVELS:
                if term.first < shared:
                    rest = Term(term.column, "shared", shared, COMPACT_LEVELS)
                    terms.append(replace(term, count=shared - term.first))
                    terms.append(
                        Term(term.column, "effect", values=tuple(range(column.n_codes))) if effects else rest
                    )
            elif term.part != "day":
                terms.append(term)
            elif effects and not term.first:
                terms.append(Term(term.column, "effect", values=tuple(range(len(column.days) + 1))))
        return Encoder(self.columns, tuple(terms))

    def keyed(self) -> "Encoder":
        """The same coded rows as the variables of splines: a category's code or a date is one key."""
        terms = []
        for term in self.terms:
            part = {"level": "key", "day": "key"}.get(term.part, f"{term.part} code")
            terms.append(Term(term.column, part) if term.part in ("level", "day", *CYCLES) else term)
            terms += [Term(term.column, "season code")] * (term.part == "month")
        return Encoder(self.columns, tuple(dict.fromkeys(terms)))

    def effect_sizes(self) -> dict[int, int]:
        """The features that are effects, and how many keys each has."""
        firsts = accumulate((term.count for term in self.terms), initial=0)
        return {k: len(term.values) for k, term in zip(firsts, self.terms, strict=False) if term.values}

    def with_effects(self, effects: Sequence[Sequence[float]]) -> "Encoder":
        values = map(tuple, effects)
        terms = (replace(term, values=next(values)) if term.values else term for term in self.terms)
        return Encoder(self.columns, tuple(terms))

    def check(self) -> None:
        """Raise ValueError or TypeError if the parts do not fit together, as in a damaged file."""
        for column in self.columns:
            numbers = (*column.fills, column.gap_share, column.rare_share)
            sound = all(isinstance(text, str) for text in (column.name, column.zone or "", *column.levels))
            sound &= all(abs(number) < 1e308 for number in numbers) and column.kind in _PARTS
            sound &= all(
                isinstance(day, int) and abs(day) < 3_000_000 for day in (*column.days, *column.placeholders)
            )
            if not sound or (column.kind in (NUMBER, TIME) and len(column.fills) != 1):
                raise ValueError(f"its column {column.name!r} is malformed")
        for term in self.terms:
            column = self.columns[range(len(self.columns)).index(term.column)]
            keys = {"value": column.width, "level": column.n_codes, "shared": column.n_codes}
            most = (keys | CYCLES | {"day": len(column.days)}).get(term.part, 1)
            n_values = (column.n_codes or len(column.days) + 1) * (term.part == "effect")
            sound = len(term.values) <= n_values and all(abs(value) < 1e308 for value in term.values)
            sound &= term.part in _PARTS[column.kind] and bool(term.values) == bool(n_values)
            if not sound or not 0 <= term.first < term.first + term.count <= most:
                raise ValueError(f"its features do not fit the column {column.name!r}")


def _feature_name(column: Column, term: Term, key: int) -> str:
    name, part = column.name, term.part
    if part == "value":
        return f"{name}[{key}]" if column.kind == LIST else name
    if part == "gap" or (part == "level" and key < FIRST_LEVEL):
        return f"{name} ({'other' if key == OTHER else 'missing'})"
    if part == "level":
        return f"{name}={column.levels[key - FIRST_LEVEL]}"
    if part == "shared":
        return f"{name} (group {key - term.first + 1})"
    if part == "day":
        return f"{name} (day)={date(1970, 1, 1) + timedelta(column.days[key])}"
    if part in CYCLES:
        return f"{name} ({part})={ {'weekday': WEEKDAYS, 'month': MONTHS}.get(part, range(24))[key] }"
    return f"{name} ({part})"

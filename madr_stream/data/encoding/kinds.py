"""Whether a column holds numbers, times, lists or categories. All its cells count, in any order."""

import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ...errors import TooLittleToLearn
from ..columns.matching import name_option
from ..raw.pieces import LABELS, LISTS, NUMBERS, OBJECTS, TEXT, TIMES
from ..source import excerpt
from .cells import Batch, Cells, batched
from .encoder import CATEGORY, LIST, NUMBER, TIME, Column
from .placeholders import placeholders_among

WORDS, NUMERALS = "words", "numerals"  # the latter are numbers in a column whose type is text
MONTHS, UNREAD_DATES = "months", "unread dates"  # such as 2024-03, and such as 31-03-24

# A category with more distinct quantities than this, and at most so many other words, was meant as numbers.
MANY_QUANTITIES, FEW_OTHERS = 24, 3


@dataclass
class Census:
    """Counts of what a column's filled cells hold. The censuses of its parts add up."""

    cells: Counter[str] = field(default_factory=Counter)
    width: int = 0  # of lists
    zones: set[str] = field(default_factory=set)  # of typed times
    offsets: dict[tuple[int, int], float] = field(default_factory=dict)  # of text, as for `zone_of`
    orders: Counter[bool] = field(default_factory=Counter)  # dates that can only have the day first, or last
    ambiguous: str | None = None  # a date with two readings
    unread: str | None = None  # a date in a spelling that is not read
    quantities: frozenset[str] = frozenset()  # distinct, until there are too many to matter
    others: frozenset[str] = frozenset()

    def __add__(self, other: "Census") -> "Census":
        offsets = self.offsets | {k: min(v, self.offsets.get(k, v)) for k, v in other.offsets.items()}
        return Census(
            self.cells + other.cells,
            self.width or other.width,
            self.zones | other.zones,
            offsets,
            self.orders + other.orders,
            self.ambiguous or other.ambiguous,
            self.unread or other.unread,
            _some(self.quantities | other.quantities),
            _some(self.others | other.others),
        )


def _some(words: Iterable[str]) -> frozenset[str]:
    return frozenset(sorted(words)[: MANY_QUANTITIES + 1])


def take_census(column: Sequence[Cells], limit: int) -> Census:
    if all(cells.piece.form in (NUMBERS, LABELS) for cells in column):  # nothing is left to decide
        return Census(sum((Counter({c.piece.form: _n_filled(c)}) for c in column), Counter()))
    parts = batched(column, limit)
    return sum((_of_text(part) if isinstance(part, Batch) else _of_typed(part) for part in parts), Census())


def _n_filled(cells: Cells) -> int:
    piece = cells.piece
    if piece.dtype.kind != "f" or piece.form == LISTS:
        return piece.n_rows * bool(piece.width)
    return piece.n_rows - int(np.count_nonzero(np.isnan(piece.values())))


def _of_typed(cells: Cells) -> Census:
    piece, count = cells.piece, _n_filled(cells)
    zones = {piece.zone} if piece.zone and count else set()
    return Census(Counter({piece.form: count}), piece.width * (piece.form == LISTS), zones)


def _of_text(batch: Batch) -> Census:
    from pyarrow import compute as pc

    from ..raw.dates import DATE_LIKE, MONTH_ALONE, dates_of
    from ..raw.words import QUANTITY, among, are_amounts, are_gaps, matches, matches_among, numbers_of

    first, counts = batch.members[0][0], batch.counts()
    words, form = pc.utf8_trim_whitespace(batch.words), first.piece.form
    if form == LABELS:
        return Census(Counter({LABELS: int(counts.sum())}))
    dates = dates_of(words)
    as_day_first, as_month_first = ~np.isnan(dates.day_first), ~np.isnan(dates.month_first)
    timed = as_day_first | as_month_first
    # Times of day may differ in every row, and can be nothing else, so no further pattern is tried on them.
    clocked, point = dates.day_first % 86400 > 0, first.table.decimal_point
    numeric = among(words, ~timed, lambda some: are_amounts(some) | ~np.isnan(numbers_of(some, point)))
    if form == TEXT or timed.any() or numeric.any():
        gaps = among(words, ~timed, are_gaps)
    else:
        gaps = matches(words, "^$")
    # Among Python's strings, digits alone may be codes. Fractions and amounts are not.
    spells_numbers = form == TEXT or (
        form == OBJECTS and (numeric & ~matches_among(words, numeric, r"^(\d+|\pL+)$")).any()
    )
    months, others = matches_among(words, timed & ~clocked, MONTH_ALONE), ~(timed | numeric | gaps)
    unread = matches_among(words, matches_among(words, others, r"\d"), DATE_LIKE)
    flags = {TIMES: timed & ~months, MONTHS: months, UNREAD_DATES: unread, WORDS: others & ~unread}
    flags[NUMBERS if spells_numbers else NUMERALS] = numeric
    census = Census(Counter({what: int(counts[which].sum()) for what, which in flags.items()}))
    census.unread = words[int(unread.argmax())].as_py() if unread.any() else None
    counted = matches_among(words, ~clocked, QUANTITY) | numeric
    census.quantities, census.others = (
        _some(pc.unique(words.take(np.flatnonzero(which & ~gaps)[:1000])).to_pylist())
        for which in (counted, ~counted)
    )
    census.orders[True] = int(counts[as_day_first & ~as_month_first].sum())
    census.orders[False] = int(counts[as_month_first & ~as_day_first].sum())
    if (twofold := as_day_first & as_month_first & (dates.day_first != dates.month_first)).any():
        census.ambiguous = words[int(twofold.argmax())].as_py()
    zoned = ~np.isnan(dates.offsets) & timed
    offsets = dates.offsets[zoned]
    instants = np.fmin(dates.day_first, dates.month_first)[zoned] - offsets
    # Keep the first instant of each day and offset.
    order = np.argsort(instants)
    for k in order[np.unique((instants // 86400 * 1e6 + offsets)[order], return_index=True)[1]]:
        census.offsets[int(offsets[k]), int(instants[k] // 86400)] = float(instants[k])
    return census


def decided(place: str, name: str, census: Census, categorical: bool) -> Column:
    """The column's kind, and how its cells are read. `place` names the table."""
    cells = census.cells
    half = cells.total() / 2
    if cells[LISTS]:
        return Column(name, LIST, (0.0,) * census.width)
    if categorical or cells[LABELS]:
        return Column(name, CATEGORY)
    # Codes and seasons may look like months, as 2011-12 does, so those count only if nothing else is there.
    if cells[TIMES] > half or 0 < cells[TIMES] + cells[MONTHS] == cells.total():
        return Column(name, TIME, (0.0,), zone=_zone(census), day_first=day_first(place, name, census))
    if cells[NUMBERS] + cells[NUMERALS] * bool(cells[NUMBERS]) > half or not half:
        return Column(name, NUMBER, (0.0,))
    if cells[NUMERALS] > half:
        warnings.warn(
            f"{place}: column {name!r} holds numbers as text, and is used as a category; give it a numeric "
            f"type if they are quantities, or else confirm this with {name_option('categorical', [name])}",
            stacklevel=2,
        )
    elif census.unread and cells[UNREAD_DATES] + cells[TIMES] > half:
        warnings.warn(
            f"{place}: column {name!r} has cells such as {excerpt(census.unread)}, and is used as a "
            "category, since that spelling of a date is ambiguous or not known; if they are dates, write "
            f"them like 2024-12-31 23:59, or else confirm this with {name_option('categorical', [name])}",
            stacklevel=2,
        )
    elif len(census.quantities) > MANY_QUANTITIES and len(census.others) <= FEW_OTHERS:
        gaps = f", with {name_option('missing-values', sorted(census.others))}" if census.others else ""
        warnings.warn(
            f"{place}: column {name!r} has cells such as {excerpt(max(census.quantities))}, and is used as "
            f"a category; if they are quantities, give them as plain numbers{gaps}, or else confirm this "
            f"with {name_option('categorical', [name])}",
            stacklevel=2,
        )
    return Column(name, CATEGORY)


def day_first(place: str, name: str, census: Census) -> bool | None:
    """Whether a column's dates have the day before the month. None if no date depends on that."""
    if census.orders.total():
        return census.orders[True] > census.orders[False]
    if census.ambiguous:
        raise TooLittleToLearn(
            f"{place}: {excerpt(census.ambiguous)} in column {name!r} is ambiguous, since no date there "
            "shows whether the day or the month comes first; write the dates like 2024-12-31"
        )
    return None


def _zone(census: Census) -> str | None:
    if census.zones:
        return min(census.zones) if len(census.zones) == 1 else "UTC"
    if census.offsets:
        from ..raw.dates import zone_of

        far = placeholders_among({day for _, day in census.offsets}, zoned=True)
        return zone_of({key: instant for key, instant in census.offsets.items() if key[1] not in far})
    return None

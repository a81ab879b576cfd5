"""Learning an encoder in two surveys of tables that have been read: their columns' kinds, then statistics.

Both add up over parts in any order, so files, chunks and a cluster's shards all give the same encoder.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import add
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ...errors import TooLittleToLearn
from ...system.resources import Resources
from ..columns.matching import ColumnFinder
from ..columns.positions import column_names
from ..raw.pieces import NUMBERS
from ..raw.store import Store
from ..raw.table import RawTable, as_raw, usable
from ..source import Schema, Source, listing
from .cells import TEXT_THREADS, cells_of, for_each_column
from .encoder import CATEGORY, CYCLES, FIRST_LEVEL, GAP, NUMBER, OTHER, TIME, UNUSED, Column, Encoder, Term
from .kinds import Census, decided, take_census
from .placeholders import placeholders_among
from .tallies import Levels, Tally, of_sizes, take_tally, tally_matrix

FEW_SINGLES, LEAST_RECURRENCE = 8, 0.5  # see `_fewest_rows`
# A date gets an indicator if it has this many rows, and lies within this many days of the median.
FEWEST_DAY_ROWS, LONGEST_DAYS = 8, 20_000
LEVEL_BYTES, LEVEL_BYTES_PER_CHARACTER = 2048, 16  # of `memory`, for a level and all that a fit keeps for it
FEW_ROWS = 100  # the start of a stream that is shorter does not show which levels are rare

# Calls a function on each group of sources, with the resources of the place where they are.
Survey = Callable[[Callable[[Sequence[Source], Resources], Any]], Sequence[Any]]

_MATRIX_SIZES: WeakKeyDictionary[Source, tuple[Any, int]] = WeakKeyDictionary()


def learn(name: str, schema: Schema, survey: Survey, resources: Resources, more: bool = False) -> Encoder:
    """Learn an encoder for the raw columns of `schema`. With `more`, the rows only begin a stream."""
    names, categorical = column_names(schema), set(schema.categorical)
    ColumnFinder(name, names).several(names)  # refuses a repeated name, which prediction could not match
    censuses = _summed(survey(_censuses))
    specs = [decided(name, names[j], each, j in categorical) for j, each in enumerate(censuses)]
    tallies = _summed(survey(partial(_tallies, specs, resources.memory)))
    if not tallies[0].n_rows:
        raise TooLittleToLearn(f"{name}: no row has both a target and a weight above zero")
    levels = chosen_levels(tallies, more and tallies[0].n_rows < FEW_ROWS, resources.memory)
    columns, terms = [], []
    for j, (spec, tally) in enumerate(zip(specs, tallies, strict=True)):
        column, parts = _learned(spec, tally, *levels.get(j, ((), 0)))
        columns.append(column)
        terms += [Term(j, *part) for part in parts]
    if not terms:
        reasons = listing((f"{column.name!r} is {column.reason}" for column in columns), 4, str)
        raise TooLittleToLearn(f"{name} has no column to learn from: {reasons}")
    return Encoder(tuple(columns), tuple(terms))


def _summed(results: Sequence[Sequence[Any]]) -> list[Any]:
    return [reduce(add, parts) for parts in zip(*results, strict=True)]


def _by_column(sources: Sequence[Source], resources: Resources, function: Callable[..., Any]) -> list[Any]:
    """function(column number, its cells in all raw tables, limit), for each column."""
    tables = [source for source in sources if isinstance(source, RawTable)]

    columns = [
        [cells for table in tables for cells in cells_of(table, table.columns[j])]
        for j in range(sources[0].schema.n_features)
    ]
    return for_each_column(function, columns, resources)


def _censuses(sources: Sequence[Source], resources: Resources) -> list[Census]:
    found = _by_column(sources, resources, lambda _, column, limit: take_census(column, limit))
    for source in (each for each in sources if not isinstance(each, RawTable)):
        for census, sizes in zip(found, _matrix_sizes(source, resources)[0], strict=True):
            census.cells[NUMBERS] += int(sizes[:-1, 0].sum())
    return found


def _tallies(
    specs: Sequence[Column], memory: int, sources: Sequence[Source], resources: Resources
) -> list[Tally]:
    if any(spec.kind != NUMBER for spec in specs):
        store = Store(0)
        sources = [as_raw(source, store, resources).with_spellings(specs) for source in sources]
    most = level_limit(specs, memory)
    found = _by_column(sources, resources, lambda j, column, limit: take_tally(column, specs[j], limit, most))
    for source in (each for each in sources if not isinstance(each, RawTable)):
        sizes, n_rows = _matrix_sizes(source, resources)
        found = [tally + of_sizes(sizes[j : j + 1], n_rows) for j, tally in enumerate(found)]
    return found


def level_limit(specs: Sequence[Column], memory: int) -> int:
    """The bytes in which each category's levels are counted."""
    n_categories = sum(spec.kind == CATEGORY for spec in specs)
    return memory // max(32, 16 * min(TEXT_THREADS, n_categories), 4 * n_categories)


def _matrix_sizes(source: Source, resources: Resources) -> tuple[Any, int]:
    """A matrix's tally, and the rows in it. One pass serves both surveys."""

    def sizes(start: int, stop: int) -> tuple[Any, int]:
        chunk = source.read(start, stop)
        rows = usable(chunk.y, chunk.weights)
        return tally_matrix(chunk.values, rows), chunk.n_rows if rows is None else int(rows.sum())

    if source not in _MATRIX_SIZES:
        _MATRIX_SIZES[source] = reduce(lambda a, b: (a[0] + b[0], a[1] + b[1]), source.scan(sizes, resources))
    return _MATRIX_SIZES[source]


def chosen_levels(
    tallies: Sequence[Tally], keep_all: bool, memory: int
) -> dict[int, tuple[tuple[str, ...], int]]:
    """Each category's levels, the commonest first, and their rows. `memory` may raise the fewest rows."""
    found = {j: tally.levels for j, tally in enumerate(tallies) if tally.levels}
    if not found:
        return {}
    import pyarrow as pa
    from pyarrow import compute as pc

    counts = np.concatenate([levels.counts for levels in found.values()])
    lengths = np.concatenate([pc.binary_length(levels.words).to_numpy() for levels in found.values()])
    order = np.argsort(-counts)
    fitting = np.cumsum(LEVEL_BYTES + LEVEL_BYTES_PER_CHARACTER * lengths[order]).searchsorted(
        memory, "right"
    )
    affordable = counts[order[fitting]] + 1 if fitting < len(order) else 1
    chosen = {}
    for j, levels in found.items():
        fewest = max(affordable, 1 if keep_all else _fewest_rows(levels))
        kept = pa.table({"level": levels.words, "count": levels.counts}).filter(levels.counts >= fewest)
        kept = kept.sort_by([("count", "descending"), ("level", "ascending")])
        chosen[j] = tuple(kept["level"].to_pylist()), int(kept["count"].to_numpy().sum())
    return chosen


def _fewest_rows(levels: Levels) -> int:
    """The fewest rows that give a level its own indicator: 2 if singletons are many and rarely recur.

    In as many rows again, such a level is expected 2 n2 / n1 times, where nk levels were seen k times
    (Good, 1953). That is about 1 in the tail of real categories, and 0 for identifiers and typing errors.
    """
    n1, n2 = (np.count_nonzero(levels.counts == k) for k in (1, 2))
    few = n1 <= FEW_SINGLES and n1 < len(levels.counts)
    return 1 if levels.exact and (few or 2 * n2 >= LEAST_RECURRENCE * n1) else 2


def _learned(
    spec: Column, tally: Tally, levels: tuple[str, ...], n_known: int
) -> tuple[Column, list[tuple[Any, ...]]]:
    """The column, and its terms' parts, first keys and counts."""
    if spec.kind == TIME:
        spec = replace(spec, placeholders=placeholders_among(tally.days, bool(spec.zone)))
        tally = tally.with_gaps(spec.placeholders)
    column, n_filled = replace(spec, gap_share=tally.n_gaps / tally.n_rows), tally.n_rows - tally.n_gaps
    flag = [("gap",)] * bool(tally.n_gaps)
    if not n_filled:
        return Column(spec.name, UNUSED, reason="empty"), []
    if spec.kind == TIME:
        return _learned_time(column, tally, flag)
    if spec.kind != CATEGORY:
        return replace(column, fills=tally.means()), [("value", 0, spec.width), *flag]
    assert tally.levels is not None
    if not levels:
        unique = tally.levels.exact and len(tally.levels.counts) == n_filled
        if min(tally.n_gaps, n_filled) < 2:
            reason = "different in each row" if unique else "different in nearly every row"
            return Column(spec.name, UNUSED, reason=reason), []
    parts = [("level", GAP, 1)] * bool(tally.n_gaps) + [("level", OTHER, 1)] * (n_known < n_filled)
    parts += [("level", FIRST_LEVEL, len(levels))] * bool(levels)
    n_single = int(np.count_nonzero(tally.levels.counts == 1)) * tally.levels.exact
    return replace(column, levels=levels, rare_share=max(n_filled - n_known, n_single) / tally.n_rows), parts


def _learned_time(column: Column, tally: Tally, flag: list[Any]) -> tuple[Column, list[tuple[Any, ...]]]:
    days, counts = np.array(sorted(tally.days.items())).T
    middle = int(days[np.cumsum(counts).searchsorted(counts.sum() / 2)])
    common = common_days(tally, middle) if len(days) > 1 else ()
    cycles = ["weekday", "month"] * (set(days) != {0}) + ["hour"] * bool(tally.days_with_hours)
    parts = [("trend",), *flag, *((name, 0, CYCLES[name]) for name in cycles)]
    parts += [("day", 0, len(common))] * bool(common)
    return replace(column, fills=(86400.0 * middle + 43200,), days=common), parts


def common_days(tally: Tally, middle: int) -> tuple[int, ...]:
    """The dates that get an indicator."""
    # They are named by Python's dates, which run from the year 1 to 9999.
    first, last = max(middle - LONGEST_DAYS, -719_161), min(middle + LONGEST_DAYS, 2_932_896)
    return tuple(
        sorted(day for day, n in tally.days.items() if n >= FEWEST_DAY_ROWS and first <= day <= last)
    )

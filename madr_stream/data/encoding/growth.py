"""An encoder with further features for what new rows hold: levels, dates and gaps. Old features stay."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...system.resources import Resources
from ..dataset import Dataset
from ..raw.levels import answers_among
from ..raw.table import RawTable
from .cells import Cells, cells_of, for_each_column
from .encoder import CATEGORY, FIRST_LEVEL, GAP, OTHER, TIME, UNUSED, Column, Encoder, Term
from .kinds import day_first, take_census
from .learning import LEVEL_BYTES, chosen_levels, common_days, level_limit
from .tallies import Tally, take_tally


def grown(encoder: Encoder, dataset: Dataset, resources: Resources) -> Encoder:
    """Extend the encoder that `dataset` was read with. New levels and dates qualify as in training."""
    tallies = _tallies(encoder, dataset, resources)
    room = max(resources.memory - LEVEL_BYTES * sum(len(each.levels) for each in encoder.columns), 0)
    chosen, filled = chosen_levels(tallies, False, room), dataset.filled
    columns, terms, known = [], list(encoder.terms), {(t.column, t.part, t.first) for t in encoder.terms}
    for j, (column, tally) in enumerate(zip(encoder.columns, tallies, strict=True)):
        parts = [("level", GAP) if column.kind == CATEGORY else ("gap", 0)] * bool(filled[column.name])
        levels, n_known = chosen.get(j, ((), 0))
        if tally.levels and n_known < tally.levels.counts.sum():
            parts.append(("level", OTHER))
        terms += [Term(j, *part) for part in parts if (j, *part) not in known]
        if levels and (dataset.options.missing == "fill" or not _are_respelled(column, tally)):
            terms.append(Term(j, "level", FIRST_LEVEL + len(column.levels), len(levels)))
            column = replace(column, levels=column.levels + levels)
        days = set(common_days(tally, int(column.fills[0] // 86400))) if tally.days else set()
        if column.days and (days := days - set(column.days)):
            terms.append(Term(j, "day", len(column.days), len(days)))
            column = replace(column, days=column.days + tuple(sorted(days)))
        columns.append(column)
    return Encoder(tuple(columns), tuple(terms))


def _tallies(encoder: Encoder, dataset: Dataset, resources: Resources) -> list[Tally]:
    """For each column: its dates, or the levels that the encoder lacks."""
    tables = [raw for each in dataset.sources if isinstance(raw := getattr(each, "raw", None), RawTable)]
    tallies = [Tally() for _ in encoder.columns]
    limit_of_levels = level_limit(encoder.columns, resources.memory)
    whole = tables and len(tables[0].columns) == len(encoder.columns)
    numbers = [j for j, column in enumerate(encoder.columns) if whole or column.kind != UNUSED]

    def tally(k: int, cells: Sequence[Cells], limit: int) -> None:
        spec = encoder.columns[numbers[k]]
        if spec.kind == TIME and spec.day_first is None:
            spec = replace(spec, day_first=day_first(dataset.name, spec.name, take_census(cells, limit)))
        if spec.kind in (CATEGORY, TIME):
            known = (*spec.levels, *answers_among(spec.levels))
            tallies[numbers[k]] = _without(take_tally(cells, spec, limit, limit_of_levels), known)

    if tables:
        cells = [
            [c for table in tables for c in cells_of(table, table.columns[k])] for k in range(len(numbers))
        ]
        for_each_column(tally, cells, resources)
    return tallies


def _without(tally: Tally, known: Sequence[str]) -> Tally:
    if not (levels := tally.levels):
        return tally
    import pyarrow as pa
    from pyarrow import compute as pc

    new = ~pc.is_in(levels.words, pa.array(known, levels.words.type)).to_numpy(zero_copy_only=False)
    levels = replace(levels, words=levels.words.filter(new), counts=levels.counts[new])
    return replace(tally, levels=levels if new.any() else None)


def _are_respelled(column: Column, tally: Tally) -> bool:
    """Whether most rows have a known level in other letter case. They then stay unknown, and are refused."""
    assert tally.levels is not None
    known = set(map(str.casefold, column.levels))
    alike = [level.casefold() in known for level in tally.levels.words.to_pylist()]
    return bool(np.dot(alike, tally.levels.counts) > tally.n_rows / 2)

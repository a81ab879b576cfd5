"""What each column of a table became."""

from collections import Counter, defaultdict
from math import prod
from typing import Any

from ..data import Schema
from ..data.encoding.encoder import CATEGORY, LIST, OTHER, TIME, UNUSED, Column, Term
from ..features.splines import HATS, Splines
from ..features.variables import variables_of
from .console import say
from .report import counted, show_table


def column_facts(schema: Schema, splines: Splines | None = None) -> dict[str, Any]:
    """The JSON fields that say what each column became. There are none unless the table is encoded."""
    if schema.encoder is None:
        return {}
    terms: dict[int, list[Term]] = defaultdict(list)
    for term in schema.encoder.terms:
        terms[term.column].append(term)
    sizes, forms = _in_splines(schema, splines) if splines else (None, {})
    columns = [
        {
            "name": column.name,
            "kind": column.kind,
            "features": sizes[j] if sizes else sum(term.count for term in terms[j]),
            "became": _in_words(column, terms[j], forms.get(j)),
        }
        for j, column in enumerate(schema.encoder.columns)
    ]
    return {"features": schema.n_features, "columns": columns}


def show_columns(schema: Schema, splines: Splines | None = None) -> None:
    if columns := column_facts(schema, splines).get("columns"):
        say("\nWhat each column became:")
        noun = "own feature" if splines else "feature"
        show_table((f"  {c['name']}", c["kind"], counted(c["features"], noun), c["became"]) for c in columns)


def _in_splines(schema: Schema, splines: Splines) -> tuple[list[int], dict[int, tuple[str, int]]]:
    """For each column: the features that are its alone; and its own form, with the number of its pairs."""
    owners, count = [each.column for each in variables_of(schema)], schema.raw_columns().n_features
    sizes, forms, others = [0] * count, ["no effect of its own"] * count, [set[int]() for _ in range(count)]
    for line in splines.lines:
        sizes[j := owners[line.variable]] += 1
        forms[j] = "a straight line"
    for term in splines.terms:
        j, k = owners[term.bases[0].variable], owners[term.bases[-1].variable]
        if j == k:
            sizes[j] += prod(term.shape)
            forms[j] = "a curve" if term.bases[-1].kind == HATS else forms[j]
        else:
            others[j].add(k)
            others[k].add(j)
    return sizes, {j: (forms[j], len(others[j])) for j in range(count)}


def _in_words(column: Column, terms: list[Term], spline: tuple[str, int] | None) -> str:
    if column.kind == UNUSED:
        return f"left out: {column.reason}"
    counts, words = Counter[str](), []
    for term in terms:
        counts["other" if (term.part, term.first) == ("level", OTHER) else term.meaning] += term.count
    if column.kind == CATEGORY:
        words.append(counted(len(column.levels), "level"))
        words += ["the less common ones in groups"] * bool(counts["shared"])
        words += ["all as their effect on the target"] * bool(counts["effect"])
        words += ["rare ones together"] * bool(counts["other"])
    elif column.kind == TIME:
        words += [part for part in counts if part not in ("gap", "day", "effect", "key")]
        words += ["each date's effect on the target"] * bool(counts["effect"])
        words += [counted(len(column.days), "date")] * bool(counts["day"] or counts["key"])
        words += [f"in the zone {column.zone}"] * bool(column.zone)
        words += [f"{'day' if column.day_first else 'month'} first"] * (column.day_first is not None)
    else:
        words.append(spline[0] if spline else "each element as it is" if column.kind == LIST else "as it is")
    if spline and spline[1]:
        words.append(f"in {counted(spline[1], 'pair')}")
    if column.gap_share:
        words.append(f"gaps flagged ({100 * column.gap_share:.2g}%)")
    return ", ".join(words)

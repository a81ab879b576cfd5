"""What the commands print: results to standard output, all else to standard error."""

import json
import math
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from ..data import Dataset, Schema
from ..data.encoding.encoder import CATEGORY, UNUSED, Encoder
from ..data.source import listing
from ..progress import Monitor, ProgressBar
from .console import printable, say

Lines = Iterable[tuple[str, Any]]


def monitor(label: str) -> Monitor:
    """A bar on a terminal, unless there is no label."""
    return ProgressBar(label, leave=False) if label and sys.stderr.isatty() else Monitor()


def show(as_json: bool, facts: dict[str, Any], lines: Lines) -> None:
    """The facts for a program, or the lines for a person. A line without a value is left out."""
    if as_json:
        say(json.dumps(_finite(facts)))
    else:
        show_table(line for line in lines if line[1] is not None)


def show_table(rows: Iterable[Sequence[Any]]) -> None:
    cells = [[printable(figure(value)) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  ".join(map(str.ljust, row, widths)).rstrip())


def figure(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else f"{value:,}" if type(value) is int else str(value)


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def file_names(dataset: Dataset) -> str:
    return listing(["standard input" if path == "-" else path for path in dataset.paths], 3, str)


def why_no_target(dataset: Dataset) -> str:
    return next(
        f"{each.name}: {each.no_target}" for each in dataset.sources if each.n_rows and not each.has_target
    )


def describe_targets(schema: Schema, count: int) -> str | None:
    if count == 1:
        return schema.target
    place = schema.target if schema.target != ",".join(schema.targets) else None
    names = f": {listing(schema.targets, show=str)}" * bool(schema.targets)
    return counted(count, "target") + f" in {place}" * bool(place) + names


def data_facts(dataset: Dataset) -> dict[str, Any]:
    """The JSON fields of a data set that has been read to its end. `rows` leaves out dropped ones."""
    return {
        "rows": dataset.n_rows - dataset.n_dropped,
        "dropped": dataset.n_dropped,
        "features": dataset.n_features,
        "target": dataset.schema.target if dataset.has_target else None,
        **dataset.repairs(),
    }


def encoder_lines(encoder: Encoder) -> Lines:
    kinds = Counter(column.kind for column in encoder.used)
    nouns = {kind: counted(count, kind, "categories" * (kind == CATEGORY)) for kind, count in kinds.items()}
    yield "columns", ", ".join(nouns.values())
    unused = [f"{each.name!r} ({each.reason})" for each in encoder.columns if each.kind == UNUSED]
    yield "left out", listing(unused, 5, str) if unused else None


def repair_lines(dataset: Dataset, fitting: bool = False) -> Lines:
    """The counts of filled cells and of unknown levels. In a fit, the latter can only be rare ones."""
    for label, counts in (
        ("filled", dataset.filled),
        ("rare levels" if fitting else "new or rare levels", dataset.new_levels),
    ):
        columns = [f"{name!r} ({count:,})" for name, count in counts.most_common()]
        yield label, f"{counted(counts.total(), 'cell')}, in {listing(columns, 20, str)}" if counts else None


def data_lines(dataset: Dataset, fitting: bool = False, in_columns: bool = False) -> Lines:
    """The summary of the data. `in_columns` counts columns, for splines, which make their own features."""
    rows = counted(dataset.n_rows - dataset.n_dropped, "row")
    features = (
        counted(dataset.schema.raw.n_features, "column")
        if in_columns
        else counted(dataset.n_features, "feature")
    )
    yield "data", f"{rows}, {features} from {file_names(dataset)}"
    yield "read as", dataset.layout
    if encoder := dataset.schema.encoder:
        yield from encoder_lines(encoder)
    yield from repair_lines(dataset, fitting)
    if dataset.n_dropped:
        yield "dropped", f"{counted(dataset.n_dropped, 'row')} with missing values{dataset.blame()}"
    if dataset.n_skipped:
        yield "skipped", counted(dataset.n_skipped, "empty row")
    yield "target", describe_targets(dataset.schema, dataset.n_targets) if dataset.has_target else None
    yield "weights", dataset.schema.weights if any(each.has_weights for each in dataset.sources) else None


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {name: _finite(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

"""Add new rows to a model, without its earlier ones, and save the result."""

import time

from ..data.source import listing
from ..estimators.loading import load_model
from ..estimators.updating import updated
from ..model.file import save_model
from ..model.model import Model
from .columns import column_facts
from .console import Parser
from .files import model_output, reading
from .fit_report import fit_facts, fit_lines
from .options import Arguments, add_data, add_json
from .report import counted, data_facts, data_lines, show


def add_arguments(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("-o", "--output", required=True, metavar="NEW", help="which may be MODEL itself")
    add_json(parser)
    add_data(parser)


def run(arguments: Arguments) -> None:
    started, estimator = time.perf_counter(), load_model(arguments.model)
    old, path = estimator.model_, model_output(arguments)
    with reading(arguments, "updating", old.schema, judge=False) as (dataset, progress):
        model, dataset = updated(estimator, dataset, progress)
    save_model(model, path, dataset.files)
    seconds, learned = time.perf_counter() - started, _learned_levels(old, model)
    n_wild = model.summary.skipped - old.summary.skipped - dataset.n_dropped
    facts = {**data_facts(dataset), **fit_facts(model), **column_facts(model.schema, model.splines)}
    facts |= {"total_rows": model.summary.rows, "learned_levels": learned, "seconds": seconds, "model": path}
    levels = listing((f"{name!r} ({count:,})" for name, count in learned.items()), 20, str)
    lines = {
        "learned": f"{counted(sum(learned.values()), 'new level')}, in {levels}" if learned else None,
        "skipped": f"{counted(n_wild, 'row')} with wild values" if n_wild else None,
        "trained on": f"{counted(model.summary.rows, 'row')} in all",
        **dict(fit_lines(model)),
        "time": f"{seconds:.2f} s",
        "model": path,
    }
    show(arguments.json, facts, [*data_lines(dataset), *lines.items()])


def _learned_levels(old: Model, new: Model) -> dict[str, int]:
    before, after = (each.schema.encoder.columns if each.schema.encoder else () for each in (old, new))
    counts = {b.name: len(b.levels) - len(a.levels) for a, b in zip(before, after, strict=True)}
    return {name: count for name, count in counts.items() if count}

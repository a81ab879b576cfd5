"""Train a model, and save it."""

import os
import time
from typing import Any

from ..data import Dataset
from ..errors import ParameterError
from ..estimators.convergence import shortfall
from ..estimators.holdout import fit_and_score
from ..estimators.loading import ESTIMATORS
from ..model.file import save_model
from ..model.model import Model
from .columns import column_facts
from .console import Parser, complain, printable
from .files import check_plot_output, model_output, reading
from .fit_report import fit_facts, fit_lines, holdout_lines, show_kinds
from .model_options import add_parameters, chosen_parameters
from .options import Arguments, add_data, add_json, add_plot, add_splits
from .report import counted, data_facts, data_lines, show
from .targets import SCORES, show_fits, show_targets

_TIP = "--kernel auto also tries curves, pairs of columns and kernels, and keeps the most accurate"


def add_arguments(parser: Parser) -> None:
    parser.add_argument("-o", "--output", metavar="MODEL", help="default: the first file's stem, with .madr")
    add_json(parser)
    add_plot(parser, "the duality gap by pass")
    add_splits(parser)
    add_parameters(parser)
    add_data(parser, cluster=True)


def run(arguments: Arguments) -> None:
    started = time.perf_counter()
    estimator = ESTIMATORS[arguments.model](**chosen_parameters(arguments))
    estimator._settings()  # bad settings are refused before any data is read
    arguments.output = model_output(arguments)
    if arguments.plot and estimator.solver == "asgd":
        raise ParameterError("--plot draws the duality gap, which --solver asgd does not compute")
    if (arguments.groups or arguments.time) and not arguments.holdout:
        option = "--groups" if arguments.groups else "--time"
        raise ParameterError(f"{option} has no effect without --holdout; use that, or leave it out")
    check_plot_output(arguments)
    with reading(arguments, "training") as (dataset, progress):
        dataset, holdout = fit_and_score(estimator, dataset, progress, arguments.holdout)
    save_and_report(arguments, model := estimator.model_, dataset, started, holdout)
    if arguments.plot:
        from ..model.plots import plot_gaps

        plot_gaps(model, arguments.plot, printable(os.path.basename(arguments.output)))


def save_and_report(
    arguments: Arguments,
    model: Model,
    dataset: Dataset,
    started: float,
    holdout: dict[str, Any] | None = None,
    **more: Any,
) -> None:
    """Save the model and print its summary. `started` is from `time.perf_counter`; `more` joins the JSON."""
    save_model(model, arguments.output, dataset.files)
    seconds = time.perf_counter() - started
    if model.summary.converged is False:
        complain("warning", shortfall(model))
    facts = {**data_facts(dataset), **fit_facts(model), "seconds": seconds, "model": arguments.output, **more}
    facts |= column_facts(model.schema, model.splines) | ({"holdout": holdout} if holdout else {})
    facts["rows"], n_wild = model.summary.rows, model.summary.skipped - dataset.n_dropped
    cause = (
        "at most for a target, where it is missing or a value is wild"
        if model.by_target
        else "with wild values"
    )
    skipped = "skipped", f"{counted(n_wild, 'row')} {cause}" if n_wild else None
    is_default = not ("kernel" in arguments or "grid" in arguments) and model.n_targets == 1
    tip = _TIP if is_default else None
    ending = ("time", f"{seconds:.2f} s"), ("model", arguments.output), ("tip", tip)
    lines = [*data_lines(dataset, fitting=True, in_columns=bool(model.splines)), skipped, *fit_lines(model)]
    show(arguments.json, facts, [*lines, *holdout_lines(holdout, dataset.options), *ending])
    if not arguments.json:
        show_kinds(model)
        show_fits(model)
        show_targets((holdout or {}).get("targets", {}), SCORES)

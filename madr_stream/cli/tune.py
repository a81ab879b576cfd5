"""Choose the settings by cross-validation, then train with the best and save the model."""

import argparse
import os
import time
from dataclasses import fields
from typing import Any

import numpy as np

from ..errors import ParameterError
from ..estimators.cv import MADRRegressorCV
from ..estimators.holdout import fit_and_score
from ..estimators.loading import MADRRegressor
from .console import Parser, printable, say
from .files import check_plot_output, model_output, reading
from .model_options import add_parameters, chosen_parameters
from .options import Arguments, add_data, add_json, add_plot, add_splits, parse_value
from .report import figure, show_table
from .train import save_and_report

_METRIC_NAMES = {"r2": "R2", "rmse": "RMSE", "mae": "MAE"}


def add_arguments(parser: Parser) -> None:
    parser.add_argument("-o", "--output", metavar="MODEL", help="default: the first file's stem, with .madr")
    add_json(parser)
    add_plot(parser, "the settings' scores")
    add_splits(parser)
    add_parameters(parser, only=MADRRegressorCV)
    parser.add_argument(
        "--grid",
        action="append",
        type=_grid_axis,
        metavar="NAME=A,B,...",
        help="values to try for a parameter; repeat it for others (default: a grid that suits the data)",
    )
    add_data(parser, cluster=True)


def run(arguments: Arguments) -> None:
    started, given = time.perf_counter(), chosen_parameters(arguments)
    grid = dict(arguments.grid or ())
    names = [*given, *(name for name, _ in arguments.grid or ())]
    if twice := [name for name in grid if names.count(name) > 1]:
        raise ParameterError(f"{twice[0]} is given twice; list all its values in one --grid")
    search = MADRRegressorCV(grid or None, **given)
    search._settings()  # bad settings are refused before any data is read
    arguments.output = model_output(arguments)
    check_plot_output(arguments)
    with reading(arguments, "tuning") as (dataset, progress):
        dataset, holdout = fit_and_score(search, dataset, progress, arguments.holdout, fixed=given)
    results = search.cv_results_
    if not arguments.json:
        _show_scores(results, " of logs" * search.log_target)
    facts = {"best_params": search.best_params_, "best_score": search.best_score_, "scoring": search.scoring}
    columns = {name: np.asarray(values).tolist() for name, values in results.items() if "_test_" in name}
    facts["cv_results"] = {"params": results["params"], **columns}
    save_and_report(arguments, search.model_, dataset, started, holdout, **facts)
    if arguments.plot:
        from ..model.plots import plot_scores

        labels = [
            ", ".join(f"{name}={figure(value)}" for name, value in each.items()) for each in results["params"]
        ]
        scores = results["mean_test_score"], results["std_test_score"]
        title = f"{printable(os.path.basename(arguments.output))}: cv={search.cv}"
        plot_scores(labels, *scores, search.scoring, arguments.plot, title)


def _grid_axis(text: str) -> tuple[str, list[Any]]:
    rules = {
        each.name: each.metadata["rule"] for each in fields(MADRRegressor) if each.metadata["command_line"]
    }
    name, equals, values = text.partition("=")
    name = name.strip().replace("-", "_")
    if not equals or name not in rules:
        raise argparse.ArgumentTypeError(
            f"must be a parameter and its values, such as C=0.1,1,10, not {text!r}"
        )
    try:
        return name, [parse_value([rules[name]], value.strip()) for value in values.split(",")]
    except argparse.ArgumentTypeError as error:
        raise argparse.ArgumentTypeError(f"{name} {error}") from None


def _show_scores(results: dict[str, Any], unit: str) -> None:
    """The best setting first; each score is the folds' mean and deviation."""
    rows = [["rank", *results["params"][0], *(name + unit for name in _METRIC_NAMES.values())]]
    for i in np.argsort(results["rank_test_score"], kind="stable"):
        scores = [
            f"{results[f'mean_test_{name}'][i]:.6g} +- {results[f'std_test_{name}'][i]:.2g}"
            for name in _METRIC_NAMES
        ]
        rows.append([results["rank_test_score"][i], *results["params"][i].values(), *scores])
    show_table(rows)
    say()

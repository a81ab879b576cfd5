"""Describe a model, or a data file and how it will be read."""

import os
from dataclasses import fields

import numpy as np

from ..data.formats.folders import files_of
from ..data.source import ReadOptions, listing
from ..errors import ParameterError
from ..model.file import is_model_file, read_model
from ..model.model import Model
from ..model.targets import require_one_target
from ..system.urls import Url, fetched
from .columns import column_facts, show_columns
from .console import Parser, printable
from .effects import column_labels, effect_facts, show_effects
from .files import check_plot_output, reading
from .fit_report import fit_facts, fit_lines, show_kinds
from .options import Arguments, add_data, add_json, add_plot, count, flag
from .report import Lines, counted, describe_targets, figure, file_names, show, why_no_target
from .targets import show_fits

DEFAULT_TOP = 10


def add_arguments(parser: Parser) -> None:
    add_json(parser)
    parser.add_argument(
        "--top", type=count, metavar="N", help=f"columns and effects shown (default: {DEFAULT_TOP})"
    )
    add_plot(parser, "a model's largest effects")
    add_data(parser, "FILE", "a model, or the files of one data set")
    parser.set_defaults(default_of=parser.get_default)


def run(arguments: Arguments) -> None:
    path, *others = arguments.data
    if not _is_model(path):
        if arguments.top or arguments.plot:
            option = "--top" if arguments.top else "--plot"
            raise ParameterError(f"{option} is for a model's columns, and {path} is data; leave it out")
        return _describe_data(arguments)
    if others:
        raise ParameterError(f"{path} is a model, and info describes one at a time")
    for name in (each.name for each in fields(ReadOptions)):
        if getattr(arguments, name, None) != arguments.default_of(name):
            raise ParameterError(f"{flag(name)} is for reading data, and {path} is a model; leave it out")
    check_plot_output(arguments)
    model = read_model(path)
    if arguments.plot:
        require_one_target(model.n_targets, "--plot", "leave it out")
    _describe_model(model, arguments)


def _is_model(path: str) -> bool:
    if path.endswith(".madr"):
        return True
    if isinstance(path, Url) and files_of(path) == [path]:
        (path,) = fetched([path])  # which reading it will use
    return os.path.isfile(path) and is_model_file(path)


def _describe_data(arguments: Arguments) -> None:
    with reading(arguments, "reading", need_target=False) as (dataset, _):
        facts = dataset.describe()
    base = facts["zero_based"]
    lines = {
        "data": file_names(dataset),
        "rows": facts["rows"],
        "features": facts["features"],
        "stored values": facts["values"] if facts["sparse"] else None,
        "dataset": facts["dataset"],
        "columns": facts["feature_names"] and listing(facts["feature_names"], show=str),
        "first index": None if base is None else int(not base),
        "target": describe_targets(dataset.schema, dataset.n_targets)
        if dataset.has_target
        else f"none; {why_no_target(dataset)}",
        "weights": facts["weights"],
        "layout": facts["layout"],
        "read": facts["read"],
        "tip": "after `madr-stream convert`, it reads much faster" if facts["convert_helps"] else None,
    }
    show(arguments.json, facts | column_facts(dataset.schema), lines.items())
    if not arguments.json:
        show_columns(dataset.schema)


def _describe_model(model: Model, arguments: Arguments) -> None:
    schema, kernel = model.schema, model.features.kernel
    top = arguments.top or DEFAULT_TOP
    facts = {
        "rows": model.summary.rows,
        "features": schema.n_features,
        "target": schema.target,
        "feature_names": schema.raw_columns().feature_names,
        **column_facts(schema, model.splines),
        **fit_facts(model),
        "parameters": model.parameters,
        "landmarks": kernel and kernel.landmarks.n_rows,
        "gamma": kernel and np.asarray(kernel.gamma).tolist(),
        "intercept": None if model.by_target else model.prediction.intercept,
        **effect_facts(model, top),
    }
    show(arguments.json, facts, _model_lines(model, arguments.data[0]))
    if not arguments.json:
        show_kinds(model)
        show_fits(model, top)
        show_columns(schema, model.splines)
        show_effects(model, facts)
    if arguments.plot:
        from ..model.effect_plots import plot_effects

        title = os.path.basename(arguments.data[0])
        plot_effects(model, arguments.plot, title, column_labels(model), top, printable)


def _model_lines(model: Model, path: str) -> Lines:
    schema, kernel = model.schema, model.features.kernel
    idle = {"memory", "n_jobs", "verbose", "warm_start"}
    idle |= {"gamma", "n_components"} if kernel is None else set()
    idle |= {"interactions"} if model.splines is None else set()
    idle |= {"gamma"} if np.ndim(model.parameters.get("gamma", 0)) else set()
    idle |= {"gamma_factor"} if model.parameters.get("gamma_factor") == 1 else set()
    idle |= {"log_target"} if model.link is None else set()
    idle |= {"smoothness"} if kernel is None or kernel.name != "matern" else set()
    idle |= {"degree", "coef0"} if kernel is None or kernel.name != "poly" else set()
    given = [(name, value) for name, value in model.parameters.items() if value is not None]
    settings = [f"{name}={figure(value)}" for name, value in given if name not in idle]
    yield "model", path
    width = (
        counted(schema.raw.n_features, "column") if model.splines else counted(schema.n_features, "feature")
    )
    yield "trained on", f"{counted(model.summary.rows, 'row')}, {width}"
    yield "skipped", counted(model.summary.skipped, "row") if model.summary.skipped else None
    yield "target", describe_targets(schema, model.n_targets)
    yield "separator", schema.sep and repr(schema.sep)
    yield "settings", " ".join(settings)
    yield from fit_lines(model)
    yield "gamma", kernel and (kernel.gamma, "one for each column", "a full matrix")[np.ndim(kernel.gamma)]
    yield "intercept", None if model.splines or model.by_target else model.prediction.intercept

"""Options that several commands share. Those of the models come from the estimators' fields."""

import argparse
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import Field, fields
from functools import partial
from typing import Any

from ..errors import ParameterError
from ..estimators import ESTIMATORS, Estimator
from ..estimators.parameters import COUNT, Rule
from .console import Parser

Arguments = argparse.Namespace
_RESOURCES = ("memory", "n_jobs")


def add_json(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def add_plot(parser: Parser, what: str) -> None:
    parser.add_argument("--plot", metavar="FILE", help=f"draw {what}, as .png, .svg or .pdf")


def add_data(parser: Parser, metavar: str = "DATA", help: str = "", cluster: bool = False) -> None:
    """The data files, how to read them, and with what resources."""
    help = help or "HDF5, LIBSVM, CSV, Parquet or NumPy files, read as one data set; - is standard input"
    parser.add_argument("data", nargs="+", metavar=metavar, help=help)
    add = parser.add_argument_group("reading data").add_argument
    add("--features", action="append", metavar="NAME", help="an HDF5 dataset, or columns: a,b,c")
    add("--target", metavar="NAME", help="a column, an HDF5 dataset or a .npy file")
    add("--weights", metavar="NAME", help="the rows' weights, named in the same way")
    add("--drop", action="append", default=[], metavar="NAME", help="leave out a column; may be repeated")
    add("--missing", choices=("error", "drop"), default="error", help="what a row with NaN or infinity gets")
    add("--zero-based", action=argparse.BooleanOptionalAction, help="whether LIBSVM indices start at 0")
    add("--n-features", type=int, metavar="N", help="the number of features in LIBSVM text")
    if cluster:
        add("--scheduler", metavar="ADDRESS", help="let the workers of this Dask scheduler read the files")
    add_resources(parser)


def add_resources(parser: Parser) -> None:
    group = parser.add_argument_group("resources")
    for each in fields(Estimator):
        if each.name in _RESOURCES:
            _add_parameter(group, {"": each}, default=each.default)


def add_parameters(parser: Parser, only: type[Estimator] | None = None) -> None:
    """--model, and an option for each parameter of any model; or just the options of one estimator."""
    estimators = {"": only} if only else ESTIMATORS
    owners: dict[str, dict[str, Field[Any]]] = {}
    for kind, estimator in estimators.items():
        for each in fields(estimator):
            if each.metadata["command_line"] and each.name not in _RESOURCES:
                owners.setdefault(each.name, {})[kind] = each
    common = {each.name for each in fields(Estimator)}
    own, shared = parser.add_argument_group("the model"), parser.add_argument_group("every model")
    if not only:
        own.add_argument(
            "--model", choices=list(ESTIMATORS), default="madr", help="what to fit (default: madr)"
        )
    for name, by_kind in owners.items():
        _add_parameter(shared if name in common else own, by_kind)
    parser.set_defaults(parameter_names=[*owners, *_RESOURCES])


def chosen_parameters(arguments: Arguments) -> dict[str, Any]:
    """The parameters that were given, for the class `ESTIMATORS[arguments.model]`."""
    given = {name: getattr(arguments, name) for name in arguments.parameter_names if name in arguments}
    if "model" not in arguments:
        return given
    known = {each.name for each in fields(ESTIMATORS[arguments.model])}
    if foreign := [flag(name) for name in given if name not in known]:
        raise ParameterError(f"--model {arguments.model} has no option {' or '.join(foreign)}")
    return given


def flag(name: str) -> str:
    return ("-" if len(name) == 1 else "--") + name.replace("_", "-")


def parse_value(rules: Iterable[Rule], text: str) -> Any:
    """The value of this text under the first rule that accepts it."""
    for rule in rules:
        with suppress(ValueError):
            if rule.accepts(value := rule.parse(text)):
                return value
    raise argparse.ArgumentTypeError(f"must be {rule.expected}, not {text!r}")


def count(text: str) -> int:
    return parse_value([COUNT], text)


def _add_parameter(group: Any, by_kind: Mapping[str, Field[Any]], default: Any = argparse.SUPPRESS) -> None:
    first = next(iter(by_kind.values()))
    rules = [each.metadata["rule"] for each in by_kind.values()]
    kinds_of: dict[str, list[str]] = {}
    for kind, each in by_kind.items():
        text = each.metadata["help"] + ("" if each.default is None else f" (default: {each.default})")
        kinds_of.setdefault(text, []).append(kind)
    help = "; ".join(
        text if kinds in ([""], list(ESTIMATORS)) else f"{', '.join(kinds)}: {text}"
        for text, kinds in kinds_of.items()
    )
    group.add_argument(
        flag(first.name),
        type=partial(parse_value, rules),
        choices=rules[0].choices,
        default=default,
        help=help.replace("%", "%%"),
    )

"""Options that several commands share."""

import argparse
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import Field
from functools import partial
from typing import Any

from ..data.source import FORMATS
from ..estimators.parameters import COUNT, FLAG, FRACTION, RESOURCES, Rule, parameter
from .console import Parser

Arguments = argparse.Namespace


class _Once(argparse.Action):
    """Stores a value, and refuses a different one rather than replace it."""

    def __call__(self, parser: Any, arguments: Arguments, value: Any, option: str | None = None) -> None:
        if getattr(arguments, self.dest) not in (None, value):
            raise argparse.ArgumentError(self, "names one column, so it cannot be repeated")
        setattr(arguments, self.dest, value)


def add_json(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def add_plot(parser: Parser, what: str) -> None:
    parser.add_argument("--plot", metavar="FILE", help=f"draw {what}, as .png, .svg or .pdf")


def add_data(parser: Parser, metavar: str = "DATA", help: str = "", cluster: bool = False) -> None:
    """The data files, how to read them, and with what resources."""
    help = help or "paths or URLs of CSV, Parquet, Feather, HDF5, Zarr, LIBSVM or NumPy; - is standard input"
    parser.add_argument("data", nargs="+", metavar=metavar, help=help)
    add = parser.add_argument_group("reading data").add_argument
    add("--features", action="append", metavar="NAME", help="an HDF5 dataset, or columns: a,b,c")
    add("--target", action="append", metavar="NAME", help="columns or HDF5 datasets: a,b,c; or a .npy file")
    add("--weights", action=_Once, metavar="NAME", help="the rows' weights, named in the same way")
    add("--drop", action="append", default=[], metavar="NAME", help="columns to leave out: a,b,c")
    add("--categorical", action="append", default=[], metavar="NAME", help="numbers that are labels: a,b,c")
    add("--missing", choices=("error", "drop", "fill"), help="for gaps; default: fill in tables, else error")
    add(
        "--missing-values", action="append", default=[], metavar="CODE", help="further codes for a gap: a,b,c"
    )
    add(
        "--header", action=argparse.BooleanOptionalAction, help="whether a text table's first row holds names"
    )
    add("--format", choices=FORMATS, help="the files' format; default: by their content")
    add("--sep", metavar="CHAR", help="a text table's separator: a character, tab, space or whitespace")
    add("--zero-based", action=argparse.BooleanOptionalAction, help="whether LIBSVM indices start at 0")
    add("--n-features", type=int, metavar="N", help="the number of features in LIBSVM text")
    if cluster:
        add("--scheduler", metavar="ADDRESS", help="let the workers of this Dask scheduler read the files")
    add_resources(parser)


def add_splits(parser: Parser) -> None:
    add = parser.add_argument_group("holding out rows").add_argument
    add(
        "--holdout",
        type=partial(parse_value, [FRACTION]),
        metavar="SHARE",
        help="score this share of the rows, such as 0.2, and keep them out of the model",
    )
    add("--groups", action=_Once, metavar="NAME", help="hold out whole groups of this column")
    add("--time", action=_Once, metavar="NAME", help="hold out the latest rows by this column")


def add_resources(parser: Parser) -> None:
    group = parser.add_argument_group("resources")
    for name, declared in RESOURCES.items():
        add_parameter(group, name, {"": parameter(*declared)}, [""], default=declared[0])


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


def add_parameter(
    group: Any,
    name: str,
    by_kind: Mapping[str, Field[Any]],
    all_kinds: list[str],
    default: Any = argparse.SUPPRESS,
) -> None:
    """One option for the fields of this name. Its help names the kinds of model, where they differ."""
    rules = [each.metadata["rule"] for each in by_kind.values()]
    kinds_of: dict[str, list[str]] = {}
    for kind, each in by_kind.items():
        text = each.metadata["help"] + ("" if each.default is None else f" (default: {each.default})")
        kinds_of.setdefault(text, []).append(kind)
    help = "; ".join(
        text if kinds == all_kinds else f"{', '.join(kinds)}: {text}" for text, kinds in kinds_of.items()
    )
    value: dict[str, Any] = {"type": partial(parse_value, rules), "choices": rules[0].choices}
    value = {"action": "store_true"} if rules[0] is FLAG else value
    group.add_argument(flag(name), default=default, help=help.replace("%", "%%"), **value)

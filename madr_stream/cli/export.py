"""Write a model as SQL, or as a LIBLINEAR or LIBSVM model file."""

import os
import shlex
from dataclasses import asdict

from ..data.columns.matching import ColumnFinder, split_names
from ..data.columns.positions import column_names
from ..data.source import listing
from ..errors import ParameterError
from ..model.export import export_model
from ..model.file import read_model
from ..model.model import Model
from ..model.sql import DIALECTS, to_sql
from ..model.targets import of_target, require_one_target, target_names
from ..system.output import open_output
from .console import Parser
from .options import Arguments, add_json
from .report import show

_OTHER_FORMATS = (".onnx", ".pmml", ".json", ".pkl")


def add_arguments(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("-o", "--output", required=True, metavar="FILE", type=_file_name)
    parser.add_argument(
        "--format",
        choices=("sql", "liblinear", "libsvm"),
        help="default: sql for a .sql file, else libsvm for a kernel, else liblinear",
    )
    parser.add_argument("--dialect", choices=list(DIALECTS), help="of SQL (default: duckdb)")
    parser.add_argument(
        "--keep", action="append", default=[], metavar="NAME", help="columns that the SQL copies: a,b,c"
    )
    parser.add_argument("--target", metavar="NAME", help="which of a model's several targets to write")
    add_json(parser)


def _file_name(text: str) -> str:
    return "/dev/stdout" if text == "-" else text


def run(arguments: Arguments) -> None:
    path = arguments.output
    if (suffix := os.path.splitext(path)[1].lower()) in _OTHER_FORMATS:
        raise ParameterError(
            f"export writes SQL, LIBLINEAR or LIBSVM text, not {suffix}; use an ending such as .sql or .model"
        )
    model = _one_target(read_model(arguments.model), arguments)
    is_sql = suffix == ".sql" or bool(arguments.dialect)
    if arguments.format == "sql" or (is_sql and not arguments.format):
        return _export_sql(model, arguments)
    if arguments.dialect or arguments.keep:
        option = "--dialect" if arguments.dialect else "--keep"
        raise ParameterError(f"{option} is for SQL; write a .sql file, or leave it out")
    exported = export_model(model, path, arguments.format, [arguments.model])
    program = "liblinear-predict" if exported.format == "liblinear" else "svm-predict"
    use = f"{program} {'SCALED' if exported.range_file else 'DATA'} {shlex.quote(path)} OUT"
    if exported.range_file:
        use = f"svm-scale -r {shlex.quote(exported.range_file)} DATA > SCALED; {use}"
    names = model.schema.feature_names
    lines = {
        "output": f"{path}, in {exported.format.upper()}'s format",
        "range file": exported.range_file,
        "first index": exported.first_index,
        "columns": names and listing(names, show=str),
        "use": use,
    }
    show(arguments.json, {"output": path, **asdict(exported), "feature_names": names}, lines.items())


def _one_target(model: Model, arguments: Arguments) -> Model:
    names = target_names(model.schema, model.n_targets)
    if arguments.target is None:
        require_one_target(model.n_targets, "export", f"choose with --target among {listing(names)}")
        return model
    if model.n_targets == 1:
        raise ParameterError(
            f"--target is for a model of several, and {arguments.model} has one; leave it out"
        )
    return of_target(
        model, ColumnFinder(f"{arguments.model}, among its targets,", names).one(arguments.target)
    )


def _export_sql(model: Model, arguments: Arguments) -> None:
    path, dialect, schema = arguments.output, arguments.dialect or "duckdb", model.schema
    keep = split_names(arguments.keep, {*column_names(schema.raw_columns()), schema.target or ""})
    query, columns = to_sql(model, dialect, keep)
    with open_output(path, [arguments.model]) as file:
        file.write(query.encode())
    lines = {
        "output": f"{path}, a query for {DIALECTS[dialect].title}",
        "reads": f"the table data, with {listing(columns, show=str)}",
        "gives": listing([*keep, "prediction"], show=str),
    }
    facts = {"output": path, "format": "sql", "dialect": dialect, "columns": columns}
    show(arguments.json, facts, lines.items())

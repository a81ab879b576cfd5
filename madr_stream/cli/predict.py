"""Write a prediction for each row, in order."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from .._core.decimal_text import format_rows
from ..data import Chunk, Span
from ..data.chunk import Array
from ..data.formats.detection import SUFFIXES
from ..data.formats.hdf5.output import array_writer
from ..data.formats.tables import require_arrow
from ..errors import ParameterError
from ..model.file import read_model
from ..model.model import Model
from ..model.targets import target_names
from ..passes.cluster import open_passes
from ..passes.local import Passes
from ..system.output import atomic_output, open_output
from .cells import is_formula, quoted
from .console import Parser, complain
from .files import check_output, reading
from .fit_report import describe_band
from .options import Arguments, add_data
from .report import counted, repair_lines

if TYPE_CHECKING:
    from .kept import KeptColumns

# Endings that promise a format which predictions are not written in.
_UNWRITTEN = (
    *(".feather", ".arrow", ".npz", ".mat", ".nc", ".h5ad", ".xlsx", ".xls", ".json", ".jsonl"),
    *(".pkl", ".gz", ".bz2", ".xz", ".zst", ".zip", ".zarr", ".madr"),
)
_NUMBER_COST = 30  # nanoseconds, to write one as text


def add_arguments(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument(
        "-o", "--output", metavar="FILE", help=".csv, .parquet, .npy, .h5 or text; default: standard output"
    )
    parser.add_argument("--interval", action="store_true", help="write the prediction, lower and upper bound")
    parser.add_argument("--keep", action="append", default=[], metavar="NAME", help="columns to copy: a,b,c")
    parser.add_argument(
        "--verbatim", action="store_true", help="copy even cells that look like formulas as is"
    )
    add_data(parser, cluster=True)


def run(arguments: Arguments) -> None:
    model = read_model(arguments.model)
    path = arguments.output = None if arguments.output == "-" else arguments.output
    suffix = os.path.splitext(path or "")[1].lower()
    if path is not None:
        check_output(path, [arguments.model, *arguments.data])
    if suffix in _UNWRITTEN:
        endings = ".csv, .tsv, .txt, .parquet, .npy or .h5"
        raise ParameterError(f"predictions cannot be written as {suffix}; use {endings}")
    if arguments.keep and suffix in (".npy", ".h5", ".hdf5"):
        raise ParameterError(f"--keep cannot be written as {suffix}; use .csv, .tsv, .txt or .parquet")
    if arguments.verbatim and not (arguments.keep or model.by_target):
        raise ParameterError("--verbatim is for the columns of --keep; leave it out")
    if suffix in SUFFIXES["parquet"]:
        require_arrow(path or "")
    label = "predicting" if path or not (sys.stdout.isatty() or _is_pipe()) else ""
    with (
        reading(arguments, label, model.schema, need_target=False) as (dataset, progress),
        open_passes(dataset, dataset.resources, progress.rows_done) as passes,
    ):
        writer = _Writer(model, passes, arguments.interval, arguments.verbatim)
        if path is None:
            writer.text(sys.stdout.buffer)
        else:
            writer.save(path, suffix)
    if arguments.interval and not model.parameters["coverage"]:
        complain("warning", f"these intervals are {describe_band(model)}")
    for label, cells in repair_lines(dataset):
        if cells:
            complain("warning", f"{label}: {cells}")
    if count := writer.n_marked + (writer.kept.n_marked if arguments.keep else 0):
        complain(
            "warning",
            f"put an apostrophe before {counted(count, 'cell')} that a spreadsheet would run as a formula; "
            "to copy them unchanged, pass --verbatim or write .parquet",
        )
    if dataset.n_dropped:
        rows = counted(dataset.n_dropped, "row")
        complain("warning", f"wrote NaN for {rows} with missing values{dataset.blame()}")


def _is_pipe() -> bool:
    """Whether standard output is a pipe. Its reader may write to the terminal, so there is no bar."""
    return not sys.stdout.seekable()


class _Writer:
    def __init__(self, model: Model, passes: Passes, interval: bool, verbatim: bool):
        self._model, self._passes, self._interval = model, passes, interval
        self._parts_of_target = ("prediction", "lower", "upper") if interval else ("prediction",)
        self._verbatim, self._keeps, self.n_marked = verbatim, bool(passes.dataset.options.keep), 0
        self._shape = passes.n_rows, *np.shape(model.prediction.intercept)

    @cached_property
    def _columns(self) -> Sequence[str]:
        """The output's names. Several targets' predictions take their own, unless another column has one."""
        if not self._model.by_target:
            return self._parts_of_target
        names = target_names(self._model.schema, self._model.n_targets)
        full = [f"{name}_{part}" for name in names for part in self._parts_of_target]
        short = [name.removesuffix("_prediction") for name in full]
        sides = (each.side_schema for each in self._passes.dataset.sources if each.side_schema is not None)
        kept = {name for side in sides for name in side.names}
        return short if len({*short, *kept}) == len(short) + len(kept) else full

    @cached_property
    def kept(self) -> "KeptColumns":
        from .kept import KeptColumns

        return KeptColumns(self._passes.dataset, self._columns, self._verbatim)

    def save(self, path: str, suffix: str) -> None:
        if suffix in (".h5", ".hdf5"):
            return self.hdf5(path)
        with open_output(path) as file:
            if suffix == ".npy":
                return self.npy(file)
            if suffix in SUFFIXES["parquet"]:
                return self.kept.write_parquet(file, self._spans(lambda table: np.ascontiguousarray(table.T)))
            separator = "," if suffix == ".csv" else "\t"
            if suffix in (".csv", ".tsv"):
                file.write(f"{separator.join(self._header())}\n".encode())
            self.text(file, separator.encode())

    def _header(self) -> Iterator[str]:
        for name in (*(self.kept.names if self._keeps else ()), *self._columns):
            marked = is_formula(name) and not self._verbatim
            self.n_marked += marked
            yield quoted("'" * marked + name)

    def text(self, file: BinaryIO, separator: bytes = b"\t") -> None:
        for span, lines in self._spans(lambda table: format_rows(table, separator), _NUMBER_COST):
            lines = self.kept.lines(span, lines, separator.decode()) if self._keeps else lines
            while lines:  # an unbuffered stream may take only a part
                lines = lines[file.write(lines) :]

    def npy(self, file: BinaryIO) -> None:
        shape = (*self._shape, 3) if self._interval else self._shape
        header = {"descr": np.dtype(float).str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(self._parts(lambda table: table.data))

    def hdf5(self, path: str) -> None:
        def name_targets(file: Any) -> None:
            if self._model.by_target:
                file["targets"] = list(target_names(self._model.schema, self._model.n_targets))

        shapes = dict.fromkeys(self._parts_of_target, (self._shape, float))
        with atomic_output(path) as temporary, array_writer(temporary, shapes, name_targets) as append:
            for parts in self._parts(lambda table: np.ascontiguousarray(table.reshape(-1, len(shapes)).T)):
                for name, part in zip(shapes, parts, strict=True):
                    append(name, part)

    def _parts(self, encode: Callable[[Array], Any]) -> Iterator[Any]:
        return (part for _, part in self._spans(encode))

    def _spans(self, encode: Callable[[Array], Any], number_cost: float = 0.0) -> Iterator[tuple[Span, Any]]:
        """Each chunk's rows and their results, in order, encoded on the thread that predicted them."""
        model, interval, width = self._model, self._interval, len(self._columns)

        def results(chunk: Chunk) -> tuple[Span, Any]:
            table = np.ascontiguousarray(model.predict_chunk(chunk, interval)).reshape(-1, width)
            return Span(chunk.start, chunk.start + chunk.n_rows), encode(table)

        return self._passes.for_results(model.n_targets).map(results, model.row_cost + number_cost * width)

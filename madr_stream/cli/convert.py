"""Write data in the HDF5 layout that trains fastest."""

import os

from ..data.convert import write_hdf5
from ..errors import ParameterError
from ..system.resources import MB
from ..system.urls import Url
from .console import Parser, complain
from .files import check_output, reading
from .options import Arguments, add_data, add_json
from .report import counted, data_facts, data_lines, show, why_no_target


def add_arguments(parser: Parser) -> None:
    parser.add_argument("-o", "--output", required=True, metavar="OUT.h5")
    add_json(parser)
    add_data(parser)


def run(arguments: Arguments) -> None:
    path = arguments.output
    check_output(path, arguments.data)
    if not path.lower().endswith((".h5", ".hdf5")):
        raise ParameterError(f"convert writes HDF5, so {path} must end in .h5 or .hdf5")
    with reading(arguments, "converting", need_target=False) as (dataset, progress):
        write_hdf5(dataset, path, dataset.resources, progress.rows_done)
    if not dataset.has_target:
        complain("warning", f"{path} can be predicted on, but not trained on: {why_no_target(dataset)}")
    if left_out := dataset.n_dropped + dataset.n_skipped:
        complain(
            "warning",
            f"{path} leaves out {counted(left_out, 'row')}; for predictions that line up with the input's "
            "rows, predict on the input itself",
        )
    size = path.size or 0 if isinstance(path, Url) else os.path.getsize(path)
    facts = {**data_facts(dataset), "output": path, "bytes": size}
    show(arguments.json, facts, [*data_lines(dataset), ("output", f"{path}, {size / MB:,.1f} MB")])

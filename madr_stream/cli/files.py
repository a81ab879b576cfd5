"""Opening a command's inputs, and checking its outputs before the work starts."""

import glob
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from functools import partial
from typing import Any

from ..data import Dataset, ReadOptions, Schema, open_files
from ..data.encoding.decision import require_familiar
from ..data.formats.stream import PACKED
from ..errors import ParameterError
from ..model.file import FORMAT, is_model_file
from ..passes.cluster import open_through
from ..progress import Monitor
from ..system.output import atomic_output
from ..system.resources import Resources
from ..system.urls import Url
from .options import Arguments
from .report import monitor


class _DryRun(Exception):
    """Leaves `atomic_output` after its checks, so that nothing is written."""


@contextmanager
def reading(
    arguments: Arguments,
    label: str,
    schema: Schema | None = None,
    need_target: bool = True,
    judge: bool = True,
) -> Iterator[tuple[Dataset, Monitor]]:
    """The data that the options of `add_data` describe, and a progress bar for it.

    With `judge`, rows that are too unlike those of the model with this `schema` are refused.
    """
    given = {
        each.name: getattr(arguments, each.name) for each in fields(ReadOptions) if each.name in arguments
    }
    settings: dict[str, Any] = {
        name: tuple(each) if isinstance(each, list) else each for name, each in given.items()
    }
    features = arguments.features
    settings["features"] = features and (features[0] if len(features) == 1 else tuple(features))
    options = ReadOptions(**settings)
    resources = Resources.parse(arguments.memory, arguments.n_jobs)
    address = getattr(arguments, "scheduler", None)
    opened = open_files if address is None else partial(open_through, address)
    resources = resources.with_room() if address is None else resources
    with (
        monitor(label) as progress,
        opened(arguments.data, options, resources, schema, need_target) as dataset,
    ):
        for name in ("output", "plot"):  # only now is it known which files the data links to
            if path := getattr(arguments, name, None):
                check_output(path, dataset.files)
        dataset.require_features()
        if schema and judge:
            require_familiar(dataset, schema)
        progress.begin(dataset.n_rows)
        yield dataset, progress


def check_output(path: str, inputs: Iterable[str]) -> None:
    """Fail now if writing would fail, or would replace an input."""
    with (
        suppress(_DryRun),
        atomic_output(path, ["/dev/stdin" if name == "-" else name for name in inputs]),
    ):
        raise _DryRun


def model_output(arguments: Arguments) -> str:
    """Where the model goes, checked."""
    name = "stdin" if arguments.data[0] == "-" else os.path.abspath(arguments.data[0])
    while not os.path.exists(name) and glob.escape(os.path.basename(name)) != os.path.basename(name):
        name = os.path.dirname(name)  # a pattern goes by its folder
    name = os.path.basename(name).replace(".zarr.zip", ".zarr")
    stem, suffix = os.path.splitext(name)
    if suffix.lower() in PACKED:
        stem = os.path.splitext(stem)[0]
    path = f"{stem}.madr" if arguments.output is None else arguments.output
    check_output(path, arguments.data)
    if os.path.realpath(path) == os.path.realpath(getattr(arguments, "checkpoint", None) or os.curdir):
        raise ParameterError(f"the model and the checkpoint cannot both go to {path}")
    if path == "-" or (os.path.exists(path) and not os.path.isfile(path)):
        raise ParameterError(f"a model must go to an ordinary file, not to {path}")
    if _holds_other_than_a_model(path):
        raise ParameterError(f"{path} exists and is not a model; remove it, or choose another name with -o")
    return path


def _holds_other_than_a_model(path: str) -> bool:
    if isinstance(path, Url):
        from ..system.remote import connect

        return not FORMAT.encode().startswith(connect(path).head(path, len(FORMAT)))
    return os.path.exists(path) and os.path.getsize(path) > 0 and not is_model_file(path)


def check_plot_output(arguments: Arguments, *other_inputs: str) -> None:
    if arguments.plot is None:
        return
    from ..model.plots import check_plot

    check_plot(arguments.plot)
    check_output(arguments.plot, [*arguments.data, *other_inputs])
    if "output" in arguments and os.path.realpath(arguments.plot) == os.path.realpath(arguments.output):
        raise ParameterError(f"the plot and the model cannot both go to {arguments.plot}")

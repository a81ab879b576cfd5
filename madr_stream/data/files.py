"""Opening files of any format as one data set."""

import os
from contextlib import ExitStack
from typing import Any

from ..resources import Resources
from .dataset import Dataset
from .source import ReadOptions, Schema


def open_files(
    paths: Any,
    options: ReadOptions,
    resources: Resources,
    schema: Schema | None = None,
    need_target: bool = True,
) -> Dataset:
    from .libsvm import open_libsvm

    paths = [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    return Dataset(open_libsvm(paths, options, schema, resources), resources, options, paths)

"""Making a data set of whatever the user passes."""

import os
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from numbers import Integral
from typing import Any

from ..errors import DataError, ParameterError
from ..system.resources import Resources
from .columns.matching import require_same_targets, split_names
from .dataset import Dataset
from .encoding.decision import encoded
from .files import open_files, reopen
from .formats.memory import NO_OPTIONS, labelled_targets, vectors
from .formats.memory.labels import for_model
from .objects import as_paths, is_paths, open_objects, require_own_target
from .source import ReadOptions, Schema
from .storage.matrix import MatrixSource, TableSource, require_one_for_each_row
from .storage.stored import FLOAT64, stored


def open_dataset(
    path_or_paths: Any,
    features: str | Iterable[str | int] | None = None,
    target: Any = None,
    weights: Any = None,
    *,
    drop: str | Iterable[str | int] = (),
    categorical: str | Iterable[str | int] = (),
    groups: str | None = None,
    time: str | None = None,
    missing: str | None = None,
    missing_values: Any = (),
    zero_based: bool | None = None,
    n_features: int | None = None,
    header: bool | None = None,
    format: str | None = None,
    sep: str | None = None,
    memory: str | float = "1GB",
    n_jobs: int | None = -1,
) -> Dataset:
    """Open files, a data frame, an array or chunks as one data set, for `fit`, `predict` or `score`.

    Parameters
    ----------
    path_or_paths : path, list of paths, data frame, query, array, AnnData or iterable of chunks
        A path may be a folder, a pattern, a Zarr store or a URL. Several files are read end to end.
    features : str or list, optional
        An HDF5 dataset, or the columns to use. An array's columns are numbered from 0.
        By default, every column that has no other role.
    target : str, list of str or array, optional
        Columns, HDF5 datasets, a .npy file, or one number or several for each row. A file of columns has its
        last one as the default; a frame has no default. An array cannot replace a file's own target.
    weights : str or array, optional
        The rows' weights, given in the same way.
    drop : str or list, optional
        Columns to leave out.
    categorical : str or list, optional
        Columns that hold labels, though they look like numbers or dates.
    groups : str, optional
        A column whose groups the folds of a search keep together. It is not a feature, unless `features` or
        `categorical` names it.
    time : str, optional
        A column of dates or numbers. Each fold of a search then trains on earlier rows than it scores.
    missing : {"error", "drop", "fill"}, optional
        With "fill", the default for tables and frames, gaps are filled and rows without a target are
        skipped. With "drop", rows that hold a null, NaN or infinity are skipped, and predicted as NaN.
    missing_values : str, number or list, optional
        Further codes for a gap, such as -999. The model remembers them.
    zero_based : bool, optional
        Whether the indices of LIBSVM text start at 0.
    n_features : int, optional
        The number of features in LIBSVM text.
    header : bool, optional
        Whether a text table's first row holds names.
    format : str, optional
        The files' format, such as "csv", "libsvm" or "parquet", whatever their names.
    sep : str, optional
        The separator of a text table.
    memory : str or float, default "1GB"
        The budget for reading, as a size or in bytes.
    n_jobs : int or None, default -1
        The threads for reading. -1 means one for each core.

    Returns
    -------
    Dataset
        A context manager, which closes what it opened.

    Raises
    ------
    DataError
        If the data cannot be read as asked.
    """
    X, resources = path_or_paths, Resources.parse(memory, n_jobs)
    options, y, row_weights = read_options(
        features,
        target,
        weights,
        drop,
        categorical=categorical,
        groups=groups,
        time=time,
        missing=missing,
        missing_values=missing_values,
        zero_based=zero_based,
        n_features=n_features,
        header=header,
        format=format,
        sep=sep,
    )
    paths, X = as_paths(X)
    if paths is None:
        require_no_file_options(options)
        return open_objects(X, y, row_weights, options, resources, None, need_target=False)
    dataset = open_files(paths, options, resources, need_target=False)
    return dataset if y is None and row_weights is None else _with_vectors(dataset, y, row_weights)


def read_options(
    features: Any = None, target: Any = None, weights: Any = None, drop: Any = (), **others: Any
) -> tuple[ReadOptions, Any, Any]:
    """The arguments of `open_dataset` as options, and the target and the weights if they are arrays."""

    def is_label(thing: Any) -> bool:
        return isinstance(thing, str | os.PathLike | Integral)

    def texts(labels: Any) -> tuple[str, ...]:
        return tuple(map(str, [labels] if is_label(labels) or isinstance(labels, float) else labels))

    listed = isinstance(target, list | tuple) and bool(target) and all(isinstance(t, str) for t in target)
    targets, y = (texts(target), None) if listed or is_label(target) else (None, target)
    column, row_weights = (str(weights), None) if is_label(weights) else (None, weights)
    features = features if features is None or isinstance(features, str) else texts(features)
    others |= {
        name: texts(others[name]) for name in ("categorical", "missing_values", "keep") if name in others
    }
    return ReadOptions(features, targets, column, texts(drop), **others), y, row_weights


def require_no_file_options(options: ReadOptions) -> None:
    for name in ("zero_based", "n_features", "header", "format", "sep"):
        if getattr(options, name) is not None:
            raise ParameterError(f"{name} describes files, so leave it out for frames, arrays and chunks")


def as_dataset(
    X: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    resources: Resources,
    schema: Schema | None = None,
    need_target: bool = True,
) -> AbstractContextManager[Dataset]:
    """A data set of any input. Leaving the context closes only what was opened here."""
    resources = resources.with_room()
    if not isinstance(X, Dataset) and not is_paths(X):
        return open_objects(X, y, sample_weight, NO_OPTIONS, resources, schema, need_target)
    require_own_target(y, sample_weight)
    if isinstance(X, Dataset):
        return _adapted(X, resources, schema, need_target)
    return open_files(X, NO_OPTIONS, resources, schema, need_target)


def _with_vectors(files: Dataset, y: Any, weights: Any) -> Dataset:
    """Files, with a target or weights that the caller holds."""
    with ExitStack() as stack:
        stack.enter_context(files)
        y, names = labelled_targets(y, None, files.resources)
        given = zip(("target", "weights"), vectors(y, weights, files.n_rows, files.resources), strict=True)
        for role, vector in ((role, vector) for role, vector in given if vector):
            require_one_for_each_row(files.name, files.n_rows, role, vector.shape)
            start = 0
            for source in (each for each in files.sources if each.n_rows):
                own = source.has_target if role == "target" else source.schema.zero_based is not None
                if own or not isinstance(source, MatrixSource) or isinstance(source, TableSource):
                    cause = f"gives its own {role}" if own else "is read as a table"
                    raise DataError(
                        f"{source.name} {cause}, so {role}= must be a name in it, not an array; "
                        "or load its features as a frame or an array, and pass that in place of the path"
                    )
                source.attach(role, stored(vector.read(start, start + source.n_rows, FLOAT64)))
                source.schema = replace(source.schema, targets=names or source.schema.targets)
                start += source.n_rows
        # It has no paths, since opening them again would lose the arrays.
        dataset = Dataset(files.sources, files.resources, files.options)
        dataset.files = files.files
        stack.pop_all()
    return dataset


def _adapted(
    dataset: Dataset, resources: Resources, schema: Schema | None, need_target: bool
) -> AbstractContextManager[Dataset]:
    """The user's data set, read as a model's schema asks."""
    dataset.require_unchanged()
    skipped = dataset.n_skipped and not need_target  # an empty row gets a prediction too
    if schema and dataset.paths and (skipped or replace(dataset.schema, weights=schema.weights) != schema):
        return reopen(dataset, resources, schema, need_target)
    if need_target:
        dataset.require_target()
        listed = len(split_names(dataset.options.target, ())) > 1
        require_same_targets(dataset.name, dataset.schema, "the model", schema or dataset.schema, listed)
    if not schema:
        dataset.require_features()
        return nullcontext(dataset)
    dataset.require_open()
    raw = dataset.raw_sources()
    for each in raw:
        each.has_gaps = None  # the model may have another rule
    raw = [for_model(each, schema) if each.n_rows else each for each in raw]
    sources = encoded(raw, dataset.options, resources, schema)
    return nullcontext(dataset.with_sources(sources, resources, need_target))

"""AnnData objects and the zarr library's, with the same entries as their files would have."""

from functools import partial
from typing import Any

import numpy as np

from ....errors import DataError
from ....system.resources import Resources
from ...source import ReadOptions, Schema, Source
from ...storage.stored import Stored
from ..catalog import Catalog
from ..entries import CATEGORICAL, Entry, refused, text_entry
from ..hierarchy import Hierarchy, column_names, with_side_data
from .arrays import csr_arrays, is_instance, is_numeric, is_sparse, numbers, zarr_folder


def tree_source(
    X: Any,
    given: tuple[Stored | None, Stored | None],
    model: Schema | None,
    resources: Resources,
    name: str,
    options: ReadOptions,
    need_target: bool,
) -> Source:
    """The rows of an object that holds named arrays. A `given` target and weights replace its own."""
    if is_instance(X, "zarr", "Group"):
        entries = _zarr_tree(X, name, resources).entries(options)
    elif is_instance(X, "anndata", "AnnData"):
        entries = _anndata_entries(X, name, resources)
    else:
        entries = {"X": _matrix(X, name, resources)}
    return Catalog(name, entries, options, model, need_target, ()).source(*given)


def _anndata_entries(data: Any, name: str, resources: Resources) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}

    def add(path: str, thing: Any, labels: Any = None) -> None:
        if hasattr(thing, "columns"):
            for column in thing.columns:
                entries[f"{path}/{column}"] = _column(thing[column], f"{name}: {path}/{column}", resources)
        elif thing is not None:
            entries[path] = _matrix(thing, f"{name}: {path}", resources)
            entries[path].names = partial(column_names, labels)

    add("X", data.X if not data.isbacked or "X" in data.file else None, data.var_names)
    add("obs", data.obs)
    for key in filter(None, data.layers):  # under None, newer versions list X
        add(f"layers/{key}", data.layers[key], data.var_names)
    for key in data.obsm:
        add(f"obsm/{key}", data.obsm[key])
    if data.raw is not None:
        add("raw/X", data.raw.X, data.raw.var_names)
    return with_side_data(entries)


def _column(column: Any, name: str, resources: Resources) -> Entry:
    if column.dtype.name == "category":
        return refused(CATEGORICAL)
    if column.dtype == object or not is_numeric(column.dtype):
        return text_entry()
    return Entry("array", column.shape, f"dense {column.dtype}", lambda *_: numbers(column, name, resources))


def _matrix(matrix: Any, name: str, resources: Resources) -> Entry:
    if is_sparse(matrix):
        layout = f"{matrix.format.upper()} {matrix.dtype}"
        return Entry("sparse", matrix.shape, layout, partial(csr_arrays, matrix, name, resources))
    if (group := getattr(matrix, "group", None)) is not None:  # sparse, and still in its file
        tree = (
            _zarr_tree(group, name, resources) if matrix.backend == "zarr" else _hdf5_tree(group, resources)
        )
        return tree.entry(tree.root) or refused("is not a sparse matrix")
    if not isinstance(getattr(matrix, "dtype", None), np.dtype) or matrix.dtype.kind not in "fiub":
        return text_entry()
    return Entry("array", matrix.shape, f"dense {matrix.dtype}", lambda *_: numbers(matrix, name, resources))


def _hdf5_tree(group: Any, resources: Resources) -> Hierarchy:
    from ..hdf5.arrays import Reader
    from ..hdf5.layouts import Hdf5Tree

    return Hdf5Tree(group.file.filename, group, Reader(resources))


def _zarr_tree(group: Any, name: str, resources: Resources) -> Hierarchy:
    from ..zarr.tree import ZarrTree

    if (folder := zarr_folder(group)) is None:
        raise DataError(
            f"{name} is a Zarr group that is not in a folder; pass its path or URL, or its arrays"
        )
    return ZarrTree(folder, resources)

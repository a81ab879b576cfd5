"""Writing a data set in the HDF5 layout that trains fastest: contiguous, aligned, uncompressed."""

import json
import os
from collections.abc import Callable
from functools import partial

import h5py
import numpy as np
from numpy.typing import DTypeLike

from ..errors import DataError
from ..system.output import atomic_output
from ..system.resources import MB, Resources
from ..system.threads import in_order
from .chunk import Chunk
from .dataset import Dataset, Span
from .formats.hdf5.output import Shapes, array_writer
from .formats.hierarchy import ORIGIN
from .source import listing

# The fields of a Schema that the layout itself shows.
_IN_LAYOUT = ("n_features", "feature_names", "features", "target", "weights", "zero_based")


def write_hdf5(
    dataset: Dataset,
    path: str | os.PathLike[str],
    resources: Resources,
    progress: Callable[[int], object] | None = None,
) -> int:
    """Write a data set as one HDF5 file, which appears whole or not at all.

    Parameters
    ----------
    dataset : Dataset
        The rows. Those that it drops are left out.
    path : path
        The file to write.
    resources : Resources
        The memory and threads for reading.
    progress : callable, optional
        Gets the count of each run of rows that is done.

    Returns
    -------
    int
        The number of rows written.
    """
    if encoder := dataset.schema.encoder:
        raise DataError(
            f"{dataset.name} has columns that are not plain numbers or that have gaps, "
            f"{listing(encoder.not_plain(), 5)}, and convert's HDF5 cannot keep what they mean; train on the "
            "table itself, which is quickest as Parquet, or use --drop or --missing drop"
        )
    with atomic_output(path, dataset.files) as temporary:
        planned = dataset.n_rows, dataset.n_values
        try:
            written = _write(dataset, temporary, planned, resources, progress)
        finally:  # writing from the mapping of a file that was cut short fails as "Bad address"
            dataset.require_unchanged()
        if not written[0]:
            raise DataError(f"{dataset.name}: every row has a missing value")
        if written != planned:  # rows were dropped or repeated indices summed, and now the sizes are known
            _write(dataset, temporary, written, resources, None)
    return written[0]


def _write(
    dataset: Dataset,
    path: str,
    sizes: tuple[int, int],
    resources: Resources,
    progress: Callable[[int], object] | None,
) -> tuple[int, int]:
    def prepare(span: Span) -> Chunk:
        chunk = dataset.read(span)
        dataset.require_finite(chunk)
        if chunk.dropped is not None:
            chunk = chunk.take(np.flatnonzero(~chunk.dropped))
        return chunk.as_sparse() if dataset.sparse else chunk

    shapes = _shapes(dataset, *sizes)
    spans = dataset.spans(min(8 * MB, resources.chunk_bytes))
    n_rows = n_values = 0
    with array_writer(path, shapes, partial(_annotate, dataset, sizes[0])) as append:
        if dataset.sparse:
            append("X/indptr", np.zeros(1))
        for span, chunk in zip(spans, in_order(prepare, spans, resources.threads), strict=True):
            if chunk.indices is None or chunk.indptr is None:
                append("X", chunk.values)
            else:
                append("X/data", chunk.values)
                append("X/indices", chunk.indices)
                append("X/indptr", chunk.indptr[1:] + n_values)
            if "y" in shapes and chunk.y is not None:
                append("y", chunk.y)
            if "sample_weight" in shapes:
                append("sample_weight", chunk.row_weights())
            n_rows, n_values = n_rows + chunk.n_rows, n_values + chunk.values.size
            dataset.release(span)
            if progress:
                progress(span.stop - span.start)
    return n_rows, n_values


def _shapes(dataset: Dataset, n_rows: int, n_values: int) -> Shapes:
    sources = [source for source in dataset.sources if source.n_rows]
    dtype = np.result_type(*{source.read(0, 1).values.dtype for source in sources})
    shapes: dict[str, tuple[tuple[int, ...], DTypeLike]] = {"X": ((n_rows, dataset.n_features), dtype)}
    if dataset.sparse:
        shapes = {
            "X/data": ((n_values,), dtype),
            "X/indices": ((n_values,), np.int32),
            "X/indptr": ((n_rows + 1,), np.int64),
        }
    if dataset.has_target:
        types = {np.asarray(source.read(0, 1).y).dtype for source in sources}
        shapes["y"] = (n_rows, dataset.n_targets)[: 1 + (dataset.n_targets > 1)], np.result_type(*types)
    if any(source.has_weights for source in sources):
        shapes["sample_weight"] = (n_rows,), np.float64
    return shapes


def _annotate(dataset: Dataset, n_rows: int, file: h5py.File) -> None:
    schema = dataset.schema
    if dataset.sparse:
        shape = (n_rows, dataset.n_features)
        file["X"].attrs.update({"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": shape})
    if schema.zero_based is not None:
        file["X"].attrs["libsvm_zero_based"] = schema.zero_based
    file["X"].attrs[ORIGIN] = json.dumps({k: v for k, v in vars(schema).items() if k not in _IN_LAYOUT})
    if schema.feature_names:
        file.create_dataset("feature_names", data=schema.feature_names, dtype=h5py.string_dtype())
    for name, column in (("y", schema.target), ("sample_weight", schema.weights)):
        if name in file and column:
            file[name].attrs["column"] = column

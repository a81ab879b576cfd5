"""Writing a data set in the HDF5 layout that trains fastest: contiguous, aligned, uncompressed."""

import os
import re
from collections.abc import Callable
from typing import Any

import h5py
import numpy as np

from ..errors import DataError
from ..output import atomic_output
from ..resources import MB, Resources
from .chunk import Chunk
from .dataset import Dataset, Span
from .threads import in_order

Places = dict[str, tuple[int, np.dtype[Any]]]


def write_hdf5(
    dataset: Dataset,
    path: str | os.PathLike[str],
    resources: Resources,
    progress: Callable[[int], object] | None = None,
) -> int:
    """Write the rows, but for dropped ones, and return their number. `progress` gets each count of rows."""
    with atomic_output(path, dataset.files) as temporary:
        planned = dataset.n_rows, dataset.n_values
        written = _write(dataset, temporary, planned, resources, progress)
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

    try:
        places = _lay_out(dataset, path, *sizes)
    except RuntimeError as error:  # how h5py reports a write that fails on closing
        if not (found := re.search(r"errno = (\d+)", str(error))):
            raise
        raise OSError(int(found[1]), os.strerror(int(found[1]))) from None
    spans = dataset.spans(min(8 * MB, resources.chunk_bytes))
    n_rows = n_values = 0
    # Plain writes, since HDF5 cannot recover from a full disk.
    with open(path, "r+b") as file:
        for span, chunk in zip(spans, in_order(prepare, spans, resources.threads), strict=True):
            parts = {
                "X": (n_values, chunk.values),
                "X/data": (n_values, chunk.values),
                "X/indices": (n_values, chunk.indices),
                "X/indptr": (n_rows, None if chunk.indptr is None else chunk.indptr + n_values),
                "y": (n_rows, chunk.y),
                "sample_weight": (n_rows, chunk.row_weights() if "sample_weight" in places else None),
            }
            for name, (offset, dtype) in places.items():
                position, array = parts[name]
                file.seek(offset + position * dtype.itemsize)
                file.write(np.ascontiguousarray(array, dtype).ravel().data)
            n_rows, n_values = n_rows + chunk.n_rows, n_values + chunk.values.size
            dataset.release(span)
            if progress:
                progress(span.stop - span.start)
    return n_rows, n_values


def _lay_out(dataset: Dataset, path: str, n_rows: int, n_values: int) -> Places:
    """Create the file with room for the arrays, and return where each one starts."""
    sources = [source for source in dataset.sources if source.n_rows]
    dtype = np.result_type(*{source.read(0, 1).values.dtype for source in sources})
    shapes: dict[str, tuple[tuple[int, ...], Any]] = {"X": ((n_rows, dataset.n_features), dtype)}
    if dataset.sparse:
        shapes = {
            "X/data": ((n_values,), dtype),
            "X/indices": ((n_values,), np.int32),
            "X/indptr": ((n_rows + 1,), np.int64),
        }
    if dataset.has_target:
        shapes["y"] = (n_rows,), np.float64
    if any(source.has_weights for source in sources):
        shapes["sample_weight"] = (n_rows,), np.float64
    schema, places = dataset.schema, {}
    with h5py.File(path, "w", alignment_threshold=1024, alignment_interval=4096) as file:
        for name, (shape, kind) in shapes.items():
            layout = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
            layout.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
            array = file.create_dataset(name, shape, kind, dcpl=layout, fill_time="never")
            if array.size:
                places[name] = array.id.get_offset(), array.dtype
        if dataset.sparse:
            shape = (n_rows, dataset.n_features)
            file["X"].attrs.update(
                {"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": shape}
            )
        if schema.zero_based is not None:
            file["X"].attrs["libsvm_zero_based"] = schema.zero_based
        if schema.feature_names:
            file.create_dataset("feature_names", data=schema.feature_names, dtype=h5py.string_dtype())
        for name, column in (("y", schema.target), ("sample_weight", schema.weights)):
            if name in file and column:
                file[name].attrs["column"] = column
    return places

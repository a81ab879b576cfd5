"""How a dataset is stored, and whether all of it is there. HDF5 reads zeros in place of what is not."""

import math
import os

import h5py
import numpy as np

from ....errors import DataError, extra
from ....system.identity import WatchedFile
from .objects import declared_fill, label


def filters(dataset: h5py.Dataset) -> list[int]:
    """The codes of a dataset's filters, in the order of writing."""
    creation = dataset.id.get_create_plist()
    return [creation.get_filter(i)[0] for i in range(creation.get_nfilters())]


def layout(dataset: h5py.Dataset) -> str:
    """How a dataset is stored, in words."""
    words = (
        "virtual" if dataset.is_virtual else f"chunks of {dataset.chunks}" if dataset.chunks else "contiguous"
    )
    return ", ".join([words, *(_filter_name(dataset, i) for i in range(len(filters(dataset))))])


def _filter_name(dataset: h5py.Dataset, position: int) -> str:
    code, _, _, name = dataset.id.get_create_plist().get_filter(position)
    return str(name.decode(errors="replace").split(";")[0] or code)


def require_filters(dataset: h5py.Dataset) -> None:
    """Load the filters that a dataset needs, or name one that is absent."""
    for position, code in enumerate(filters(dataset)):
        if h5py.h5z.filter_avail(code):
            continue
        try:
            import hdf5plugin  # noqa: F401  (importing it registers its filters)

            remedy = "which is not available; write the file again with another, or with none"
        except ImportError:
            remedy = f"which may be in {extra('filters')}"
        if not h5py.h5z.filter_avail(code):
            raise DataError(
                f"{label(dataset)} needs the HDF5 filter {_filter_name(dataset, position)}, {remedy}"
            )


def raw_files(dataset: h5py.Dataset) -> list[WatchedFile]:
    """The files of a dataset with external storage, each checked to be long enough."""
    left, files = dataset.size * dataset.id.get_type().get_size(), []
    for name, offset, size in dataset.external or ():
        path = os.path.join(os.fsdecode(dataset.id.get_access_plist().get_efile_prefix()), name)
        if size := min(size, left):
            if not (os.path.isfile(path) and os.path.getsize(path) >= offset + size):
                raise DataError(f"{label(dataset)} is stored in {path}, which is missing or truncated")
            files.append(WatchedFile(path))
        left -= size
    return files


def require_written(dataset: h5py.Dataset, axis: int = 0, rows: range | None = None) -> None:
    """Refuse rows of which no part was ever written, unless the writer chose a fill value for them.

    Rows are counted along `axis`. By default all are checked.
    """
    if dataset.is_virtual or dataset.external or "MATLAB_class" in dataset.attrs:  # MATLAB pads with zeros
        return
    rows = rows or range(dataset.shape[axis])
    if dataset.chunks is None:
        step, written = dataset.shape[axis], np.array([dataset.id.get_storage_size() > 0])
    else:
        counts = [-(-size // step) for size, step in zip(dataset.shape, dataset.chunks, strict=True)]
        if dataset.id.get_num_chunks() == math.prod(counts):
            return
        step, written = dataset.chunks[axis], np.zeros(counts[axis], bool)
        dataset.id.chunk_iter(lambda chunk: written.put(chunk.chunk_offset[axis] // step, True))
    written[: rows.start // step] = written[-(-rows.stop // step) :] = True
    if written.all() or declared_fill(dataset) is not None:
        return
    first = int(written.argmin())
    start = first * step
    stop = min(rows.stop, (first + int(np.append(written[first:], True).argmax())) * step)
    raise DataError(
        f"{label(dataset)}: rows {start} to {stop - 1} (counting from 0) were never written. Finish or "
        "shorten the dataset; if zeros are meant, write them, or create it with fillvalue=0"
    )

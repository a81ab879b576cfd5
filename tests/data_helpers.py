"""Rows to store, and ways to read them back."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import scipy.sparse as sp
import zarr

from madr_stream.data import as_dataset, open_dataset
from madr_stream.system.resources import MB, Resources

SMALL = Resources(16 * MB, 2)


def rows(n=3000, d=7, seed=0):
    """Values that every type holds exactly, with zeros and an empty row."""
    rng = np.random.default_rng(seed)
    X = rng.integers(1, 100, (n, d)) * (rng.random((n, d)) < 0.6)
    X[n // 2] = 0
    return X.astype(float), rng.normal(size=n), rng.integers(1, 9, n) / 4


def dense(chunk):
    return chunk.matrix().toarray() if chunk.sparse else chunk.values


def read_all(dataset, max_bytes=1 << 20):
    chunks = list(dataset.chunks(max_bytes))
    for chunk in chunks:
        dataset.require_finite(chunk)
    y = np.concatenate([chunk.y for chunk in chunks]) if dataset.has_target else None
    return np.vstack([dense(c) for c in chunks]), y, np.concatenate([c.row_weights() for c in chunks])


def read(X, y=None, weights=None, **options):
    with as_dataset(X, y, weights, resources=SMALL, **options) as dataset:
        return read_all(dataset)


def write(path, file_options=None, options=None, **arrays):
    with h5py.File(path, "w", **file_options or {}) as file:
        for name, array in arrays.items():
            if sp.issparse(array):
                group = file.create_group(name)
                group.attrs.update({"encoding-type": f"{array.format}_matrix", "shape": array.shape})
                for part in ("data", "indices", "indptr"):
                    group.create_dataset(part, data=getattr(array, part), **options or {})
            else:
                file.create_dataset(name, data=array, **(options or {} if np.ndim(array) > 1 else {}))
    return path


def write_zarr(path, options=None, **arrays):
    """`options` are those of `create_array`, for the matrices."""
    options = dict(options or {})
    root = zarr.open_group(path, mode="w", zarr_format=options.pop("zarr_format", 3))
    for name, array in arrays.items():
        if sp.issparse(array):
            attributes = {"encoding-type": f"{array.format}_matrix", "shape": list(array.shape)}
            group = root.create_group(name, attributes=attributes)
            for part in ("data", "indices", "indptr"):
                group.create_array(part, data=getattr(array, part), **options)
        else:
            root.create_array(name, data=array, **(options if array.ndim > 1 else {}))
    return path


def zipped(folder):
    """As the zip command packs a folder: deflated, and under its name."""
    return Path(shutil.make_archive(str(folder), "zip", folder.parent, folder.name))


def read_file(path, schema=None, **options):
    with open_dataset(path, **options) as dataset:
        return read(dataset, schema=schema)

"""What every source promises, whatever holds its rows."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import anndata
import h5py
import hdf5plugin
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import zarr
from numpy.testing import assert_array_equal
from sklearn.datasets import dump_svmlight_file

from madr_stream.data import Span, as_dataset, open_dataset
from madr_stream.data.convert import write_hdf5
from tests.data_helpers import SMALL, dense, read_all, rows, write, write_zarr, zipped

X, Y, W = rows()
NAMES = [f"c{j}" for j in range(X.shape[1])]
FRAME = pd.DataFrame(X, columns=NAMES).astype({"c1": "i8", "c4": "f4"})
TABLE = FRAME.assign(w=W, price=Y)


def hdf5(matrix=X, file_options=None, **options):
    return lambda folder: (write(folder / "d.h5", file_options, options, X=matrix, y=Y, sample_weight=W),)


def arrays(matrix):
    return lambda _: (matrix, Y, W)


def memmap(matrix, mode="r"):
    def make(folder):
        np.save(folder / "X.npy", matrix)
        return np.load(folder / "X.npy", mmap_mode=mode), Y, W

    return make


def saved(name, save, beside=False, **options):
    def make(folder):
        save(folder / name)
        for role, vector in (("target", Y), ("weights", W)) if beside else ():
            np.save(options.setdefault(role, folder / f"{role}.npy"), vector)
        return (open_dataset(folder / name, **options),)

    return make


def h5py_datasets(folder):
    file = h5py.File(hdf5(chunks=(700, 3), compression="gzip")(folder)[0])
    return file["X"], file["y"], file["sample_weight"]


def matlab(matrix, **options):
    def save(path):
        with h5py.File(path, "w", userblock_size=512) as file:
            file["y"], file["sample_weight"] = Y[None], W[:, None]
            if sp.issparse(matrix):
                file["X/data"], file["X/ir"] = matrix.data, matrix.indices.astype("u8")
                file["X/jc"], file["X"].attrs["MATLAB_sparse"] = matrix.indptr.astype("u8"), len(X)
            else:
                file.create_dataset("X", data=matrix.T, **options)
            for item in file.values():
                item.attrs["MATLAB_class"] = np.bytes_("double")

    return saved("d.mat", save)


def linked(virtual):
    def make(folder):
        write(folder / "part.h5", values=X)
        with h5py.File(write(folder / "d.h5", y=Y, sample_weight=W), "a") as file:
            if virtual:
                layout = h5py.VirtualLayout(X.shape, X.dtype)
                layout[:] = h5py.VirtualSource("part.h5", "values", X.shape)
                file.create_virtual_dataset("X", layout)
            else:
                file["X"] = h5py.ExternalLink("part.h5", "values")
        return (folder / "d.h5",)

    return make


def store(matrix=X, **options):
    return lambda folder: (write_zarr(folder / "d.zarr", options, X=matrix, y=Y, sample_weight=W),)


def annotated(matrix, how):
    def make(folder):
        data = anndata.AnnData(matrix, {"y": Y, "w": W})
        if how == "zarr":
            data.write_zarr(folder / "d.zarr")
            data = folder / "d.zarr"
        elif how == "backed":
            data.write_h5ad(folder / "d.h5ad")
            data = anndata.read_h5ad(folder / "d.h5ad", backed="r")
        return (open_dataset(data, target="y", weights="w"),)

    return make


def several(folder):
    parts = {"a": (0, 1000, np.float32), "b": (1000, 1000, np.array), "c": (1000, 3000, sp.csr_array)}
    return (
        [
            write(folder / f"{name}.h5", X=kind(X[a:b]), y=Y[a:b], sample_weight=W[a:b])
            for name, (a, b, kind) in parts.items()
        ],
    )


def stream(_):
    def chunks():
        buffer = np.empty((500, X.shape[1]), np.float32)
        for start in range(0, len(X), 500):
            buffer[:] = X[start : start + 500]
            yield buffer[:0], Y[:0]
            kind = {1000: np.float64, 2000: sp.coo_array}.get(start, np.asarray)
            yield kind(buffer), Y[start : start + 500], W[start : start + 500]

    return (chunks,)


def libsvm(path):
    dump_svmlight_file(X, Y, str(path))
    pairs = [line.partition(" ")[2] for line in path.read_text().splitlines()]
    path.write_text(
        "".join(f"{y!r}:{w!r} {p}\n" for y, w, p in zip(Y.tolist(), W.tolist(), pairs, strict=True))
    )


def untidy():
    """Each entry split in two, unsorted, with 64-bit indices."""
    csr = sp.csr_array(X)
    order = np.concatenate([np.tile(np.arange(a, b)[::-1], 2) for a, b in pairwise(csr.indptr)])
    return sp.csr_array(
        (csr.data[order] / 2, csr.indices[order].astype("i8"), 2 * csr.indptr.astype("i8")), X.shape
    )


CASES = {
    "array": arrays(X),
    "by column": arrays(np.asfortranarray(X, "f4")),
    "strided": arrays(np.repeat(X, 2, axis=1)[:, ::2]),
    "integers": arrays(X.astype("u1")),
    "objects": arrays(X.astype(object)),
    "lists": lambda _: (X.tolist(), Y.tolist(), W.tolist()),
    "frame": lambda _: (FRAME, TABLE["price"], TABLE["w"]),
    "nullable frame": arrays(FRAME.astype({"c1": "Int64", "c2": object})),
    **{kind: arrays(sp.csr_array(X).asformat(kind)) for kind in ("csr", "csc", "coo", "lil", "bsr")},
    "untidy csr": arrays(untidy()),
    "memmap": memmap(X),
    "memmap by column": memmap(np.asfortranarray(X), "r+"),
    "h5py datasets": h5py_datasets,
    "stream": stream,
    "contiguous": hdf5(),
    "big-endian": hdf5(X.astype(">f4")),
    "float16": hdf5(X.astype("f2")),
    "user block": hdf5(file_options={"userblock_size": 512}),
    "more axes": hdf5(X[:, None, :], chunks=(999, 1, 4)),
    "gzip": hdf5(chunks=(333, 7), compression="gzip", shuffle=True, fletcher32=True),
    "one-column chunks": hdf5(chunks=(1700, 1), compression="gzip"),
    "tiny chunks": hdf5(chunks=(3, 2)),
    "bands beyond the cache": hdf5(chunks=(100_000, 2), maxshape=(None, 7), compression="gzip"),
    "zstd": hdf5(chunks=(512, 5), **hdf5plugin.Zstd()),
    "blosc": hdf5(chunks=(512, 5), **hdf5plugin.Blosc("lz4")),
    "lz4": hdf5(chunks=(512, 5), **hdf5plugin.LZ4()),
    "hdf5 csr": hdf5(sp.csr_array(X)),
    "hdf5 untidy csr": hdf5(untidy(), chunks=(1024,), compression="gzip", shuffle=True),
    "hdf5 csc": hdf5(sp.csc_array(X), compression="lzf"),
    "matlab": matlab(X),
    "matlab chunked": matlab(X, chunks=(3, 800), compression="gzip"),
    "matlab sparse": matlab(sp.csc_array(X)),
    "external link": linked(virtual=False),
    "virtual": linked(virtual=True),
    "compound": saved("d.h5", lambda path: write(path, t=TABLE.to_records(index=False)), weights="w"),
    "pandas fixed": saved("d.h5", lambda path: TABLE.to_hdf(path, key="t"), weights="w"),
    "pandas table": saved(
        "d.h5",
        lambda path: TABLE.to_hdf(path, key="t", format="table", data_columns=["c2"], complevel=1),
        weights="w",
    ),
    "zarr 3": store(chunks=(333, 5)),
    "zarr 2 by column": store(X.astype(">f4"), zarr_format=2, chunks=(700, 3), order="F"),
    "zarr shards": store(chunks=(250, 4), shards=(1000, 8)),
    "zarr bands beyond the cache": store(chunks=(100_000, 2)),
    "zarr csr": store(untidy(), chunks=(4096,)),
    "zarr zipped": lambda folder: (zipped(*store(chunks=(500, 7), shards=(1000, 7))(folder)),),
    "zarr objects": lambda folder: (zarr.open_group(*store(chunks=(999, 7))(folder)),),
    "anndata zarr csc": annotated(sp.csc_matrix(X), "zarr"),
    "anndata": annotated(X, "memory"),
    "anndata backed csr": annotated(sp.csr_matrix(X), "backed"),
    "npy": saved("d.npy", lambda path: np.save(path, X), beside=True),
    "npy records": saved("d.npy", lambda path: np.save(path, TABLE.to_records(index=False)), weights="w"),
    "npz": saved("d.npz", lambda path: np.savez(path, X=X, y=Y, sample_weight=W)),
    "npz csr": saved("d.npz", lambda path: sp.save_npz(path, sp.csr_matrix(X)), beside=True),
    "npz coo": saved("d.npz", lambda path: sp.save_npz(path, sp.coo_matrix(X), False), beside=True),
    "libsvm": saved("d.svm", libsvm),
    "csv": saved("d.csv", lambda path: TABLE.to_csv(path, index=False), weights="w"),
    "parquet": saved("d.parquet", TABLE.to_parquet, weights="w"),
    "several files": several,
}


def check_chunk(chunk, span):
    assert (chunk.start, chunk.n_rows, chunk.n_features) == (span.start, span.stop - span.start, X.shape[1])
    assert chunk.values.dtype in (np.float32, np.float64)
    assert chunk.y.dtype == chunk.weights.dtype == np.float64
    for array in (chunk.values, chunk.indices, chunk.indptr, chunk.y, chunk.weights):
        assert array is None or (array.flags.c_contiguous and array.flags.aligned)
    if chunk.sparse:
        assert chunk.indptr.dtype == np.int64 and chunk.indices.dtype in (np.int32, np.int64)
        assert (chunk.indptr[0], chunk.indptr[-1]) == (0, len(chunk.values))
        assert len(chunk.values) == np.count_nonzero(X[slice(*span)])
    for found, expected in ((dense(chunk), X), (chunk.y, Y), (chunk.weights, W)):
        assert np.array_equal(found, expected[slice(*span)])


@pytest.mark.parametrize("case", CASES)
def test_every_source_keeps_the_contract(case, tmp_path):
    with as_dataset(*CASES[case](tmp_path), resources=SMALL) as dataset:
        assert (dataset.n_rows, dataset.n_features) == X.shape
        assert dataset.has_target and dataset.has_weights
        spans = dataset.spans(20_000, 400)
        assert spans == dataset.spans(20_000, 400)
        assert [span.start for span in spans] + [len(X)] == [0] + [span.stop for span in spans]

        def visit(span):
            dataset.prefetch(span)
            chunk = dataset.read(span)
            dataset.release(span)
            check_chunk(chunk, span)
            assert chunk.nbytes <= 20_000 and 0 < chunk.n_rows <= 400
            return chunk.nbytes

        for _ in range(2):
            with ThreadPoolExecutor(3) as pool:
                total = sum(
                    pool.map(visit, [spans[i] for i in np.random.default_rng(0).permutation(len(spans))])
                )
            assert 0.5 * total < dataset.nbytes < 2.1 * total
            for span in (Span(1001, 2999), Span(1500, 1501), Span(2999, 3000)):
                check_chunk(dataset.read(span), span)
            dataset.reuse()
        write_hdf5(dataset, tmp_path / "converted.h5", SMALL)
        names = dataset.schema.feature_names
    with open_dataset(tmp_path / "converted.h5") as converted:
        for found, expected in zip(read_all(converted), (X, Y, W), strict=True):
            assert_array_equal(found, expected)
        assert converted.schema.feature_names == names
        assert converted.describe()["read"] == "memory-mapped" and not converted.describe()["convert_helps"]

"""Zarr against the zarr library and against HDF5, and URLs against a plain download."""

import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from urllib.request import urlopen

import h5py
import hdf5plugin
import numpy as np
import scipy.sparse as sp
import zarr

from madr_stream import MADRRegressor, open_dataset

from . import workloads
from .harness import MADR_STREAM, command, duration, header, row, seconds, versus

ROWS = 500_000
# A distant object store, as a client sees it.
LATENCY, BYTES_A_SECOND = 0.03, 80e6


def run(scratch, real=None):
    X, y = workloads.tall(ROWS, 90, seed=0)
    stores(scratch, X, y)
    urls(scratch, X, y)


def read(path):
    with open_dataset(path) as dataset:
        for _ in dataset.chunks(threads=dataset.resources.threads):
            pass


def fit(*data):
    MADRRegressor(random_state=0).fit(*data)


def load(path):
    """With the zarr library."""
    root = zarr.open_group(path, mode="r")
    if isinstance(X := root["X"], zarr.Array):
        return X[:], root["y"][:]
    return sp.csr_array(tuple(X[part][:] for part in ("data", "indices", "indptr")), X.attrs["shape"]), root[
        "y"
    ][:]


def write_both(path, X, y, format=3, **options):
    """A Zarr store, and an HDF5 file with the same chunks and compressor."""
    root = zarr.open_group(path, mode="w", zarr_format=format)
    arrays = (
        {f"X/{part}": getattr(X, part) for part in ("data", "indices", "indptr")}
        if sp.issparse(X)
        else {"X": X}
    )
    compression = hdf5plugin.Zstd(0) if format == 3 else hdf5plugin.Blosc("lz4")
    with h5py.File(path.with_suffix(".h5"), "w") as file:
        for name, values in (arrays | {"y": y}).items():
            array = root.create_array(name, data=values, **(options if name == "X" else {}))
            file.create_dataset(name, data=values, chunks=array.chunks, **compression)
        for group in (root["X"], file["X"]) if sp.issparse(X) else ():
            group.attrs.update({"encoding-type": "csr_matrix", "shape": list(X.shape)})
    return path


def stores(scratch, X, y):
    header(
        "store",
        "reading",
        "with zarr",
        "ratio",
        "our HDF5",
        "fitting",
        "zarr, then fitting",
        "`train`",
        "peak",
    )
    width = X.shape[1]
    cases = {
        "Zarr 3, default chunks": (X, {}),
        "Zarr 2, Blosc, 10,000 rows": (X, {"format": 2, "chunks": (10_000, width)}),
        "Zarr 3, shards of 250-row chunks": (X, {"chunks": (250, width), "shards": (50_000, width)}),
        "Zarr 3, CSR": (sp.csr_array(np.where(X > 1, X, 0)), {}),
    }
    for name, (matrix, options) in cases.items():
        path = write_both(scratch / "rows.zarr", matrix, y, **options)
        time_of = partial(seconds, repeats=3, patience=1.5)
        reading = versus(time_of(partial(read, path)), time_of(partial(load, path)))
        others = partial(read, path.with_suffix(".h5")), partial(fit, path), lambda: fit(*load(path))  # noqa: B023
        took, peak = command(
            *MADR_STREAM, "train", path, "-o", scratch / "m.madr", "--memory", "64MB", repeats=1
        )
        row(name, *reading, *(duration(time_of(each)) for each in others), duration(took), f"{peak:.0f} MB")


def urls(scratch, X, y):
    workloads.write_hdf5(scratch / "plain.h5", X, y)
    store = write_both(scratch / "rows.zarr", X, y, 2, chunks=(10_000, X.shape[1]))
    header("server", "input", "fitting from the URL", "downloading, then fitting", "ratio", "from the disk")
    for server, pace in {"loopback": (0, 0), "distant": (LATENCY, BYTES_A_SECOND)}.items():
        with serving(scratch, *pace) as url:

            def download():
                with urlopen(f"{url}/plain.h5") as reply, open(scratch / "copy.h5", "wb") as file:  # noqa: B023
                    shutil.copyfileobj(reply, file, 1 << 20)
                fit(scratch / "copy.h5")

            peers = {"plain.h5": download, store.name: lambda: fit(*load(f"{url}/{store.name}"))}  # noqa: B023
            for name, peer in peers.items():
                ours, theirs, local = (
                    seconds(each, 3, 1.5)
                    for each in (partial(fit, f"{url}/{name}"), peer, partial(fit, scratch / name))
                )
                row(server, name, *versus(ours, theirs), duration(local))


@contextmanager
def serving(folder, latency, rate):
    words = [sys.executable, "-m", "benchmarks.stores", *map(str, (folder, latency, rate))]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        yield server.stdout.readline().strip()


def serve(folder, latency, rate):
    """Until standard input ends. Each reply waits for `latency`, and for its bytes at `rate`."""
    from tests.servers import web_server

    with web_server(folder) as server:
        server.pause = lambda size: time.sleep(latency + (size / rate if rate else 0))
        print(server.url, flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    serve(sys.argv[1], *map(float, sys.argv[2:]))

"""Fits from Python, on the same rows in every layout and format, and with other settings."""

from functools import partial

import numpy as np

from madr_stream import PINSVR, TPISVR, MADRRegressor, TwinSVR

from .. import peers, usual, workloads
from ..harness import duration, evict, header, row, versus
from . import floors, seconds


def run(scratch, real=None):
    header("input", "ours", "one SGD epoch", "ratio", "floors", "loading, then the epoch", "ratio")
    X, y = workloads.tall(1_000_000, 50, seed=5)
    arrays(X, y)
    files(scratch, X, y)
    epoch = seconds(partial(peers.sgd, X, y))
    settings = [{"C": 100}, {"tol": 1e-7}, {"lambda1": 0, "lambda2": 0}]
    for model in [*(MADRRegressor(**each) for each in settings), TwinSVR(), TPISVR(), PINSVR()]:
        case(f"… `{model}`", model, (X, y), X, epoch)


def case(name, model, data, X, epoch, loading=None, before=lambda: None):
    ours = seconds(partial(model.fit, *data), before=before)
    loaded = ("", "") if loading is None else (duration(loading + epoch), f"{(loading + epoch) / ours:.1f}×")
    row(name + ", not converged" * (not model.converged_), *versus(ours, epoch), floors(ours, X), *loaded)


def arrays(X, y):
    def fit(name, X, y, weights=None):
        epoch = seconds(partial(peers.sgd, X, y, weights=weights))
        case(name, MADRRegressor(), (X, y, weights), X, epoch)

    order, frame = np.argsort(y), workloads.frame(X)
    fit("dense 1,000,000 × 50", X, y)
    fit("… float64", X.astype(float), y)
    fit("… int32", (10 * X).astype(np.int32), y)
    fit("… Fortran order", np.asfortranarray(X), y)
    fit("… data frame", frame, y)
    types = dict(zip(frame, [float, float, float, np.int64, np.int8] * 10, strict=True))
    fit("… data frame of floats and integers", (10 * frame).astype(types), y)
    fit("… weights", X, y, np.random.default_rng(0).exponential(size=len(y)))
    fit("… sorted by target", X[order], y[order])
    fit("… a timestamp column", np.column_stack([X, 1.7e12 + np.arange(len(y))]), y)


def files(scratch, X, y):
    def fit(name, path, memory="1GB", before=lambda: None):
        loading = seconds(partial(usual.load, path), before=before)
        case(name, MADRRegressor(memory=memory), (path,), X, epoch, loading, before)

    epoch, plain = seconds(partial(peers.sgd, X, y)), workloads.write(scratch / "plain.h5", X, y)
    fit("… HDF5", plain)
    fit("… HDF5, not in the page cache", plain, before=partial(evict, plain))
    fit("… HDF5, memory=32MB", plain, memory="32MB")
    workloads.write_hdf5(scratch / "gzip.h5", X, y, compression="gzip", compression_opts=1)
    fit("… HDF5, gzip", scratch / "gzip.h5")
    fit("… Parquet", workloads.write(scratch / "table.parquet", X, y))
    fit("… CSV", workloads.write(scratch / "table.csv", X, y))

"""Every feature on inputs that nothing was tuned to, beside the fastest peer and the floor for one pass."""

from functools import partial

import numpy as np
import pandas as pd
import scipy.sparse as sp
from sklearn.linear_model import Ridge

from madr_stream import PINSVR, TPISVR, MADRRegressor, TwinSVR

from . import peers, workloads
from .harness import MADR_STREAM, command, duration, evict, header, row, seconds, versus
from .real_data import large_sets

DENSE_SHAPES = [
    (1_000, 33), (10_000, 33), (100_000, 4), (100_000, 33), (100_000, 200), (100_000, 700), (100_000, 1_000),
    (500_000, 700), (2_000_000, 33), (50_000_000, 4), (20_000, 5_000),
]  # fmt: skip
SPARSE_SHAPES = [(1_000_000, 50_000, 3), (300_000, 300, 20), (100_000, 2_000_000, 60), (20_000, 100_000, 600)]


def run(scratch, real=None):
    header("input", "ours", "peer", "ratio", "passes", "floors", "peer is")
    dense_shapes()
    sparse_shapes()
    layouts_and_settings(scratch)
    if real:
        real_sets(real)
    predictions()
    commands(scratch)


def fit_case(name, X, y, weights=None, source=None, model=None, before=lambda: None):
    model = model or MADRRegressor()

    fit = partial(model.fit, X, y, weights) if source is None else partial(model.fit, source)
    ours, peer = seconds(fit, before=before), seconds(partial(peers.sgd_epoch, X, y, weights))
    passes = f"{model.n_passes_}{'' if model.converged_ else ', not converged'}"
    row(name, *versus(ours, peer), passes, f"{ours / peers.floor(X):.0f}", "one SGD epoch")


def dense_shapes():
    for n, d in DENSE_SHAPES:
        fit_case(f"dense {n:,} × {d:,}", *workloads.tall(n, d, seed=n % 97 + d))


def sparse_shapes():
    for n, d, draws in SPARSE_SHAPES:
        X, y = workloads.wide(n, d, draws, seed=draws)
        sparse_case(f"sparse {n:,} × {d:,}, {X.nnz / n:.0f} a row", X, y)


def sparse_case(name, X, y):
    """One epoch of SGD is nowhere near the optimum here, so the peer is LinearSVR."""
    model = MADRRegressor(**peers.SVR, tol=1e-3)
    ours = seconds(partial(model.fit, X, y))
    epochs = peers.linear_svr_epochs(X, y, MADRRegressor(**peers.SVR, tol=1e-5).fit(X, y).objective_, 1e-3)
    peer = seconds(partial(peers.linear_svr, X, y, epochs))
    row(name, *versus(ours, peer), model.n_passes_, f"{ours / peers.floor(X):.0f}", "LinearSVR, to 1e-3")


def real_sets(folder):
    for name, X, y in large_sets(folder):
        if sp.issparse(X):
            X.indices, X.indptr = X.indices.astype(np.int32), X.indptr.astype(np.int32)  # as LinearSVR needs
            sparse_case(name, X, (y - y.mean()) / y.std())
        else:
            fit_case(name, X, y)


def layouts_and_settings(scratch):
    X, y = workloads.tall(1_000_000, 50, seed=5)
    order, path, packed = np.argsort(y), scratch / "plain.h5", scratch / "gzip.h5"
    workloads.write_hdf5(path, X, y)
    workloads.write_hdf5(packed, X, y, compression="gzip", compression_opts=1)
    fit_case("dense 1,000,000 × 50", X, y)
    fit_case("… float64", X.astype(float), y)
    fit_case("… Fortran order", np.asfortranarray(X), y)
    fit_case("… data frame", pd.DataFrame({f"x{j}": column for j, column in enumerate(X.T)}), y)
    fit_case("… weights", X, y, np.random.default_rng(0).exponential(size=len(y)))
    fit_case("… sorted by target", X[order], y[order])
    fit_case("… a timestamp column", np.column_stack([X, 1.7e12 + np.arange(len(y))]), y)
    fit_case("… HDF5", X, y, source=path)
    fit_case("… HDF5, not in the page cache", X, y, source=path, before=partial(evict, path))
    fit_case("… HDF5, gzip", X, y, source=packed)
    fit_case("… HDF5, memory=32MB", X, y, source=path, model=MADRRegressor(memory="32MB"))
    settings = [{"C": 100}, {"tol": 1e-7}, {"lambda1": 0, "lambda2": 0}, {"coverage": 0.9}]
    for model in [*(MADRRegressor(**each) for each in settings), TwinSVR(), TPISVR(), PINSVR()]:
        fit_case(f"… `{model}`", X, y, model=model)


def predictions():
    X, y = workloads.tall(1_000_000, 50, seed=6)
    model, ridge = MADRRegressor().fit(X, y), Ridge().fit(X[:10_000], y[:10_000])
    for name, rows in (("1,000,000 × 50", X), ("one row", X[:1])):
        ours, peer = (seconds(partial(each.predict, rows), repeats=21) for each in (model, ridge))
        floors = f"{ours / peers.floor(rows):.1f}" if len(rows) > 1 else ""
        row(f"predict {name}", *versus(ours, peer), 1, floors, "Ridge.predict")


def commands(scratch):
    """Each command on a file, and on one ten times as long, in the same memory."""
    header("command, `--memory 128MB`", "400,000 rows", "4,000,000 rows", "growth", "peak")
    small, large, model = scratch / "small.h5", scratch / "large.h5", scratch / "sweep.madr"
    for path, n in ((small, 400_000), (large, 4_000_000)):
        workloads.write_hdf5(path, *workloads.tall(n, 33, seed=7))
    lines = {
        "train --kernel rbf --n-components 200": ["-o", model],
        "tune": ["-o", model],
        "train --coverage 0.9": ["-o", model],
        "predict": ["-o", scratch / "out.txt"],
        "predict --interval": ["-o", scratch / "out.csv"],
        "evaluate": [],
        "convert": ["-o", scratch / "out.h5"],
    }
    for line, rest in lines.items():
        name, *options = line.split()
        start = [*MADR_STREAM, name, *([model] if name in ("predict", "evaluate") else [])]
        (short, _), (long, peak) = (
            command(*start, path, *options, *rest, "--memory", "128MB", repeats=1) for path in (small, large)
        )
        row(f"`{line}`", duration(short), duration(long), f"{long / short:.1f}×", f"{peak:.0f} MB")

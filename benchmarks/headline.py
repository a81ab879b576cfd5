"""The speed targets, each beside its peer."""

import io
import sys
import warnings
from contextlib import redirect_stdout
from functools import partial

from sklearn.svm import NuSVR

from madr_stream import PINSVR, TPISVR, MADRRegressor, TwinSVR
from madr_stream.cli import main

from . import peers, reads, workloads
from .harness import MADR_STREAM, command, duration, header, row, seconds, versus
from .real_data import find, rmse, unpacked


def run(scratch, real=None):
    header("work", "ours", "peer", "ratio", "our accuracy", "the peer, and its accuracy")
    tall(scratch)
    wide(scratch)
    text(scratch, real)
    kernel()
    small_kernels()
    start_up(scratch)


def tall(scratch, **shape):
    X, y = workloads.tall(**shape)
    path = scratch / "tall.h5"
    workloads.write_hdf5(path, X, y)
    optimum = MADRRegressor(**peers.SVR, tol=1e-8).fit(path).objective_

    def excess(model):
        return f"excess {peers.excess(model, X, y, optimum):.0e}"

    peer, floor = seconds(partial(peers.sgd, X, y), patience=5), peers.floor(X)
    about_peer = f"one epoch of averaged SGD in memory, {excess(peers.sgd(X, y))}"
    fits = {
        "one ASGD pass": MADRRegressor(**peers.SVR, solver="asgd", max_passes=1),
        "certified ε-SVR": MADRRegressor(**peers.SVR),
        "certified, default settings": MADRRegressor(),
    }
    for name, model in fits.items():
        ours = seconds(partial(model.fit, path))
        accuracy = excess(model) if model.duality_gap_ is None else f"gap {model.duality_gap_:.0e}"
        passes = reads.count(partial(model.fit, path)) / len(y)
        accuracy += f"; {passes:.2g} reads, each {ours / passes / floor:.1f} floors"
        row(f"`tall` from HDF5, {name}", *versus(ours, peer), accuracy, about_peer)
    for kind in (TwinSVR, TPISVR, PINSVR):
        twin = seconds(partial(kind().fit, path))
        row(
            f"… `{kind.__name__}`",
            duration(twin),
            duration(ours),
            f"{twin / ours:.1f}× as long",
            "",
            "our default fit",
        )
    ours, peer = (seconds(partial(fit, X, y), repeats=9) for fit in (model.fit, peers.normal_equations))
    about = f"gap {model.duality_gap_:.0e}", "the normal equations in float32 NumPy, by blocks"
    row("`tall` in memory, default settings", *versus(ours, peer), *about)


def wide(scratch, **shape):
    X, y = workloads.wide(**shape)
    path = scratch / "wide.h5"
    workloads.write_hdf5(path, X, y)
    optimum = MADRRegressor(**peers.SVR, tol=1e-6).fit(path).objective_
    epochs, _ = peers.fewest_epochs(peers.linear_svr, X, y, optimum, 1e-3)
    peer = seconds(partial(peers.linear_svr, X, y, epochs))
    fits = {
        "ε-SVR certified to 1e-3": MADRRegressor(**peers.SVR, tol=1e-3),
        "default settings": MADRRegressor(),
    }
    for name, model in fits.items():
        ours = seconds(partial(model.fit, path))
        accuracy = f"gap {model.duality_gap_:.0e}; {model.n_passes_ + 1} passes"
        row(f"`wide` from HDF5, {name}", *versus(ours, peer), accuracy, f"LinearSVR, {epochs} epochs to 1e-3")


def text(scratch, real):
    import xgboost

    files = {"200,000 rows of `wide`": scratch / "wide.svm"}
    workloads.write_libsvm(scratch / "wide.svm", *workloads.wide(200_000))
    for name, packed in find(real).items():
        if packed.name.endswith(".svm.gz"):
            files[name] = unpacked(packed, scratch)

    output = scratch / "converted.h5"

    def convert(path):
        with redirect_stdout(io.StringIO()):
            assert main(["convert", str(path), "-o", str(output)]) == 0

    for name, path in files.items():
        ours = seconds(partial(convert, path), repeats=9, before=partial(output.unlink, missing_ok=True))
        with warnings.catch_warnings(action="ignore"):
            peer = seconds(partial(xgboost.DMatrix, f"{path}?format=libsvm"), repeats=9)
        speed = f"{path.stat().st_size / ours / 1e6:,.0f} MB/s"
        row(f"`convert` of LIBSVM text, {name}", *versus(ours, peer), speed, "XGBoost's loader")
        ours, our_peak = command(*MADR_STREAM, "train", path, "-o", scratch / "text.madr", *peers.SVR_OPTIONS)
        peer, peak = command(*peers.LIBLINEAR_TRAIN, path, scratch / "liblinear.model")
        about = f"gap under 1e-3; {our_peak:.0f} MB", f"`liblinear-train`; {peak:.0f} MB"
        row(f"LIBSVM text to model, whole process, {name}", *versus(ours, peer), *about)


def kernel():
    (X, y), (held, held_y) = workloads.curved(), workloads.curved(200_000, seed=1)
    # The error moves by a percent with the draw of the landmarks, so each side gets three.
    models, pipelines, seeds = [], [], range(3)
    ours = min(seconds(partial(fit_kernel, models, X, y, seed), repeats=1) for seed in seeds)
    peer = min(seconds(partial(fit_peer, pipelines, X, y, seed), repeats=1) for seed in seeds)
    errors = [
        ", ".join(f"{rmse(each.predict(held), held_y):.4f}" for each in side) for side in (models, pipelines)
    ]
    row(
        "`curved`, 1,000 landmarks",
        *versus(ours, peer),
        f"RMSE {errors[0]}",
        f"Nystroem + Ridge, RMSE {errors[1]}",
    )
    ours, peer = (seconds(partial(side[0].predict, held)) for side in (models, pipelines))
    row("… predicting 200,000 rows", *versus(ours, peer), "", "Nystroem + Ridge")


def fit_kernel(models, X, y, seed):
    models.append(MADRRegressor(kernel="rbf", gamma="scale", random_state=seed).fit(X, y))


def fit_peer(pipelines, X, y, seed):
    pipelines.append(peers.nystroem_ridge(X, y, seed))


def small_kernels():
    for n in (200, 500, 1000, 2000, 5000):
        X, y = workloads.curved(n, 8, seed=n)
        model = MADRRegressor(C=1, kernel="rbf", gamma="scale")  # as the peer has
        ours, peer = (seconds(partial(each.fit, X, y), repeats=9, patience=1) for each in (model, NuSVR()))
        row(f"RBF fit with C=1 of {n:,} rows", *versus(ours, peer), f"gap {model.duality_gap_:.0e}", "NuSVR")


def start_up(scratch):
    workloads.write_hdf5(scratch / "small.h5", *workloads.tall(1000, 20))
    ours, _ = command(*MADR_STREAM, "train", scratch / "small.h5", "-o", scratch / "small.madr", repeats=9)
    peer, _ = command(sys.executable, "-c", "import numpy, scipy.linalg, h5py", repeats=9)
    cells = duration(ours), duration(peer), f"{ours / peer:.2f}× as long"
    row("`train` on 1,000 rows, whole process", *cells, "", "importing NumPy, SciPy and h5py")

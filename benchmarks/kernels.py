"""Learned metrics and many landmarks, beside LightGBM and Falkon: python -m benchmarks.kernels [FOLDER]"""

import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from lightgbm import LGBMRegressor

from madr_stream import MADRRegressor, load_model

from . import workloads
from .falkon import Falkon
from .harness import MADR_STREAM, command, duration, header, row, seconds, timed, versus
from .real_data import main, rmse, sets

SETS = ("kin40k", "casp", "pol", "elevators", "Cadata", "CPUsmall", "Bike")
KINDS = {
    'RBF, `"scale"`': {"kernel": "rbf", "gamma": "scale"},
    "RBF": {"kernel": "rbf"},
    "Matérn": {"kernel": "matern"},
    "RBF, full": {"kernel": "rbf", "gamma": "learn-full"},
    "Matérn, full": {"kernel": "matern", "gamma": "learn-full"},
}
SETTLED = 1.002  # Falkon stops once its held-out RMSE is within this factor of its limit


def split(X, y):
    held = np.random.default_rng(5).random(len(y)) < 0.2
    return (X[~held], y[~held]), (X[held], y[held])


def error(model, train, held):
    return rmse(model.predict(held[0]), held[1]) / train[1].std()


def accuracy(folder):
    header("set", *KINDS, "LightGBM", "Matérn's time")
    for name, X, y in sets(folder, SETS):
        train, held = split(X, y)
        fits = [timed(partial(MADRRegressor(**each).fit, *train)) for each in KINDS.values()]
        models = [*(model for _, model in fits), LGBMRegressor(verbose=-1).fit(*train)]
        row(name, *(f"{error(each, train, held):.3f}" for each in models), duration(fits[2][0]))


def tails(folder):
    """Arrival delay in minutes. The first eight columns are numbers, the sixth being the departure delay."""
    header("nycflights13", "linear", "RBF", "Matérn")
    for _, X, y in sets(folder, ["nycflights13"]):
        for label, width in (("numeric columns", 8), ("with indicators", X.shape[1])):
            train, (X_new, y_new) = split(X[:, :width], y)
            late = X_new[:, 5] > np.quantile(X[:, 5], 0.99)
            models = [MADRRegressor(kernel=each).fit(*train) for each in ("linear", "rbf", "matern")]
            for part, rows in (("all", slice(None)), ("the latest 1%", late)):
                row(f"{label}, {part}", *(rmse(each.predict(X_new[rows]), y_new[rows]) for each in models))


def learning(folder):
    header("`curved`", "learned", "that metric given", '`gamma="scale"`', "RMSE", 'with `"scale"`')
    train, held = split(*workloads.curved(625_000))
    for kernel in ("rbf", "matern"):
        learned = MADRRegressor(kernel=kernel).fit(*train)
        models = (
            learned,
            MADRRegressor(kernel=kernel, gamma=learned.gamma_),
            MADRRegressor(kernel=kernel, gamma="scale"),
        )
        times = [duration(seconds(partial(each.fit, *train), repeats=3, patience=2)) for each in models]
        row(kernel, *times, *(error(each, train, held) for each in models[::2]))


def falkon(folder, count=6000):
    """Both get the metric and the strength. Scoring Falkon's iterates is not timed."""
    header("gamma", "loss", "landmarks kept", "passes", "ours", "Falkon", "ratio", "our RMSE", "Falkon's")
    train, held = split(*workloads.curved(250_000))
    held, learned = (held[0][:20_000], held[1][:20_000]), MADRRegressor(kernel="rbf").fit(*train)
    for name, gamma, strength in (("1/16", 1 / 16, 1.0), ("learned", learned.gamma_, 2 * learned.lambda2_)):
        start = time.perf_counter()
        peer = Falkon(*train, gamma, count, 1 / (3 * strength))
        steps = [
            (time.perf_counter() - start, coef) for _, coef in zip(range(18), peer.iterations(), strict=False)
        ]
        errors = np.array([rmse(peer.predict(held[0], coef), held[1]) for _, coef in steps])
        settled = int(np.argmax(errors <= SETTLED * errors.min()))
        for loss, C in (("default mix", strength), ("squares", 0)):
            terms = {"C": C, "lambda1": strength / 2, "lambda2": strength / 2}
            ours, model = timed(
                partial(MADRRegressor(kernel="rbf", gamma=gamma, n_components=count, **terms).fit, *train)
            )
            facts = f"{model.model_.features.kernel.landmarks.n_rows:,}", model.n_passes_
            row(
                name,
                loss,
                *facts,
                *versus(ours, steps[settled][0]),
                rmse(model.predict(held[0]), held[1]),
                errors[settled],
            )


def landmarks(folder):
    header("casp, Matérn 0.5", "`memory`", "peak MB", "time", "passes", "RMSE")
    for _, X, y in sets(folder, ["casp"]):
        train, held = split(X, y)
        with tempfile.TemporaryDirectory() as scratch:
            data, path = Path(scratch, "data.h5"), Path(scratch, "model.madr")
            workloads.write_hdf5(data, *train)
            for count, memory in ((9000, "1GB"), (16_000, "3GB"), (20_000, "5GB")):
                options = (
                    "--kernel",
                    "matern",
                    "--smoothness",
                    0.5,
                    "--n-components",
                    count,
                    "--memory",
                    memory,
                )
                elapsed, peak = command(*MADR_STREAM, "train", data, "-o", path, *options, repeats=1)
                model = load_model(path)
                assert model.converged_
                row(
                    f"{count:,} landmarks",
                    memory,
                    f"{peak:,.0f}",
                    duration(elapsed),
                    model.n_passes_,
                    error(model, train, held),
                )


if __name__ == "__main__":
    main([accuracy, tails, learning, falkon, landmarks], __doc__)

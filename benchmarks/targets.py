"""Many targets in one fit: beside ridge regression, beside a loop of our own fits, and in little memory.

The peers try 13 penalties. The loop is timed on a few targets, which are already copied out.
"""

from functools import partial

import h5py
import numpy as np
from sklearn.linear_model import RidgeCV
from sklearn.metrics import r2_score

from madr_stream import MADRRegressor, load_model

from . import workloads
from .harness import MADR_STREAM, command, duration, header, row, seconds, versus

PENALTIES = np.logspace(0, 6, 13)
TIMED_FITS = 5


def voxels(n_rows=4400, n_features=384, n_targets=2000, seed=0):
    """Embeddings with a falling spectrum, and targets from nearly pure noise to mostly signal."""
    rng = np.random.default_rng(seed)
    rotation, _ = np.linalg.qr(rng.normal(size=(n_features, n_features)))
    X = rng.normal(size=(n_rows, n_features)) * np.arange(1, n_features + 1) ** -0.5 @ rotation
    X /= X.std(axis=0)
    signal = X @ rng.normal(size=(n_features, n_targets))
    signal *= 10 ** rng.uniform(-1.3, 0.3, n_targets) / signal.std(axis=0)
    return X, signal + rng.normal(size=signal.shape)


def tall_targets(n_rows, n_features, n_targets, seed=0):
    """The rows of `tall`, and targets with its kind of noise, each at a level of its own."""
    rng, (X, _) = np.random.default_rng(seed + 1), workloads.tall(n_rows, n_features, seed)
    truth, levels = rng.normal(size=(n_features, n_targets)) / n_features**0.5, rng.uniform(0.3, 3, n_targets)
    Y = np.empty((n_rows, n_targets))
    for start in range(0, n_rows, 20_000):
        block = X[start : start + 20_000]
        noise = rng.standard_t(4, (len(block), n_targets)) + 0.5 * rng.exponential(
            size=(len(block), n_targets)
        )
        Y[start : start + 20_000] = block @ truth + levels * (0.3 + 0.2 * np.abs(block[:, :1])) * noise
    return X, Y


def run(scratch, real=None):
    beside_ridge()
    beside_a_loop()
    in_little_memory(scratch)


def beside_ridge():
    from himalaya import ridge

    header("peer", "ours", "its time", "ratio", "our mean R²", "its")
    X, Y = voxels()
    train, test = (X[:3400], Y[:3400]), (X[3400:], Y[3400:])
    model = MADRRegressor(C=0, strength="auto")
    ours = seconds(partial(model.fit, *train), repeats=7)
    peers = {
        "`RidgeCV(alpha_per_target=True)`": RidgeCV(PENALTIES, alpha_per_target=True),
        "himalaya's `RidgeCV`, 5 folds": ridge.RidgeCV(PENALTIES, fit_intercept=True),
        "the same, 2 folds": ridge.RidgeCV(PENALTIES, fit_intercept=True, cv=2),
    }
    for name, peer in peers.items():
        time = seconds(partial(peer.fit, *train), repeats=3, patience=2)
        row(name, *versus(ours, time), model.score(*test), r2_score(test[1], peer.predict(test[0])))


def beside_a_loop():
    header("default fit", "together", "one by one", "ratio", "passes")
    X, Y = tall_targets(1_000_000, 100, 100)
    model, columns = MADRRegressor(), np.ascontiguousarray(Y[:, :TIMED_FITS].T)
    ours = seconds(partial(model.fit, X, Y), repeats=3)
    each = np.mean([seconds(partial(MADRRegressor().fit, X, y), repeats=3) for y in columns])
    row("100 targets on a million rows × 100", *versus(ours, each * Y.shape[1]), model.n_passes_)


def in_little_memory(scratch, n_parts=10):
    """Each part has the same features, and other targets."""
    header("a million rows × 200, 500 targets, `--memory 256MB`", "time", "peak")
    path, model, (X, Y) = scratch / "targets.h5", scratch / "targets.madr", tall_targets(100_000, 200, 501)
    with h5py.File(path, "w") as file:
        file.create_dataset("X", (n_parts * len(X), 200), "f4")
        file.create_dataset("y", (n_parts * len(X), 500), "f4")
        for part in range(n_parts):
            rows = slice(part * len(X), (part + 1) * len(X))
            file["X"][rows], file["y"][rows] = X, Y[:, :500] + 0.1 * np.roll(Y[:, 1:], part + 1, axis=0)
    for words in (
        ["train", path, "-o", model],
        ["evaluate", model, path],
        ["predict", model, path, "-o", scratch / "predictions.npy"],
    ):
        time, peak = command(*MADR_STREAM, *words, "--memory", "256MB", repeats=1)
        row(f"`{words[0]}`", duration(time), f"{peak:.0f} MB")
    assert load_model(model).converged_

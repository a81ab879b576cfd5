"""Linear models, splines, kernels and `kernel="auto"` beside LightGBM: errors, times and memory."""

import inspect
import sys
import warnings

import numpy as np
import pandas as pd

from madr_stream import MADRRegressor, load_model

from . import kernels, real_data, tables, workloads
from .harness import MADR_STREAM, command, duration, header, row, timed

SHOWN = "linear", "spline", "matern", "auto"
ALL_KINDS = [
    {"kernel": "linear"},
    {"kernel": "spline"},
    *(
        {"kernel": kernel, "smoothness": smoothness, "gamma": gamma}
        for kernel, smoothness in (("rbf", 1.5), ("matern", 1.5), ("matern", 0.5))
        for gamma in ("learn", "learn-full")
    ),
]
SMALL_ROWS = 1100
# The peer as a whole process. It loads the held-out rows too, so that both have the same categories.
_PEER = f"""
import sys
import lightgbm, numpy as np, pandas as pd
{inspect.getsource(tables.with_date_parts)}
path, target, output = sys.argv[1:]
X = pd.read_parquet(path)
y, held = X.pop(target), np.random.default_rng(5).random(len(X)) < 0.2
X = with_date_parts(X)
X = X.loc[:, X.nunique() > 1]
np.save(output, lightgbm.LGBMRegressor(verbose=-1).fit(X[~held], y[~held]).predict(X[held]))
"""


def frames(real):
    """Each set's name, frame and target."""
    for name in tables.TABLES:
        yield name, *tables.table(name)
    for name, X, y in real_data.sets(real, kernels.SETS):
        yield name, pd.DataFrame(X).add_prefix("x").assign(y=y), "y"


def held_out(frame):
    return np.random.default_rng(5).random(len(frame)) < 0.2


def error(model, frame, target):
    return real_data.rmse(model.predict(frame.drop(columns=target)), frame[target].to_numpy(float))


def beside_lightgbm(scratch, real):
    """Whole processes, from Parquet. Errors are over LightGBM's."""
    header("set", "rows", *SHOWN, "auto chose", "LightGBM")
    model, whole, training = (scratch / name for name in ("m.madr", "whole.parquet", "training.parquet"))
    for name, frame, target in frames(real):
        held, cells = held_out(frame), []
        frame.to_parquet(whole)
        frame[~held].to_parquet(training, index=False)
        peer = command(sys.executable, "-c", _PEER, whole, target, scratch / "peer.npy", repeats=1)
        unit = real_data.rmse(np.load(scratch / "peer.npy"), frame[target][held].to_numpy(float))
        for kernel in SHOWN:
            words = "train", training, "--target", target, "--kernel", kernel, "-o", model
            seconds, peak = command(*MADR_STREAM, *words, repeats=1)
            ratio = error(fitted := load_model(model), frame[held], target) / unit
            cells.append(f"{ratio:.3f}, {seconds:.1f} s, {peak:.0f} MB")
        row(
            name, f"{np.count_nonzero(~held):,}", *cells, fitted.kernel_, f"{peer[0]:.1f} s, {peer[1]:.0f} MB"
        )


def race(real):
    header("set", "auto's error over the best kind's", "auto", "all eight kinds", "the slowest")
    X, y = workloads.curved(1_250_000)
    for name, frame, target in (*frames(real), ("curved", pd.DataFrame(X).add_prefix("x").assign(y=y), "y")):
        held = held_out(frame)
        X, y = frame[~held].drop(columns=target), frame[target][~held]
        fits = [
            timed(lambda k=kind, X=X, y=y: MADRRegressor(**k).fit(X, y))
            for kind in [{"kernel": "auto"}, *ALL_KINDS]
        ]
        (own, *others), errors = (
            [each[0] for each in fits],
            [error(each[1], frame[held], target) for each in fits],
        )
        row(name, f"{errors[0] / min(errors[1:]):.3f}", *map(duration, (own, sum(others), max(others))))


def against_linear(real):
    """Where splines have little to gain."""
    header("case", "the spline's error over the linear model's")

    def ratio(splits):
        errors = [
            [
                real_data.rmse(MADRRegressor(kernel=kernel).fit(*training).predict(X), y)
                for kernel in ("spline", "linear")
            ]
            for training, (X, y) in splits
        ]
        return f"{np.divide(*np.mean(errors, axis=0)):.3f}"

    for name, X, y in real_data.sets(real):
        if len(y) < SMALL_ROWS:
            row(f"{name}, ten splits", ratio(real_data.split(X, y, seed) for seed in range(10)))
    for n, d in (200, 5), (2000, 30), (50_000, 10):
        noise = [np.random.default_rng(seed).normal(size=(2 * n, d + 1)) for seed in range(10)]
        row(
            f"pure noise, {n:,} x {d}",
            ratio(real_data.split(each[:, 1:], each[:, 0], held=0.5) for each in noise),
        )
    frame, target = tables.table("flights")
    late, y = frame.month > 10, frame.pop(target).to_numpy(float)
    row("flights, November and December", ratio([((frame[~late], y[~late]), (frame[late], y[late]))]))


def run(scratch, real):
    with warnings.catch_warnings(action="ignore"):
        beside_lightgbm(scratch, real)
        against_linear(real)
        race(real)

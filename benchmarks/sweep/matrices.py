"""Many targets, Zarr stores and the choice of defaults, from Python and as whole processes."""

import sys
from functools import partial

import numpy as np
from sklearn.linear_model import RidgeCV

from madr_stream import MADRRegressor

from .. import defaults, peers, usual, workloads
from ..harness import MADR_STREAM, command, duration, header, row, versus
from ..real_data import rmse
from ..targets import PENALTIES, tall_targets
from . import measured, seconds

# The peer as a whole process.
_RIDGE = f"""
import pickle, sys
import h5py
from sklearn.linear_model import RidgeCV
with h5py.File(sys.argv[1]) as file, open(sys.argv[2], "wb") as output:
    pickle.dump(RidgeCV({PENALTIES.tolist()}, alpha_per_target=True).fit(file["X"][:], file["y"][:]), output)
"""
HELD = 2000


def run(scratch, real=None):
    targets(scratch)
    stores(scratch)
    choices()


def targets(scratch):
    header("rows × columns, targets", "work", "ours", "`RidgeCV`", "ratio", "RMSE over its")
    for n, d, k in (600, 14, 3), (1_700, 230, 350), (150_000, 45, 24):
        X, Y = tall_targets(n + HELD, d, k, seed=71)
        name, train = f"{n:,} × {d}, {k}", (X[:n], Y[:n])
        peer_time, peer = measured(partial(RidgeCV(PENALTIES, alpha_per_target=True).fit, *train))
        for work, settings in {"`fit`": {}, "`fit`, squares only": {"C": 0, "strength": "auto"}}.items():
            time, model = measured(partial(MADRRegressor(**settings).fit, *train))
            errors = [rmse(each.predict(X[n:]), Y[n:]) for each in (model, peer)]
            row(name, work, *versus(time, peer_time), f"{errors[0] / errors[1]:.3f}")
        path, output = workloads.write(scratch / "targets.h5", *train), scratch / "peer.pickle"
        lines = (
            [*MADR_STREAM, "train", path, "-o", scratch / "m.madr"],
            [sys.executable, "-c", _RIDGE, path, output],
        )
        row(name, "`train`", *versus(*(command(*each, patience=0.6)[0] for each in lines)), "")


def stores(scratch):
    header("Zarr", "work", "ours", "zarr, then one SGD epoch", "ratio")
    for n, d in (3_000, 17), (900_000, 61):
        name, model = f"{n:,} × {d}", scratch / "peer.pickle"
        path = workloads.write(scratch / f"{n}.zarr", *workloads.tall(n, d, seed=72))
        peer = seconds(lambda path=path: peers.sgd(*usual.load(path)))
        row(name, "`fit`", *versus(seconds(partial(MADRRegressor().fit, path)), peer))
        lines = (
            [*MADR_STREAM, "train", path, "-o", scratch / "m.madr"],
            [sys.executable, "-m", "benchmarks.usual", "train", path, model, scratch / "out"],
        )
        row(name, "`train`", *versus(*(command(*each, patience=0.6)[0] for each in lines)))


def choices():
    header("defaults", "ours", "ridge, tuned", "ratio", "with the chosen values given", "RMSE over ridge's")
    heavy = partial(np.random.Generator.standard_t, df=3)
    X, y = workloads.wide(45_000, 35_000, 25, seed=74)
    cases = {
        "250 × 12": defaults.linear(250, 12, 1, 73),
        "900 × 1,300": defaults.linear(900, 1300, 3, 73),
        "3,000 × 600, weak signal": defaults.linear(3000, 600, 0.4, 73),
        "6,000 × 150, heavy tails": defaults.linear(6000, 150, 2, 73, heavy),
        "300,000 × 27": defaults.linear(300_000, 27, 1, 73),
        "sparse 40,000 × 35,000": ((X[:40_000], y[:40_000]), (X[40_000:], y[40_000:])),
    }
    for name, (train, (rows, actual)) in cases.items():
        time, model = measured(partial(MADRRegressor().fit, *train))
        peer_time, peer = measured(partial(defaults.ridge, *train))
        given = seconds(partial(MADRRegressor(**defaults.chosen(model)).fit, *train))
        errors = rmse(model.predict(rows), actual) / rmse(peer(rows), actual)
        row(name, *versus(time, peer_time), duration(given), f"{errors:.3f}")

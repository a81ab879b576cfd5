"""Every feature but the plain fit, from Python, on small, large, sparse and real rows."""

from functools import partial

import numpy as np
from sklearn.linear_model import SGDRegressor
from sklearn.svm import NuSVR

from madr_stream import MADRRegressor, MADRRegressorCV

from .. import peers, usual, workloads
from ..harness import header, row, timed, versus
from ..real_data import rmse, sets, split, standardised
from . import floors, seconds


def run(scratch, real=None):
    def real_sets(*names):
        return {name: standardised(X, y) for name, X, y in sets(real, names)}

    header("work", "input", "ours", "peer", "ratio", "floors", "peer is")
    small, large = workloads.tall(1_000, 33, seed=3), workloads.tall(1_000_000, 50, seed=6)
    middling = {"1,000 × 33": small, "100,000 × 33": workloads.tall(100_000, 33, seed=4), **real_sets("casp")}
    inputs = {
        "1,000 × 33": small,
        "1,000,000 × 50": large,
        "1,000,000 × 50, data frame": (workloads.frame(large[0]), large[1]),
        "sparse 100,000 × 50,000": workloads.wide(100_000, 50_000, 30, seed=8),
        **real_sets("nycflights13"),
    }
    for name, (X, y) in inputs.items():
        linear(name, X, y)
    for name, (X, y) in {**middling, "sparse 30,000 × 20,000": workloads.wide(30_000, 20_000, 30, 9)}.items():
        tuning(name, X, y)
        streaming(name, X, y)
    curved = {"curved 1,000 × 6": workloads.curved(1_000, 6, 3), "50,000 × 40": workloads.tall(50_000, 40, 2)}
    for name, (X, y) in {**curved, **real_sets("kin40k")}.items():
        kernel(name, X, y, "rbf")
    kernel("curved 50,000 × 7", *workloads.curved(50_000, 7, seed=4), "poly")


def compare(work, name, X, ours, peer, about):
    ours, peer = (seconds(each, repeats=9) for each in (ours, peer))
    row(work, name, *versus(ours, peer), floors(ours, X), about)


def linear(name, X, y):
    model, (peer, reach) = MADRRegressor(coverage=0.9), usual.conformal(X, y)
    about = "one SGD epoch, then a quantile of held-out errors"
    compare("`fit`, `coverage=0.9`", name, X, partial(model.fit, X, y), partial(usual.conformal, X, y), about)
    for label, rows in {f"one row of {name}": X[:1], name: X}.items():
        compare(
            "`predict`",
            label,
            rows,
            partial(model.predict, rows),
            partial(peer.predict, rows),
            "`SGDRegressor`",
        )
    bounds = partial(usual.bounds, peer, reach, X)
    compare("`predict_interval`", name, X, partial(model.predict_interval, X), bounds, "that ± a constant")
    scores = partial(usual.scores, peer, X, y)
    compare("`evaluate`", name, X, partial(model.evaluate, X, y), scores, "that and four `sklearn.metrics`")


def tuning(name, X, y):
    search = MADRRegressorCV()
    ours = seconds(partial(search.fit, X, y))
    count = len(search.cv_results_["params"])
    peer, found = timed(partial(peers.grid_search, X, y, count))
    best = np.max(search.cv_results_["mean_test_score"])
    about = f"`GridSearchCV` of one SGD epoch; R² {found.best_score_:.3f}, ours {best:.3f}"
    row(f"tune, {count} settings × 5 folds", name, *versus(ours, peer), floors(ours, X), about)


def streaming(name, X, y):
    def stream(kind):
        model = kind()
        for chunk in chunks:
            model.partial_fit(*chunk)
        return model.predict(X[:1])

    step = min(len(y) // 10, 1000)
    chunks = [(X[top : top + step], y[top : top + step]) for top in range(0, len(y), step)]
    ours, peer = (partial(stream, kind) for kind in (MADRRegressor, partial(SGDRegressor, average=True)))
    compare(f"`partial_fit`, chunks of {step:,}", name, X, ours, peer, "averaged SGD")


def kernel(name, X, y, kind):
    (X, y), (held, held_y) = split(X, y)
    model, small = MADRRegressor(kernel=kind, gamma="scale"), len(y) <= 5000
    fit = partial(NuSVR(kernel=kind).fit, X, y) if small else partial(peers.nystroem_ridge, X, y, 0, kind)
    ours, (time, peer) = seconds(partial(model.fit, X, y)), timed(fit)
    errors = [rmse(each.predict(held), held_y) for each in (peer, model)]
    about = "NuSVR" if small else "Nystroem + Ridge"
    times = versus(ours, seconds(fit) if small else time)
    row(
        f"{kind} `fit`, 80%",
        name,
        *times,
        floors(ours, X),
        f"{about}; RMSE {errors[0]:.3f}, ours {errors[1]:.3f}",
    )
    compare(
        f"{kind} `predict`, 20%", name, held, partial(model.predict, held), partial(peer.predict, held), about
    )

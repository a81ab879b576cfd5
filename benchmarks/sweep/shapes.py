"""Fits from Python, on dense, sparse and real rows of many shapes."""

import math
from functools import partial

import numpy as np
import scipy.sparse as sp

from madr_stream import MADRRegressor

from .. import peers, workloads
from ..harness import duration, header, row, timed, versus
from ..real_data import large_sets, standardised
from . import floors, seconds

DENSE_SHAPES = [
    (1_000, 33), (10_000, 33), (100_000, 4), (100_000, 33), (100_000, 200), (100_000, 700), (100_000, 1_000),
    (500_000, 700), (2_000_000, 33), (50_000_000, 4), (20_000, 5_000),
]  # fmt: skip
SPARSE_SHAPES = [(1_000_000, 50_000, 3), (300_000, 300, 20), (100_000, 2_000_000, 60), (20_000, 100_000, 600)]
EXCESS = 1e-3
LARGEST_LINEAR_SVR = 10**8  # values: it copies each into 16 bytes


def run(scratch, real=None):
    header(
        *("input", "default fit", "one SGD epoch", "ratio", "passes", "floors", "the epoch's excess"),
        *("ε-SVR to 1e-3", "fastest peer to 1e-3", "ratio", "that peer is"),
    )
    for n, d in DENSE_SHAPES:
        case(f"dense {n:,} × {d:,}", *workloads.tall(n, d, seed=n % 97 + d))
    for n, d, draws in SPARSE_SHAPES:
        X, y = workloads.wide(n, d, draws, seed=draws)
        case(f"sparse {n:,} × {d:,}, {X.nnz / n:.0f} a row", X, y)
    for name, X, y in large_sets(real):
        case(name, *standardised(X, y))


def case(name, X, y):
    default, svr = MADRRegressor(), MADRRegressor(**peers.SVR, tol=EXCESS)
    ours, ours_near = (seconds(partial(model.fit, X, y)) for model in (default, svr))
    optimum = MADRRegressor(**peers.SVR, tol=EXCESS / 10).fit(X, y).objective_
    epoch, once = timed(partial(peers.sgd, X, y))
    excess = peers.excess(once, X, y, optimum)
    epoch = seconds(partial(peers.sgd, X, y)) if epoch < 1 else epoch
    patience = np.clip(5 * ours_near, 2, 5)
    peer, about = (epoch, "SGD, 1 epoch") if excess <= EXCESS else fastest_peer(X, y, optimum, patience)
    near = versus(ours_near, peer)
    if about is None:
        near, about = (near[0], f"over {duration(peer)}", f"over {near[2]}"), "none got there"
    passes = f"{default.n_passes_}{'' if default.converged_ and svr.converged_ else ', not converged'}"
    row(name, *versus(ours, epoch), passes, floors(ours, X), f"{excess:.0e}", *near, about)


def fastest_peer(X, y, optimum, patience):
    """The seconds and the name of the first to get near the optimum; or how long none did, and None."""
    fits = {"SGD": peers.sgd, "LinearSVR": peers.linear_svr}
    if sp.issparse(X):
        fits = dict(reversed(fits.items()))  # the likelier first, as its time then bounds the other's
    elif X.size > LARGEST_LINEAR_SVR:
        del fits["LinearSVR"]
    best, about = math.inf, None
    for name, fit in fits.items():
        if found := peers.fewest_epochs(fit, X, y, optimum, EXCESS, min(best, patience)):
            time = seconds(partial(fit, X, y, found[0])) if found[1] < 0.2 else found[1]
            if time < best:
                best, about = time, f"{name}, {found[0]:,} epochs"
    return (best, about) if about else (patience, None)

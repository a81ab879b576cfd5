"""Every kind of model from Python, with nothing else set, beside LightGBM at its defaults."""

from functools import partial

from madr_stream import MADRRegressor

from .. import usual_tables, workloads
from ..harness import header, row, versus
from ..real_data import rmse
from . import measured

KINDS = "linear", "spline", "rbf", "matern", "poly", "auto"


def curved(n_rows, n_features, seed):
    X, y = workloads.curved(n_rows, n_features, seed)
    return workloads.frame(X).assign(y=y)


def run(scratch, real=None):
    header("input", "kernel", "`fit`", "peer", "ratio", "`predict`", "peer", "ratio", "RMSE over the peer's")
    cases = {
        "curved 700 × 9": (700, partial(curved, n_features=9, seed=51)),
        "curved 120,000 × 11": (120_000, partial(curved, n_features=11, seed=52)),
        "1,500 orders": (1_500, partial(workloads.orders, seed=53)),
        "120,000 orders": (120_000, partial(workloads.orders, seed=54)),
    }
    for name, (n_rows, make) in cases.items():
        frame = make(n_rows + 20_000)
        compare(name, frame[:n_rows], frame[n_rows:])


def compare(name, train, held):
    peer_fit, peer = measured(partial(usual_tables.fit, train))
    peer_predict, theirs = measured(lambda: peer.predict(usual_tables.features(held)))
    X, held_X = train.drop(columns="y"), held.drop(columns="y")
    for kind in KINDS:
        fit, model = measured(partial(MADRRegressor(kernel=kind).fit, X, train.y))
        predict, ours = measured(partial(model.predict, held_X))
        label = (f"auto: {model.kernel_}" if kind == "auto" else kind) + ", not converged" * (
            not model.converged_
        )
        errors = rmse(ours, held.y) / rmse(theirs, held.y)
        row(name, label, *versus(fit, peer_fit), *versus(predict, peer_predict), f"{errors:.2f}")

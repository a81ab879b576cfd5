"""One sweep of `partial_fit`, beside scikit-learn's averaged SGD."""

import time
from functools import partial

import numpy as np
import scipy.sparse
from sklearn.linear_model import SGDRegressor

from madr_stream import MADRRegressor

from .harness import duration, header, row, versus
from .real_data import large_sets, rmse, split
from .workloads import tall, wide

HELD_OUT = 20_000
TRACKED_ROWS, LOOKS = 16_000, 64
RATES, MOST_SWEEPS = (0.3, 0.6, 1.0, 1.5), 8
WORKLOADS = {
    "`tall`": tall,
    "`tall`, 10 columns": partial(tall, n_features=10, seed=1),
    "`tall`, 300 columns": partial(tall, n_features=300, seed=2),
    "`wide`": wide,
}
# (workload, rows in all, rows in a chunk, whether to predict after every chunk)
CASES = [
    ("`tall`", 1_000_000, 100, False),
    ("`tall`", 1_000_000, 100_000, False),
    ("`tall`", 30_000, 100, True),
    ("`tall`", 300_000, 100, True),
    ("`tall`", 300_000, 5000, True),
    ("`tall`", 1_000_000, 100_000, True),
    ("`tall`, 10 columns", 30_000, 100, True),
    ("`tall`, 10 columns", 300_000, 100, True),
    ("`tall`, 300 columns", 30_000, 100, True),
    ("`tall`, 300 columns", 300_000, 100, True),
    ("`wide`", 50_000, 100, False),
    ("`wide`", 50_000, 100, True),
    ("`wide`", 50_000, 1000, False),
    ("`wide`", 50_000, 1000, True),
    ("`wide`", 400_000, 1000, True),
    ("`wide`", 400_000, 100_000, False),
]


def sweep(model, chunks, held_out, eager):
    """The seconds up to and including the first prediction after the sweep, and the held-out RMSE."""
    X, y = held_out
    one_row, started = X[:1], time.perf_counter()
    for chunk in chunks:
        model.partial_fit(*chunk)
        if eager:
            model.predict(one_row)
    model.predict(one_row)
    return time.perf_counter() - started, rmse(model.predict(X), y)


def best_sweep(make_model, *arguments):
    """The fastest of three, or a single sweep if it takes over a second."""
    first = sweep(make_model(), *arguments)
    return min([first, *(sweep(make_model(), *arguments) for _ in range(2 if first[0] < 1 else 0))])


def tuned_sgd(chunks, held_out, eager, error):
    """SGD at its best constant rate, swept until its RMSE is within 1% of `error` or stops falling."""
    X, y = held_out
    merged = scipy.sparse.vstack([part for part, _ in chunks]), np.concatenate([t for _, t in chunks])
    trials = []
    for rate in RATES:
        make = partial(
            SGDRegressor, learning_rate="constant", eta0=rate, alpha=1e-7, average=True, random_state=0
        )
        model, errors = make(), [np.inf]
        while len(errors) <= MOST_SWEEPS and errors[-1] > 1.01 * error:
            errors.append(rmse(model.partial_fit(*merged).predict(X), y))
            if errors[-1] > errors[-2]:
                errors.pop()
                break
        trials.append((max(errors[-1], 1.01 * error), len(errors) - 1, rate, make))
    _, sweeps, rate, make = min(trials)
    seconds, reached = best_sweep(make, chunks * sweeps, held_out, eager)
    return f"rate {rate:g}, {sweeps} × through: {duration(seconds)}", reached


def run(scratch, real=None):
    names = "ours", "SGD", "ratio", "our RMSE", "SGD's RMSE", "SGD, tuned", "its RMSE"
    header("data", "rows", "chunk", "predicts", *names)
    for name, make in WORKLOADS.items():
        cases = [case[1:] for case in CASES if case[0] == name]
        X, y = make(max(cases)[0] + HELD_OUT)
        held_out = X[-HELD_OUT:], y[-HELD_OUT:]
        for n_rows, step, eager in cases:
            chunks = [(X[i : i + step], y[i : i + step]) for i in range(0, n_rows, step)]
            ours, our_error = best_sweep(MADRRegressor, chunks, held_out, eager)
            peer, peer_error = best_sweep(partial(SGDRegressor, average=True), chunks, held_out, eager)
            case = name, f"{n_rows:,}", f"{step:,}", "after each chunk" if eager else "at the end"
            behind = make is wide and peer_error > 1.01 * our_error
            tuned = tuned_sgd(chunks, held_out, eager, our_error) if behind else ("", "")
            row(*case, *versus(ours, peer), our_error, peer_error, *tuned)
    accuracy(real)
    tracking(real)


def accuracy(folder):
    """Held-out RMSE after one sweep in chunks of 100 rows, as the change from `fit`."""
    header("set", "fit", "shuffled", "in the file's order", "sorted by target")
    for name, *rows in large_sets(folder):
        (X, y), held_out = split(*rows)
        whole, changes = rmse(MADRRegressor().fit(X, y).predict(held_out[0]), held_out[1]), []
        for order in (
            np.random.default_rng(0).permutation(len(y)),
            np.arange(len(y)),
            y.argsort(kind="stable"),
        ):
            chunks = [(X[order[i : i + 100]], y[order[i : i + 100]]) for i in range(0, len(y), 100)]
            changes.append(f"{sweep(MADRRegressor(), chunks, held_out, False)[1] / whole - 1:+.1%}")
        row(name, whole, *changes)


def tracking(folder):
    """Test-then-train against a `fit` of all earlier rows at every look: the change in the RMSE of the
    chunks' predictions, and in the last model's held-out RMSE."""
    header("set", "shuffled", "in the file's order", "sorted by target")
    for name, *rows in large_sets(folder):
        (X, y), held_out = split(*rows)
        drawn, changes = np.random.default_rng(0).permutation(len(y))[:TRACKED_ROWS], []
        for order in (drawn, np.sort(drawn), drawn[y[drawn].argsort(kind="stable")]):
            model, parts, errors = MADRRegressor(), np.array_split(order, LOOKS), []
            later = [(X[part], y[part]) for part in parts[1:]] + [held_out]
            for count, (part, (X_next, y_next)) in enumerate(zip(parts, later, strict=True), 1):
                seen = np.concatenate(parts[:count])
                pair = model.partial_fit(X[part], y[part]), MADRRegressor().fit(X[seen], y[seen])
                errors.append([rmse(each.predict(X_next), y_next) for each in pair])
            (ours, theirs), last = np.linalg.norm(errors[:-1], axis=0), errors[-1]
            changes.append(f"{ours / theirs - 1:+.2%}, {last[0] / last[1] - 1:+.2%}")
        row(name, *changes)

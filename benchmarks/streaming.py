"""One sweep of `partial_fit`, beside scikit-learn's averaged SGD. Run: python -m benchmarks.streaming"""

import time
from functools import partial

import numpy as np
from sklearn.linear_model import SGDRegressor

from madr_stream import MADRRegressor

from .workloads import tall, wide

HELD_OUT = 20_000
# (workload, rows in all, rows in a chunk, whether to predict after every chunk)
CASES = [
    ("tall", 1_000_000, 100, False),
    ("tall", 1_000_000, 100_000, False),
    ("tall", 30_000, 100, True),
    ("tall", 1_000_000, 100_000, True),
    ("wide", 50_000, 100, False),
    ("wide", 400_000, 100_000, False),
]


def sweep(model, chunks, held_out, eager):
    """The seconds up to and including the first prediction after the sweep, and the held-out RMSE."""
    X, y = held_out
    row, started = X[:1], time.perf_counter()
    for chunk in chunks:
        model.partial_fit(*chunk)
        if eager:
            model.predict(row)
    model.predict(row)
    return time.perf_counter() - started, np.sqrt(np.mean((model.predict(X) - y) ** 2))


def best_sweep(make_model, *arguments):
    """The fastest of three, or a single sweep if it takes over a second."""
    first = sweep(make_model(), *arguments)
    return min([first, *(sweep(make_model(), *arguments) for _ in range(2 if first[0] < 1 else 0))])


def run(cases=CASES):
    print("| data | rows | chunk | predicts | ours, s | SGD, s | ratio | our RMSE | SGD's RMSE |")
    print("|---" * 9 + "|")
    workloads = {}
    for name, n_rows, step, eager in cases:
        if name not in workloads:
            most = max(case[1] for case in cases if case[0] == name)
            workloads = {name: {"tall": tall, "wide": wide}[name](most + HELD_OUT)}
        X, y = workloads[name]
        chunks = [(X[i : i + step], y[i : i + step]) for i in range(0, n_rows, step)]
        held_out = X[-HELD_OUT:], y[-HELD_OUT:]
        ours, our_error = best_sweep(MADRRegressor, chunks, held_out, eager)
        theirs, their_error = best_sweep(partial(SGDRegressor, average=True), chunks, held_out, eager)
        when = "every chunk" if eager else "at the end"
        print(
            f"| {name} | {n_rows:,} | {step:,} | {when} | {ours:.3f} | {theirs:.3f} | {theirs / ours:.2f} "
            f"| {our_error:.4f} | {their_error:.4f} |",
            flush=True,
        )


if __name__ == "__main__":
    run()

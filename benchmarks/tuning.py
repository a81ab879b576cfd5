"""A search of 20 settings x 5 folds, beside a loop of our own fits. Run: python -m benchmarks.tuning

The loop is timed on a few settings and one fold's training rows, already copied, and scaled to 100 fits.
Neither its copying nor its scoring is counted, while the search's time includes its final fit.
"""

import time

import numpy as np
from sklearn.model_selection import ParameterGrid

from madr_stream import MADRRegressor, MADRRegressorCV

from . import workloads

FOLDS = 5
CASES = {
    "tall": ({"C": [0.01, 0.1, 1, 10, 100], "lambda1": [0, 0.5], "lambda2": [0, 0.5]}, {}),
    "wide": ({"C": [0.03, 0.1, 0.3, 0.5, 1], "lambda1": [0, 0.25], "lambda2": [0.1, 0.5]}, {}),
    "curved": ({"C": [0.1, 1, 3, 10, 100], "lambda1": [0, 0.5], "lambda2": [0.1, 0.5]}, {"kernel": "rbf"}),
}


def seconds(fit, *data):
    started = time.perf_counter()
    fit(*data)
    return time.perf_counter() - started


def run(names=tuple(CASES), timed_fits=7, load=lambda name: getattr(workloads, name)()):
    print("| data | search, s | 100 fits, s | ratio | best R2 |")
    print("|---" * 5 + "|")
    for name in names:
        (grid, common), (X, y) = CASES[name], load(name)
        search = MADRRegressorCV(grid, FOLDS, **common)
        ours = seconds(search.fit, X, y)
        settings, n_train = ParameterGrid(grid), len(y) - len(y) // FOLDS
        train = X[:n_train], y[:n_train]
        chosen = np.linspace(0, len(settings) - 1, timed_fits).astype(int)
        fit = np.mean([seconds(MADRRegressor(**settings[i], **common).fit, *train) for i in chosen])
        loop = fit * len(settings) * FOLDS
        print(
            f"| {name} | {ours:.1f} | {loop:.0f} | {loop / ours:.1f} | {search.best_score_:.4f} |", flush=True
        )


if __name__ == "__main__":
    run()

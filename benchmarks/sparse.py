"""Sparse rows, beside multi-core LIBLINEAR and Snap ML on the objective that all share: ridge regression."""

from functools import partial

import numpy as np
import pandas as pd
import scipy.sparse as sp
import snapml
from liblinear import liblinearutil as liblinear

from madr_stream import MADRRegressor
from madr_stream.system.resources import available_cores

from . import real_data, tables, workloads
from .harness import duration, header, row, seconds, timed, versus

SQUARES = {"C": 0, "lambda1": 0, "lambda2": 0.5, "scale": "none"}
EXCESS = 1e-3
PAIRS = ("state", "year"), ("state", "wday"), ("year", "wday"), ("state", "month"), ("date", "state")


def peers(X, y):
    """For each peer, runs of growing effort. Each gives the coefficients, and then the intercept."""
    cores, problem = available_cores(), liblinear.problem(y, X.astype(float))
    problem.set_bias(1)

    def by_liblinear(options):
        model = liblinear.train(problem, liblinear.parameter(f"{options} -c 0.5 -p 0 -B 1 -q"))
        return np.ctypeslib.as_array(model.w, (X.shape[1] + 1,)).copy()

    def by_snap(dual, epochs):
        model = snapml.LinearRegression(
            max_iter=epochs, fit_intercept=True, dual=dual, n_jobs=cores, tol=1e-9
        ).fit(X, y)
        return np.append(model.coef_, model.intercept_)

    tolerances, epochs = (0.3, 0.1, 0.05, 0.03, 0.02, 0.01, 0.003), (4, 6, 8, 10, 13, 17, 23, 32, 48)
    return {
        "LIBLINEAR, primal": [partial(by_liblinear, f"-s 11 -m {cores} -e {each}") for each in tolerances],
        "Snap ML, primal": [partial(by_snap, False, each) for each in epochs],
        "LIBLINEAR, dual": [partial(by_liblinear, f"-s 12 -e {each}") for each in tolerances],
        "Snap ML, dual": [partial(by_snap, True, each) for each in epochs],
    }


def fastest_peer(X, y):
    """Each is told the least effort that reaches the accuracy. Converting the rows for it is not timed."""
    optimum, best = MADRRegressor(**SQUARES, tol=1e-6).fit(X, y).objective_, (np.inf, "none")
    for name, runs in peers(X, y).items():
        for run in runs:
            time, coef = timed(run)
            if 1 - 2 * optimum / (coef @ coef + np.square(y - X @ coef[:-1] - coef[-1]).sum()) <= EXCESS:
                best = min(best, (min(time, seconds(run, 3, 1.0)), name))
                break
            if time > 1.5 * best[0]:
                break
    return best


def births():
    """Indicators, piecewise-linear curves at two resolutions, and five pairs: very ill-conditioned."""
    frame, target = tables.table("births")
    y, blocks, factors = frame.pop(target).to_numpy(float), [], {}

    def block(values, columns):
        starts = np.arange(0, columns.size + 1, columns.shape[1])
        return sp.csr_array((values.ravel(), pd.factorize(columns.ravel())[0], starts))

    def hats(x, count):
        knots = np.unique(np.quantile(x, np.linspace(0, 1, count + 1), method="lower"))
        place = np.interp(x, knots, np.arange(len(knots)))
        left = np.minimum(place.astype(int), len(knots) - 2)
        return np.c_[1 - place + left, place - left], np.c_[left, left + 1]

    for name, column in tables.with_date_parts(frame).items():
        if column.nunique() == 1:
            continue
        if column.dtype == "category":
            factors[name] = np.ones((len(y), 1)), column.cat.codes.to_numpy(np.int64)[:, None]
            blocks.append(block(*factors[name]))
        else:
            x = column.to_numpy()
            factors[name] = hats(x, 10)
            blocks += [
                sp.csr_array((x - x.mean())[:, None] / x.std()),
                block(*hats(x, 4)),
                0.5 * block(*hats(x, 32)),
            ]
    for (a, a_columns), (b, b_columns) in ((factors[first], factors[second]) for first, second in PAIRS):
        cells = a_columns[:, :, None] * (b_columns.max() + 1) + b_columns[:, None]
        blocks.append(0.5 * block(a[:, :, None] * b[:, None], cells.reshape(len(y), -1)))
    return real_data.standardised(sp.hstack(blocks, format="csr"), y)


def run(scratch, real=None):
    sets = {"`wide`": workloads.wide()}
    for name, X, y in real_data.sets(real, ["nycflights13_onehot", "vader_sentiment_tfidf"]):
        sets[name] = real_data.standardised(X, y)
    header("squares, to 1e-3", "ours", "fastest peer", "ratio", "passes", "that peer is")
    for name, (X, y) in sets.items():
        model, (peer, label) = MADRRegressor(**SQUARES, tol=EXCESS), fastest_peer(X, y)
        row(name, *versus(seconds(partial(model.fit, X, y)), peer), model.n_passes_, label)
    header("default settings", "2 threads", "1 thread", "ratio", "passes")
    for name, (X, y) in list(sets.items())[:2]:
        models = [MADRRegressor(n_jobs=count) for count in (2, 1)]
        row(name, *versus(*(seconds(partial(each.fit, X, y), 3) for each in models)), models[0].n_passes_)
    X, y = births()
    header(f"births, {X.shape[0]:,} × {X.shape[1]:,}, unscaled", "time", "passes")
    for name, settings in (("squares", SQUARES), ("`C=1`", {"C": 1, "scale": "none"})):
        time, model = timed(partial(MADRRegressor(**settings).fit, X, y))
        row(name, duration(time), model.n_passes_)

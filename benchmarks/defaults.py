"""What a fit chooses by itself, against RidgeCV: python -m benchmarks.defaults [FOLDER] [--only STUDY...]"""

import warnings
from functools import partial
from itertools import product

import numpy as np
import scipy.sparse as sp
from sklearn.linear_model import Ridge, RidgeCV

from madr_stream import MADRRegressor, MADRRegressorCV, WildValueWarning

from . import workloads
from .harness import duration, header, row, seconds
from .real_data import main, rmse, sets, split, standardised

ALPHAS = np.logspace(-3, 6, 28)
FIXED = {"C": 1, "lambda1": 0.5, "lambda2": 0.5}


def ridge(X, y):
    """RidgeCV's predictor. Its leave-one-out needs a square matrix, so sparse rows get one held-out fifth."""
    if sp.issparse(X):
        train, test = split(X, y, seed=1)
        alpha = min(
            np.logspace(-1, 2, 7), key=lambda each: rmse(Ridge(each).fit(*train).predict(test[0]), test[1])
        )
        return Ridge(alpha).fit(X, y).predict
    mean, deviation = X.mean(axis=0), np.where(np.ptp(X, axis=0) > 0, X.std(axis=0), 1)
    model = RidgeCV(ALPHAS).fit((X - mean) / deviation, y)
    return lambda rows: model.predict((rows - mean) / deviation)


def chosen(model):
    return {"C": model.C_, "lambda1": model.lambda1_, "lambda2": model.lambda2_, "outliers": model.outliers_}


def linear(n, d, signal, seed, noise=np.random.Generator.standard_normal):
    """Training and test rows. `signal` is its deviation over that of normal noise."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(n + 4000, d))
    truth = X @ random.normal(size=d)
    y = truth * signal / truth.std() + noise(random, size=len(X))
    return (X[:n], y[:n]), (X[n:], y[n:])


def real(folder):
    header(
        "set",
        "C",
        "λ",
        "skipped",
        "RMSE / ridge's",
        "MAE / ridge's",
        "total",
        "RMSE / ridge's with C=1",
        "RBF: RMSE / that with C=1",
    )
    for name, X, y in sets(folder):
        train, (rows, actual) = split(X, y)
        model, theirs = MADRRegressor().fit(*train), ridge(*train)(rows)
        ours, fixed = model.predict(rows), MADRRegressor(**FIXED).fit(*train).predict(rows)
        total = model.predict(train[0]).sum() / train[1].sum() if y.min() >= 0 else ""
        errors = (
            rmse(ours, actual) / rmse(theirs, actual),
            np.abs(ours - actual).sum() / np.abs(theirs - actual).sum(),
        )
        kernel = [
            rmse(MADRRegressor(kernel="rbf", gamma="scale", **each).fit(*train).predict(rows), actual)
            for each in ({}, FIXED)
        ]
        figures = (*errors, total, rmse(fixed, actual) / rmse(theirs, actual), kernel[0] / kernel[1])
        row(
            name,
            model.C_,
            model.lambda2_,
            model.n_skipped_,
            *(f"{each:.3f}" if each != "" else "" for each in figures),
        )


def synthetic(_):
    signals = 0.3, 2, 20
    header("rows × columns", *(f"signal {each}: mean, worst" for each in signals))
    for n, d in ((1000, 100), (1000, 500), (800, 800), (600, 1200), (400, 2000)):
        cells = []
        for signal in signals:
            ratios = []
            for seed in range(5):
                train, (rows, actual) = linear(n, d, signal, seed)
                ratios.append(
                    rmse(MADRRegressor().fit(*train).predict(rows), actual)
                    / rmse(ridge(*train)(rows), actual)
                )
            cells.append(f"{np.mean(ratios):.3f}, {max(ratios):.3f}")
        row(f"{n:,} × {d:,}", *cells)


def tails(_):
    header("rows × columns", "noise", "MAE / ridge's: mean, worst", "the same with C=1")
    for (n, d), freedom in product(((300, 30), (2000, 20), (2000, 400), (100_000, 20)), (2, 1)):
        ratios = []
        for seed in range(5):
            train, (rows, _) = linear(n, d, 2, seed, partial(np.random.Generator.standard_t, df=freedom))
            actual = linear(n, d, 2, seed, lambda random, size: random.standard_t(2, size))[1][1]
            fits = (
                MADRRegressor().fit(*train).predict,
                MADRRegressor(**FIXED).fit(*train).predict,
                ridge(*train),
            )
            errors = np.array([np.abs(predict(rows) - actual).mean() for predict in fits])
            ratios.append(errors[:2] / errors[2])
        row(
            f"{n:,} × {d}",
            f"t({freedom})",
            *(f"{each.mean():.3f}, {each.max():.3f}" for each in np.transpose(ratios)),
        )


def wild(folder):
    header("set", "kernel", "one target", "1% of targets", "one feature", "one target, kept")
    for (name, X, y), kernel in product(
        sets(folder, ["casp", "Abalone", "vader_sentiment_tfidf"]), ("linear", "rbf")
    ):
        (X, y), (rows, actual) = split(X, y)
        code = -999 if sp.issparse(X) else 1e9

        def error(X, y, rows=rows, actual=actual, kernel=kernel, **settings):
            return rmse(
                MADRRegressor(kernel=kernel, gamma="scale", **settings).fit(X, y).predict(rows), actual
            )

        numbers = np.arange(len(y))
        one, some = np.where(numbers == 7, code, y), np.where(numbers % 100 == 7, code, y)
        cell = (
            None
            if sp.issparse(X)
            else np.where((numbers == 7)[:, None] * (np.arange(X.shape[1]) == 1), code, X)
        )
        errors = (
            error(X, one),
            error(X, some),
            np.nan if cell is None else error(cell, y),
            error(X, one, outliers="keep"),
        )
        row(name, kernel, *(f"{each:.3f}" for each in np.divide(errors, error(X, y))))


def invariance(folder):
    header("set", "weights × 1e-6", "weights × 1e6", "units", "order", "storage")
    made = [
        (f"{n} × {d}", *linear(n, d, signal, 0)[0])
        for n, d, signal in ((600, 900, 0.5), (1000, 500, 20), (6000, 100, 0.1))
    ]
    for name, X, y in [*sets(folder), *made]:
        random, ones = np.random.default_rng(0), np.ones(len(y))
        order, units = random.permutation(len(y)), 10.0 ** random.integers(-6, 6, X.shape[1])
        rescaled, stored = (
            (X.multiply(units).tocsr(), X.astype("f4")) if sp.issparse(X) else (X * units, sp.csr_array(X))
        )
        others = [
            MADRRegressor().fit(X, y, ones * 1e-6).predict(X),
            MADRRegressor().fit(X, y, ones * 1e6).predict(X),
            MADRRegressor().fit(rescaled, y * 1e3).predict(rescaled) / 1e3,
            MADRRegressor().fit(X[order], y[order]).predict(X),
            MADRRegressor().fit(stored, y).predict(X),
        ]
        plain = MADRRegressor().fit(X, y).predict(X)
        row(name, *(f"{rmse(each, plain) / y.std():.3f}" for each in others))


def copies(folder):
    header("set", "kernel", "copies", "90% interval covers", "best_score_", "true R²")
    cases = (
        ("vader_sentiment_tfidf", "linear"),
        ("ConcreteCS", "rbf"),
        ("Wisconsin", "rbf"),
    )
    for (wanted, kernel), times in product(cases, (2, 5)):
        for name, X, y in sets(folder, [wanted]):
            figures = []
            for seed in range(10):
                (rows, targets), test = split(X, y, seed)
                again = np.tile(np.random.default_rng(seed).permutation(len(targets))[:4000], times)
                train, settings = (
                    (rows[again], targets[again]),
                    {"kernel": kernel, "gamma": "scale", "random_state": seed},
                )
                covered = MADRRegressor(coverage=0.9, **settings).fit(*train).evaluate(*test)["coverage"]
                grid = {"C": [0], "strength": [0.01, 0.1, 1, 100]}
                search = MADRRegressorCV(grid, **settings).fit(*train)
                figures.append((covered, search.best_score_, search.score(*test)))
            row(name, kernel, times, *(f"{each:.3f}" for each in np.mean(figures, axis=0)))


def cost(folder):
    header("input", "rows for each feature", "automatic", "with its values given", "ratio")
    made = {"tall": workloads.tall, "wide": workloads.wide, "curved, RBF": workloads.curved}
    made |= {
        f"{n:,} × {d:,}": partial(workloads.tall, n, d)
        for n, d in ((10_000, 8), (100_000, 33), (1000, 33), (100_000, 700), (20_000, 5000))
    }
    made |= {
        f"{n:,} × {d:,}, signal {signal}": lambda n=n, d=d, signal=signal: linear(n, d, signal, 0)[0]
        for n, d, signal in ((1000, 500, 20), (1000, 500, 0.3), (2400, 3072, 0.3), (400, 2000, 2))
    }
    made |= {name: partial(standardised, X, y) for name, X, y in sets(folder) if len(y) > 20_000}
    made |= {
        f"{name}, RBF": partial(standardised, X, y)
        for name, X, y in sets(folder, ["AutoMpg", "Abalone", "casp"])
    }
    for name, make in made.items():
        data, kernel = make(), "rbf" if name.endswith("RBF") else "linear"
        model = MADRRegressor(kernel=kernel, gamma="scale").fit(*data)
        given = MADRRegressor(kernel=kernel, gamma="scale", **{**chosen(model), "outliers": None})
        times = [seconds(partial(each.fit, *data), repeats=25, patience=1.5) for each in (model, given)]
        size = data[0].shape[1] if kernel == "linear" else min(1000, len(data[1]))
        row(name, f"{len(data[1]) / size:,.1f}", *map(duration, times), f"{times[0] / times[1]:.2f}")


if __name__ == "__main__":
    warnings.simplefilter("ignore", WildValueWarning)
    main([real, synthetic, tails, wild, invariance, copies, cost], __doc__)

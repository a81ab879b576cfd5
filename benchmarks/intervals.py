"""What the bands cover, and how narrow they are. Run: python -m benchmarks.intervals [FOLDER]"""

import math
from pathlib import Path

import numpy as np
from scipy.optimize import linprog
from scipy.sparse import issparse

from madr_stream import PINSVR, TPISVR, MADRRegressor, TwinSVR

from .harness import header, row
from .paper import noisy_sinc
from .real_data import by_target, large_sets, main, split

MODELS = {"ν-MADR": MADRRegressor, "ε-TSVR": TwinSVR, "TPISVR": TPISVR, "PINSVR": PINSVR}
TWINS = tuple(MODELS)[1:]
LEVELS, LEVEL, SPLITS = (0.8, 0.9, 0.95), 0.9, 5
SINC_ROWS, SINC_GAMMA = 2000, 4.0
QUANTILE_ROWS = 50_000  # the most that the linear programme is given
PICTURE = Path(__file__).parent.parent / "docs" / "images" / "bands.png"


def splits(X, y):
    return (split(X, y, seed) for seed in range(SPLITS))


def share_covered(model, train, held):
    return model.fit(*train).evaluate(*held)["coverage"]


def at_level(name, **settings):
    """TPISVR is aimed at the level as well as calibrated to it."""
    aim = {"nu": 1 - LEVEL} if name == "TPISVR" else {}
    return MODELS[name](coverage=LEVEL, **aim, **settings)


def default_bands(folder):
    """Coverage with no calibration, trained on a tenth of the rows and on all."""
    header("set", *TWINS)
    for name, X, y in large_sets(folder):
        if not issparse(X):
            shares = [
                [
                    [share_covered(MODELS[twin](), rows, held) for rows in (a_tenth(train), train)]
                    for twin in TWINS
                ]
                for train, held in splits(X, y)
            ]
            row(name, *(f"{few:.1%} → {many:.1%}" for few, many in np.mean(shares, axis=0)))


def a_tenth(rows):
    return split(*rows, seed=SPLITS, held=0.1)[1]


def coverage(folder):
    """For each level, the mean over the splits that is furthest from it among the models."""
    header("set", *(f"{level:.0%}{order}" for level in LEVELS for order in ("", ", sorted")))
    for name, X, y in large_sets(folder):
        shares = np.mean([coverages(train, held) for train, held in splits(X, y)], axis=0)
        furthest = [
            models[np.abs(models - level).argmax()]
            for level, orders in zip(LEVELS, shares, strict=True)
            for models in orders
        ]
        row(name, *(f"{share:.1%}" for share in furthest))


def coverages(train, held):
    """By level, row order and model. The twins share the calibration, so sparse sets spare them the time."""
    models = [MADRRegressor] if issparse(train[0]) else MODELS.values()
    orders = train, by_target(*train)
    return [
        [[share_covered(model(coverage=level), rows, held) for model in models] for rows in orders]
        for level in LEVELS
    ]


def interval_score(lower, upper, y):
    """The width, plus 2 / (1 - level) times the distance by which a row is missed (Gneiting and Raftery)."""
    return np.mean(upper - lower + 2 / (1 - LEVEL) * np.maximum(np.maximum(lower - y, y - upper), 0))


def constant_band(train, X):
    """Split-conformal: nu-MADR's prediction, plus and minus a quantile of its held-out errors."""
    fitted, calibration = split(*train, seed=SPLITS)
    model = MADRRegressor().fit(*fitted)
    errors = np.sort(np.abs(model.predict(calibration[0]) - calibration[1]))
    reach, predicted = errors[math.ceil(LEVEL * (len(errors) + 1)) - 1], model.predict(X)
    return predicted - reach, predicted + reach


def quantile_band(train, X):
    """Linear quantile regression with no penalty, solved exactly as its dual linear programme."""
    rows, y = split(*train, seed=SPLITS, held=min(QUANTILE_ROWS / len(train[1]), 1))[1]
    centre, scale = rows.mean(axis=0), rows.std(axis=0)
    design, new = (
        np.c_[(each - centre) / np.where(scale, scale, 1), np.ones(len(each))] for each in (rows, X)
    )
    for quantile in (1 - LEVEL) / 2, (1 + LEVEL) / 2:
        constraints = {
            "A_eq": design.T,
            "b_eq": np.zeros(design.shape[1]),
            "bounds": (quantile - 1, quantile),
        }
        yield (
            new @ -linprog(-y, **constraints, method="highs-ipm", options={"presolve": False}).eqlin.marginals
        )


def scores(folder):
    header("set", "constant band", "quantile regression", *MODELS)
    for name, X, y in large_sets(folder):
        train, (held_X, held_y) = split(X, y)
        constant = interval_score(*constant_band(train, held_X), held_y)
        bands = [None if issparse(X) else quantile_band(train, held_X)]
        bands += [at_level(model).fit(*train).predict_interval(held_X).T for model in MODELS]
        ratios = ("" if band is None else f"{interval_score(*band, held_y) / constant:.2f}" for band in bands)
        row(name, constant, *ratios)


def sinc(folder):
    """Beside the constant band about the same prediction that covers as many of the new rows."""
    header("model", "gamma", "coverage", "RMSE", "mean width", "against a constant band")
    X, y = noisy_sinc(20_000, SPLITS)
    for gamma in SINC_GAMMA, "scale":
        for name in MODELS:
            figures = []
            for seed in range(SPLITS):
                model = at_level(name, kernel="rbf", gamma=gamma).fit(*noisy_sinc(SINC_ROWS, seed))
                found = model.evaluate(X, y)
                constant = 2 * np.quantile(np.abs(model.predict(X) - y), found["coverage"])
                figures.append([found["coverage"], found["rmse"], found["mean_width"], constant])
            share, error, width, constant = np.mean(figures, axis=0)
            row(name, gamma, f"{share:.1%}", f"{error:.3f}", f"{width:.3f}", f"{width / constant - 1:+.0%}")


def picture(folder):
    from matplotlib.figure import Figure

    X, y = noisy_sinc(SINC_ROWS, 0)
    grid = np.linspace(-4 * np.pi, 4 * np.pi, 400)
    reach = 1.645 * 0.5 * (0.5 - np.abs(grid) / (8 * np.pi))  # 90% of the noise
    figure = Figure(figsize=(9, 5.6), layout="constrained")
    for axes, name in zip(figure.subplots(2, 2, sharex=True, sharey=True).flat, MODELS, strict=True):
        model = at_level(name, kernel="rbf", gamma=SINC_GAMMA).fit(X, y)
        axes.scatter(X, y, s=3, color="0.55", linewidths=0, label="training rows")
        axes.fill_between(grid, *model.predict_interval(grid[:, None]).T, alpha=0.3, lw=0, label="90% band")
        axes.plot(grid, model.predict(grid[:, None]), label="prediction")
        for sign, label in (-1, "true 5% and 95% quantiles"), (1, None):
            axes.plot(grid, np.sinc(grid / np.pi) + sign * reach, "k--", lw=0.8, label=label)
        axes.set(title=name, xlabel="x", ylabel="y")
        axes.label_outer()
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False, markerscale=3
    )
    figure.savefig(PICTURE, dpi=100)


STUDIES = default_bands, coverage, scores, sinc


def run(folder):
    for study in STUDIES:
        study(folder)


if __name__ == "__main__":
    main([*STUDIES, picture], __doc__)

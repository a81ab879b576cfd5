"""Tables 4, 5, 6 and 9 of the nu-MADR paper, with six methods. Run: python -m benchmarks.paper [FOLDER]

Every method tries the same points of a Halton sequence, mapped to its own parameters, and is chosen by
cross-validation within the training rows. Scores are NMSE: the squared error over the target's variance.
"""

import warnings

import numpy as np
from scipy.stats import qmc, rankdata, sem
from sklearn.model_selection import KFold

from madr_stream import MADRRegressor, TwinSVR
from madr_stream.errors import ConvergenceWarning

from .harness import header, row
from .real_data import main, sets

METHODS = ("ν-MADR", "ν-SVR", "LS-SVR", "ε-TSVR", "ε-SVR", "MDR")
SETTINGS, INNER_FOLDS, OUTER_FOLDS, DRAWS = 30, 3, 5, 10
SEARCH = {"tol": 1e-3, "max_passes": 30}
STRENGTHS = {"rbf": (-3, 7), "poly": (-14, 0), "linear": (-10, 2)}  # powers of two

# The paper's NMSE, in the order of METHODS. Its Table 9 has LIBLINEAR for epsilon-SVR.
TABLE_4 = {"x^(2/3)": (0.0529, 0.0856, 0.0698, 0.0593), "sinc": (0.0083, 0.0183, 0.0190, 0.0200)}
TABLE_5 = {
    "Diabetes": (0.4127, 0.4768, 0.4986, 0.4805),
    "Motorcycle": (0.2017, 0.2081, 0.2027, 0.2021),
    "Autoprice": (0.0467, 0.0530, 0.0541, 0.0665),
    "Servo": (0.0253, 0.0686, 0.0372, 0.0495),
    "Wisconsin": (0.7486, 0.7712, 0.7574, 0.7752),
    "AutoMpg": (0.0736, 0.0807, 0.0741, 0.0773),
}
TABLE_6 = {
    "Diabetes": (0.4834, 0.6424, 0.4901, 0.4846),
    "Motorcycle": (0.4516, 0.8898, 0.4544, 0.4540),
    "Autoprice": (0.0256, 0.1217, 0.0349, 0.0315),
    "Servo": (0.0631, 0.4905, 0.0645, 0.0576),
    "Wisconsin": (0.4577, 0.8326, 0.5692, 0.2439),
    "AutoMpg": (0.0815, 0.1997, 0.1047, 0.1079),
}
TABLE_9 = {
    "ConcreteCS": (0.3925, 0.4180, 0.4033, 0.4076, 0.7194),
    "Abalone": (0.4569, 0.4838, 0.4921, 0.4712, 0.6708),
    "CPUsmall": (0.2928, 0.3120, 0.2882, 0.2994, 0.2138),
    "Bike": (None, 0.7102, 0.6887),
    "Driftdataset_partial": (),
    "Cadata": (),
}
# Its Table 7: the powers of two of C, of lambda1 = lambda2, and of gamma.
TABLE_7 = {
    "Diabetes": (5, 7, -3),
    "Motorcycle": (9, 9, 1),
    "Autoprice": (-9, 9, -6),
    "Servo": (-7, 9, 0),
    "Wisconsin": (-1, 6, -9),
    "AutoMpg": (-5, 9, -3),
}


def two_thirds_power(n_rows, seed, noise=0.5):
    """Formula (32)."""
    random = np.random.default_rng(seed)
    x = random.uniform(-2, 2, n_rows)
    return x[:, None], np.cbrt(x**2) + random.normal(0, noise, n_rows)


def noisy_sinc(n_rows, seed, noise=0.5):
    """Formula (33)."""
    random = np.random.default_rng(seed)
    x = random.uniform(-4 * np.pi, 4 * np.pi, n_rows)
    return x[:, None], np.sinc(x / np.pi) + (0.5 - np.abs(x) / (8 * np.pi)) * random.normal(0, noise, n_rows)


def power_of_two(share, lowest, highest):
    return 2.0 ** (lowest + share * (highest - lowest))


def candidate(method, kernel, point, X, y):
    """The estimator at this point of the unit cube. Each coordinate means the same in every method."""
    shape, strength, balance, tube, spread = point
    total = power_of_two(strength, *STRENGTHS[kernel])
    odds = power_of_two(balance, -4, 4)
    C, squares = total * odds / (1 + odds), total / (1 + odds)
    nu, epsilon = 0.1 + 0.9 * tube, y.std() * power_of_two(tube, 0, -6)
    common = {"scale": "standard", "kernel": kernel, "n_jobs": 1}
    if kernel == "rbf":
        common["gamma"] = power_of_two(shape, -5, 4) / X.shape[1]
    elif kernel == "poly":
        common |= {"gamma": 1.0, "degree": 2 + int(5 * shape)}
    if method == "ε-TSVR":
        return TwinSVR(C=C, lambda2=squares, epsilon=epsilon, **common)
    own = {
        "ν-MADR": {"C": C, "nu": nu, "lambda1": squares / 3, "lambda2": squares / 3},
        "ν-SVR": {"C": total, "nu": nu, "lambda1": 0, "lambda2": 0},
        "LS-SVR": {"C": 0, "lambda1": 0, "lambda2": total},
        "ε-SVR": {"C": total, "epsilon": epsilon, "lambda1": 0, "lambda2": 0},
        "MDR": {
            "C": C,
            "epsilon": epsilon,
            "lambda1": squares * (0.5 - spread),
            "lambda2": 2 * squares * spread,
        },
    }
    return MADRRegressor(**own[method], **common)


def folds(X, y, count):
    parts = KFold(count, shuffle=True, random_state=0).split(X)
    return [((X[train], y[train]), (X[held], y[held])) for train, held in parts]


def squared_error(model, X, y):
    return np.mean((model.predict(X) - y) ** 2)


def tuned(method, kernel, X, y):
    """The best candidate, fitted to the default tolerance on all of these rows."""
    inner = folds(X, y, INNER_FOLDS)

    def validation_error(point):
        model = candidate(method, kernel, point, X, y).set_params(**SEARCH)
        return sum(squared_error(model.fit(*train), *held) for train, held in inner)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        best = min(qmc.Halton(5, seed=0).random(SETTINGS), key=validation_error)
    return candidate(method, kernel, best, X, y).fit(X, y)


def scores(method, kernel, train, held):
    """The mean squared errors on the training and the held-out rows."""
    model = tuned(method, kernel, *train)
    return squared_error(model, *train), squared_error(model, *held)


def compare(title, kernel, cases, published):
    """`cases` gives each set's name and its (training, held-out) pairs."""
    header(title, "NMSE", *METHODS, "ν-MADR less the best other")
    ranks = []
    for name, pairs in cases:
        errors = np.array([[scores(method, kernel, *pair) for method in METHODS] for pair in pairs])
        training, held = (
            errors[..., part] / np.concatenate([pair[part][1] for pair in pairs]).var() for part in (0, 1)
        )
        means = held.mean(axis=0)
        lead = held[:, 0] - held[:, 1 + means[1:].argmin()]
        theirs = [*published[name], *[None] * len(METHODS)][: len(METHODS)]
        cells = [f"**{mean:.4f}**" if mean == means.min() else f"{mean:.4f}" for mean in means]
        row(name, "held out", *cells, f"{lead.mean():+.4f} ± {sem(lead):.4f}")
        row("", "training", *(f"{mean:.4f}" for mean in training.mean(axis=0)), "")
        if any(theirs):
            row("", "paper", *(f"{figure:.4f}" if figure else "" for figure in theirs), "")
        ranks.append(rankdata(means))
    if ranks:
        row("mean rank", "held out", *(f"{rank:.1f}" for rank in np.mean(ranks, axis=0)), "")


def published_settings(folder):
    header("set", "paper's NMSE", "training NMSE", "10-fold NMSE")
    for name, X, y in sets(folder, TABLE_7):
        whole = at_published_settings(name, X, y)
        held = [len(b[1]) * squared_error(at_published_settings(name, *a), *b) for a, b in folds(X, y, 10)]
        figures = TABLE_5[name][0], squared_error(whole, X, y) / y.var(), sum(held) / len(y) / y.var()
        row(name, *(f"{figure:.4f}" for figure in figures))


def at_published_settings(name, X, y):
    C, squares, gamma = 2.0 ** np.array(TABLE_7[name]) / [len(y), len(y), 1]  # the paper has means for sums
    common = {"scale": "standard", "kernel": "rbf", "n_jobs": 1}
    return MADRRegressor(C=C, lambda1=squares, lambda2=squares, gamma=gamma, **common).fit(X, y)


def table_4(folder):
    cases = (
        (name, [(draw(200, seed), draw(400, DRAWS + seed, noise=0)) for seed in range(DRAWS)])
        for name, draw in zip(TABLE_4, (two_thirds_power, noisy_sinc), strict=True)
    )
    compare("Table 4", "rbf", cases, TABLE_4)


def table_5(folder):
    cases = ((name, folds(X, y, OUTER_FOLDS)) for name, X, y in sets(folder, TABLE_5))
    compare("Table 5", "rbf", cases, TABLE_5)


def table_6(folder):
    cases = ((name, folds(X, y, OUTER_FOLDS)) for name, X, y in sets(folder, TABLE_6))
    compare("Table 6", "poly", cases, TABLE_6)


def table_9(folder):
    """Three folds, because the paper trains on two thirds of the rows."""
    compare("Table 9", "linear", ((name, folds(X, y, 3)) for name, X, y in sets(folder, TABLE_9)), TABLE_9)


STUDIES = published_settings, table_4, table_5, table_6, table_9


def run(folder):
    for study in STUDIES:
        study(folder)


if __name__ == "__main__":
    main(STUDIES, __doc__)

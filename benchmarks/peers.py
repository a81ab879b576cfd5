"""The other programs, set to solve epsilon-SVR with C = 1 where they can, and the floor for a pass."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import scipy.sparse as sp
from sklearn.exceptions import ConvergenceWarning
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge, SGDRegressor
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVR

from madr_stream.resources import Resources

from .harness import seconds

EPSILON = 0.25
SVR = {"lambda1": 0, "lambda2": 0, "epsilon": EPSILON, "scale": "none"}

warnings.filterwarnings("ignore", category=ConvergenceWarning)


def svr_objective(model, X, y):
    coef, intercept = np.asarray(model.coef_, float), float(np.ravel(model.intercept_)[0])
    blocks = [slice(start, start + 100_000) for start in range(0, len(y), 100_000)]
    hinges = sum(
        np.maximum(np.abs(y[rows] - X[rows] @ coef - intercept) - EPSILON, 0).sum() for rows in blocks
    )
    return (coef @ coef + intercept**2) / 2 + hinges


def sgd_epoch(X, y, weights=None):
    settings = {"loss": "epsilon_insensitive", "epsilon": EPSILON, "alpha": 1 / len(y), "average": True}
    return SGDRegressor(**settings, max_iter=1, tol=None, random_state=0).fit(X, y, sample_weight=weights)


def linear_svr(X, y, epochs=1000, C=1.0):
    return LinearSVR(C=C, epsilon=EPSILON, max_iter=epochs, dual=True, random_state=0).fit(X, y)


def linear_svr_epochs(X, y, optimum, excess):
    """The fewest epochs, to within a tenth, after which LinearSVR is this near the optimum."""

    def near(epochs):
        return 1 - optimum / svr_objective(linear_svr(X, y, epochs), X, y) <= excess

    too_few, enough = 0, 16
    while enough < 1000 and not near(enough):
        too_few, enough = enough, 2 * enough
    while enough - too_few > max(enough / 10, 1):
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if near(middle) else (middle, enough)
    return enough


def nystroem_ridge(X, y, seed):
    """For standardised columns."""
    features = Nystroem(gamma=1 / X.shape[1], n_components=1000, random_state=seed)
    return make_pipeline(features, Ridge()).fit(X, y)


def floor(X):
    """The seconds that all cores take just to read these rows from memory."""
    threads = Resources.parse().threads
    arrays = [X.data, X.indices] if sp.issparse(X) else [np.asarray(X).ravel("K")]
    parts = [part for array in arrays for part in np.array_split(array.view(np.uint8), threads)]
    with ThreadPoolExecutor(threads) as pool:
        return seconds(lambda: list(pool.map(np.max, parts)))

"""Default fits on real data, beside scikit-learn's. Run: python -m benchmarks.accuracy [FOLDER]"""

import time
import warnings
from unittest.mock import patch

import numpy as np
from scipy.sparse import issparse
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVR

from madr_stream import MADRRegressor
from madr_stream.features import landmarks

from .harness import header, row
from .real_data import by_target, find, large_sets, main, rmse, sets, split

KERNEL_SETS = ("casp", "kin40k", "keggundirected")
ALPHAS = (1, 1 / 3)  # Ridge's default, and the one that matches our default squared terms


def change(ours, theirs):
    return f"{ours / theirs - 1:+.1%}"


def convergence(folder):
    """From each file as it is."""
    header("set", "rows", "features", "passes", "duality gap", "converged")
    for name, path in find(folder).items():
        model = MADRRegressor().fit(path)
        shape = f"{model.model_.summary.rows:,}", f"{model.n_features_in_:,}"
        row(name, *shape, model.n_passes_, f"{model.duality_gap_:.0e}", "yes" if model.converged_ else "no")


def peer_rmse(peer, train, held):
    """Dense columns and the target are standardised. Sparse columns suit the peers best as they are."""
    steps = [peer] if issparse(train[0]) else [StandardScaler(), peer]
    model = TransformedTargetRegressor(make_pipeline(*steps), transformer=StandardScaler())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        return rmse(model.fit(*train).predict(held[0]), held[1])


def linear(folder):
    header("set", "Ridge", "LinearSVR", "default", "default, sorted", "ASGD", "ASGD, sorted")
    for name, X, y in large_sets(folder):
        train, held = split(X, y)
        peers = [peer_rmse(peer, train, held) for peer in (Ridge(), LinearSVR(random_state=0))]
        ours = [
            rmse(MADRRegressor(solver=solver).fit(*rows).predict(held[0]), held[1])
            for solver in ("dcd", "asgd")
            for rows in (train, by_target(*train))
        ]
        row(name, *peers, *(change(each, min(peers)) for each in ours))


def kernel(folder):
    header("set", "converged", "RMSE", "peer's", "change", "MAE", "peer's", "change")
    for name, X, y in sets(folder, KERNEL_SETS):
        train, (held_X, held_y) = split(X, y)
        model = MADRRegressor(C=1, kernel="rbf", gamma="scale").fit(*train)
        same = model.model_.features.kernel
        mapping = Nystroem(gamma=same.gamma, n_components=model.n_components, random_state=0)
        features = mapping.fit_transform(train[0] * same.multiplier)
        held_features = mapping.transform(held_X * same.multiplier)
        peers = (Ridge(alpha).fit(features, train[1]).predict(held_features) for alpha in ALPHAS)
        both = model.predict(held_X), min(peers, key=lambda predicted: rmse(predicted, held_y))
        rmses, maes = [rmse(each, held_y) for each in both], [np.abs(each - held_y).mean() for each in both]
        row(name, "yes" if model.converged_ else "no", *rmses, change(*rmses), *maes, change(*maes))


def landmark_choice(folder, count=1000, more=1100, seeds=3):
    """k-means beside landmarks that are only drawn, and beside more of those, to spend the same time."""
    header("set", f"{count} drawn: RMSE", f"{count} by k-means: RMSE, time", f"{more} drawn: RMSE, time")
    for name, X, y in sets(folder, (*KERNEL_SETS, "Cadata", "CPUsmall", "Bike")):
        splits = [split(X, y, seed) for seed in range(seeds)]
        drawn, *others = (
            np.mean([timed_fit(size, clustered, *pair) for pair in splits], axis=0)
            for size, clustered in ((count, False), (count, True), (more, False))
        )
        row(
            name,
            drawn[0],
            *(f"{change(error, drawn[0])}, {seconds / drawn[1]:.2f}×" for error, seconds in others),
        )


def timed_fit(count, clustered, train, held):
    with patch.object(landmarks, "MOST_CLUSTERED_VALUES", landmarks.MOST_CLUSTERED_VALUES * clustered):
        started = time.process_time()
        model = MADRRegressor(C=1, kernel="rbf", gamma="scale", n_components=count, n_jobs=1).fit(*train)
        seconds = time.process_time() - started
    return rmse(model.predict(held[0]), held[1]), seconds


STUDIES = convergence, linear, kernel, landmark_choice


def run(folder):
    for study in STUDIES:
        study(folder)


if __name__ == "__main__":
    main(STUDIES, __doc__)

"""Rows that repeat with a little noise must not pass for evidence."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from madr_stream import MADRRegressor
from madr_stream.automatic import choice
from madr_stream.automatic.leave_one_out import LeaveOneOutPath
from madr_stream.automatic.near_copies import near_groups
from madr_stream.data import as_dataset
from madr_stream.fit.data_statistics import gather_statistics
from madr_stream.fit.settings import FeatureSettings
from madr_stream.passes.local import Passes
from madr_stream.solvers.design import dense_features
from madr_stream.system.resources import Resources


def subjects(n, d=4, seed=0):
    random = np.random.default_rng(seed)
    X = random.normal(size=(n, d))
    return X, np.sin(X[:, 0]) + X[:, 1] / 2 + random.normal(0, 0.7, n)


def measured(X, y, times, noise=0.01):
    random = np.random.default_rng(1)
    X, y = np.tile(X, (times, 1)), np.tile(y, times)
    return X + random.normal(0, noise, X.shape), y + random.normal(0, 0.05, y.shape)


def groups_of(X, noise=0.3):
    resources, y = Resources.parse("1GB"), (X[:, 0] - X[:, 0].mean()) / X[:, 0].std()
    y += np.random.default_rng(2).normal(0, noise, len(X))
    with as_dataset(X, y, resources=resources) as data, Passes(data, resources) as passes:
        statistics = gather_statistics(passes, FeatureSettings(kernel="rbf"))
        return near_groups(passes, statistics.keys(0))


@pytest.mark.parametrize(
    ("d", "noise", "parameters"),
    [
        (4, 0.01, {"kernel": "rbf"}),
        (4, 0, {"kernel": "matern"}),
        (4, 0.01, {"kernel": "spline"}),
        (100, 0.01, {}),
    ],
)
def test_measuring_each_subject_again_costs_no_accuracy(d, noise, parameters):
    (X, y), (new, truth) = subjects(120, d), subjects(2000, d, seed=3)
    once, again = (
        MADRRegressor(n_components=200, random_state=0, **parameters).fit(*rows)
        for rows in ((X, y), measured(X, y, 4, noise))
    )
    assert np.std(again.predict(new) - truth) < 1.05 * np.std(once.predict(new) - truth)
    assert once.model_.summary.near_copy_groups == 0
    assert again.model_.summary.near_copy_groups == pytest.approx(120, abs=5)


def test_the_report_says_that_rows_were_grouped(cli):
    np.savetxt("rows.csv", np.column_stack(measured(*subjects(80), 3)), delimiter=",")
    command = "train rows.csv --target column5 --kernel rbf --gamma scale --n-components 50 -o m.madr"
    assert "about 80 groups" in cli(command).out
    assert cli("info m.madr --json")["near_copy_groups"] == 80


def test_several_targets_get_the_strengths_that_each_would():
    X, y = measured(*subjects(80), 3)
    model = MADRRegressor(kernel="rbf", gamma="scale", n_components=100, random_state=0)
    assert_allclose(model.fit(X, np.c_[y, -y]).lambda1_, model.fit(X, y).lambda1_, rtol=0.2)


def test_intervals_cover_new_subjects():
    model = MADRRegressor(kernel="rbf", gamma=2.0, C=300, n_components=400, coverage=0.8, random_state=0)
    new, truth = subjects(2000, seed=3)
    lower, upper = model.fit(*measured(*subjects(300), 4)).predict_interval(new).T
    assert 0.7 < np.mean((lower <= truth) & (truth <= upper)) < 0.92


@pytest.mark.parametrize(("n", "times", "d"), [(200, 2, 3), (60, 40, 5), (200, 3, 80), (3000, 4, 8)])
def test_twins_share_a_group(n, times, d):
    groups = groups_of(measured(*subjects(n, d), times, 0.003)[0] * np.arange(1, d + 1) + 1e7).reshape(
        times, n
    )
    assert np.mean(groups == groups[0]) > 0.99 and len(np.unique(groups)) > 0.9 * n


def test_groups_in_a_table_s_nature_are_left_alone():
    random, traits = np.random.default_rng(0), np.repeat(subjects(100, 40)[0], 5, axis=0)
    tables = {
        **{f"{d} independent columns": random.normal(size=(1000, d)) for d in (1, 2, 3, 10)},
        "a series": np.arange(1000.0)[:, None],
        "a factorial design": np.repeat(np.indices((6, 6, 6)).reshape(3, -1).T, 4, axis=0),
        "a panel": np.c_[traits, np.tile(np.arange(5), 100)],
        "subjects with indicators": np.c_[traits, np.repeat(np.eye(100), 5, axis=0)],
    }
    assert [name for name, X in tables.items() if groups_of(X) is not None] == []
    assert groups_of(traits) is not None
    assert groups_of(traits, noise=3) is None  # twins whose targets have little in common


def test_the_error_is_that_of_fits_without_each_group(monkeypatch):
    seen = []
    monkeypatch.setattr(
        choice,
        "LeaveOneOutPath",
        lambda *given, **named: seen.append((*given[:2], named["near"])) or LeaveOneOutPath(*given, **named),
    )
    X, y = measured(*subjects(60), 3)
    MADRRegressor(kernel="rbf", n_components=20, random_state=0).fit(X, y, np.arange(len(y)) % 4 + 1.0)
    design, rows, near = seen[0]
    features = np.c_[dense_features(design.features, design.scaling, rows), np.ones(rows.n_rows)]
    targets, weights, squares = design.scaling.scaled_target(rows), rows.row_weights(), 0.0
    for key in np.unique(rows.keys):
        held = rows.keys == key
        weighted = features.T * weights * ~held
        coef = np.linalg.solve(weighted @ features + np.diag([0.1] * design.size + [0]), weighted @ targets)
        squares += weights[held] @ (targets - features @ coef)[held] ** 2
    assert near and rows.n_rows == len(y)
    assert_allclose(
        LeaveOneOutPath(design, rows, near=True).fit(0.1).error, squares / weights.sum(), rtol=1e-4
    )

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.base import clone
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    ParameterGrid,
    TimeSeriesSplit,
    cross_val_score,
)

from madr_stream import ConvergenceWarning, MADRRegressor, MADRRegressorCV, load_model
from madr_stream.data import as_dataset
from madr_stream.fit.calibration import HoldOut
from madr_stream.passes.local import Passes
from madr_stream.progress import Monitor
from madr_stream.search import fold_fits, validation
from madr_stream.search.folds import make_folds
from tests.fit.test_training import wide

GRID = {"C": [0.03, 10.0], "lambda2": [0.0, 1.0], "lambda1": [0.0]}


def rows(n_rows=150, n_features=6, seed=0):
    random = np.random.default_rng(seed)
    X = random.normal(size=(n_rows, n_features)) * random.uniform(0.1, 30, n_features) + 5
    signal = (X / X.std(axis=0)) @ random.normal(size=n_features)
    return X, 40 + 3 * signal + 6 * random.exponential(size=n_rows)


def split_scores(search):
    return np.array([search.cv_results_[f"split{fold}_test_score"] for fold in range(search.n_splits_)])


def reference(grid, cv, X, y, scoring=None, **settings):
    model = MADRRegressor(tol=1e-8, **settings)
    return GridSearchCV(model, grid, cv=cv, scoring=scoring, refit=False, error_score="raise").fit(X, y)


@pytest.mark.parametrize("n_rows", [60, 9000])  # certified fits, and those that settle
def test_scores_match_grid_search(n_rows):
    X, y = rows(n_rows)
    cv = KFold(3, shuffle=True, random_state=1)
    ours, theirs = MADRRegressorCV(GRID, cv).fit(X, y), reference(GRID, cv, X, y)
    assert ours.cv_results_["params"] == theirs.cv_results_["params"]
    np.testing.assert_allclose(split_scores(ours), split_scores(theirs), atol=1e-3)
    for name in ("mean_test_score", "std_test_score"):
        np.testing.assert_allclose(ours.cv_results_[name], theirs.cv_results_[name], atol=1e-3)
    assert ours.best_score_ == max(ours.cv_results_["mean_test_score"])
    assert ours.cv_results_["rank_test_score"][ours.best_index_] == 1


@pytest.mark.parametrize("folds, splitter", [("contiguous", KFold(4)), ("forward", TimeSeriesSplit(4))])
@pytest.mark.parametrize("scoring", ["neg_mean_absolute_error", "neg_root_mean_squared_error"])
def test_ordered_folds_and_other_scores(folds, splitter, scoring):
    X, y = rows(103)
    grid = [{"epsilon": [0.5, None]}, {"scale": ["standard"], "C": [0.0]}]
    ours = MADRRegressorCV(grid, 4, folds=folds, scoring=scoring).fit(X, y)
    theirs = reference(grid, splitter, X, y, scoring)
    np.testing.assert_allclose(split_scores(ours), split_scores(theirs), rtol=1e-3)
    assert ours.cv_results_["param_scale"].mask.tolist() == [True, True, False]


@pytest.mark.parametrize("seed", range(3))
def test_a_fit_does_not_settle_while_its_tube_moves(seed, monkeypatch):
    monkeypatch.setattr(fold_fits, "SMOOTH_ROWS", 1)  # as on a very large file
    X, y = rows(60_000, seed=seed)
    grid = {"C": [1.0], "lambda1": [0.0], "lambda2": [0.0]}
    quick, tight = (MADRRegressorCV(grid, 3, tol=tol).fit(X, y) for tol in (1e-4, 1e-7))
    np.testing.assert_allclose(split_scores(quick), split_scores(tight), atol=1e-3)


def test_wide_sparse_rows():
    random = np.random.default_rng(0)
    X = sp.random(600, 6000, 0.004, "csr", random_state=0, data_rvs=np.ones)
    X = sp.hstack([X, random.normal(size=(600, 2))], "csr")
    y = X @ random.normal(size=6002) + 0.3 * random.normal(size=600)
    grid = {"C": [0.1, 1.0]}
    ours = MADRRegressorCV(grid, KFold(3)).fit(X, y)
    np.testing.assert_allclose(split_scores(ours), split_scores(reference(grid, KFold(3), X, y)), atol=1e-3)


def test_wide_scores_are_near_exact_ones_from_weak_losses_to_stiff_ones(monkeypatch):
    monkeypatch.setattr(validation.memory, "fits_at_once", lambda *_, **__: 4)  # so that most inherit duals
    X, y = wide(24_000, 30_000)
    grid = {"C": [0], "lambda1": [0], "lambda2": list(np.geomspace(0.01, 3, 8))}
    quick, tight = (MADRRegressorCV(grid, 2, tol=tol).fit(X, y) for tol in (1e-4, 1e-6))
    np.testing.assert_allclose(split_scores(quick), split_scores(tight), atol=1e-3)


@pytest.mark.filterwarnings("error")
def test_a_tube_that_holds_every_row_inherits_nothing(monkeypatch):
    monkeypatch.setattr(validation.memory, "fits_at_once", lambda *_, **__: 1)
    grid = {"C": [1], "epsilon": [0.1, 1e3], "lambda1": [0], "lambda2": [0]}
    assert MADRRegressorCV(grid, 2, max_passes=500).fit(*wide(1000, 6000)).best_params_["epsilon"] == 0.1


def test_exact_kernel_on_unscaled_columns_matches_grid_search():
    X = np.random.default_rng(0).normal(size=(90, 2))
    y = np.sin(2 * X[:, 0]) + 0.1 * X[:, 1]
    grid, settings = {"gamma": [0.1, 1.0], "C": [0.1, 10.0]}, {"kernel": "rbf", "scale": "none"}
    ours = MADRRegressorCV(grid, KFold(3), **settings).fit(X, y)
    theirs = reference(grid, KFold(3), X, y, **settings)
    np.testing.assert_allclose(split_scores(ours), split_scores(theirs), atol=1e-3)


def test_weights_count_in_fits_and_scores():
    X, y = rows()
    weights = np.random.default_rng(1).integers(0, 4, len(y))
    copies = np.repeat(np.arange(len(y)), weights)
    splits = list(KFold(3).split(X))
    repeated = [tuple(np.flatnonzero(np.isin(copies, part)) for part in split) for split in splits]
    weighted = MADRRegressorCV(GRID, splits).fit(X, y, weights)
    plain = MADRRegressorCV(GRID, repeated).fit(X[copies], y[copies])
    np.testing.assert_allclose(split_scores(weighted), split_scores(plain), atol=1e-3)


def test_groups_reach_the_splitter():
    X, y = rows()
    groups = np.arange(len(y)) % 7
    ours = MADRRegressorCV(GRID, GroupKFold(3)).fit(X, y, groups=groups)
    listed = MADRRegressorCV(GRID, list(GroupKFold(3).split(X, y, groups))).fit(X, y)
    np.testing.assert_array_equal(split_scores(ours), split_scores(listed))


@pytest.mark.parametrize("n_rows", [5, 101, 600_001])
def test_hashed_folds_are_equal_parts_that_pickle(n_rows):
    numbers = np.arange(n_rows)
    folds = pickle.loads(pickle.dumps(make_folds("hash", 5, n_rows, 3)))
    held = np.array([fold.test(numbers) for fold in folds])
    assert (held.sum(axis=0) == 1).all() and np.ptp(held.sum(axis=1)) <= 1 + n_rows // 1000
    assert all((fold.train(numbers) != mask).all() for fold, mask in zip(folds, held, strict=True))


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_a_folds_models_owe_nothing_to_its_held_out_targets(kernel, monkeypatch):
    X, y = rows(6000, 3)
    models, scores = [], validation.HeldOutScores
    monkeypatch.setattr(validation, "HeldOutScores", lambda *each: models.append(each[1]) or scores(*each))
    # So that some start warm, and neither a fit's memory nor its rounding depends on the other folds.
    monkeypatch.setattr(
        validation.memory, "fits_at_once", lambda *_, with_row_state: 1 if with_row_state else 3
    )
    held = make_folds("hash", 3, len(y), 0)[0].test(np.arange(len(y)))
    for targets in (y, np.where(held, -y, y)):
        MADRRegressorCV(GRID, 3, kernel=kernel, gamma="scale", n_components=10).fit(X, targets)
    first, second = np.split(np.array(models)[..., :-1], 2)  # the best epsilon is not unique
    np.testing.assert_allclose(first[::3], second[::3], atol=1e-7)
    assert np.abs(first[1] - second[1]).max() > 0.01


def test_a_folds_metric_owes_nothing_to_its_held_out_targets(monkeypatch):
    X, y = rows(300, 3)
    y = np.sin(3 * X[:, 0] / X[:, 0].std()) + 0.01 * y
    gammas, prepare = [], validation.prepare
    monkeypatch.setattr(validation, "prepare", lambda *each: gammas.append(each[2].gamma) or prepare(*each))
    held = make_folds("hash", 3, len(y), 0)[0].test(np.arange(len(y)))
    for targets in (y, np.where(held, y + 0.01 * X[:, 1], y)):
        MADRRegressorCV({"gamma_factor": [1, 2]}, 3, kernel="rbf", n_components=50).fit(X, targets)
    first, second = np.split(np.array(gammas), 2)
    np.testing.assert_array_equal(first[:2], second[:2])
    np.testing.assert_array_equal(2 * first[0], first[1])
    assert (first[2] != second[2]).any()


def test_with_few_rows_for_each_landmark_the_scores_are_those_of_real_fits():
    X = np.random.default_rng(0).normal(size=(250, 4))
    y, settings = np.sin(2 * X[:, 0]) * X[:, 1], {"kernel": "matern", "gamma": "scale", "n_components": 200}
    settings |= {"lambda1": 100, "lambda2": 100}
    expected = cross_val_score(MADRRegressor(C=0, **settings), X, y, cv=KFold(5)).mean()
    assert MADRRegressorCV({"C": [0]}, KFold(5), **settings).fit(X, y).best_score_ == pytest.approx(
        expected, abs=1e-3
    )


def test_leave_one_out_gives_way_to_folds_if_the_metric_is_learned():
    with pytest.warns(UserWarning, match="the metric is learned from rows"):
        assert MADRRegressorCV({"C": [1.0]}, "loo", kernel="rbf").fit(*rows(60)).n_splits_ == 5
    assert MADRRegressorCV({"C": [1.0]}, "loo", kernel="rbf", gamma=0.5).fit(*rows(60)).n_splits_ == 1


def test_the_search_never_sees_the_calibration_rows():
    X, y = rows(400)
    other_X, other_y = X.copy(), y.copy()
    held = HoldOut.of(len(y), 0.8, 0).held(0, len(y))
    other_X[held], other_y[held] = 3 * X[held], -y[held]
    search = MADRRegressorCV({"kernel": ["linear", "rbf"]}, 3, coverage=0.8, n_components=20)
    first, second = clone(search).fit(X, y), clone(search).fit(other_X, other_y)
    np.testing.assert_allclose(split_scores(first), split_scores(second), atol=1e-6)
    assert first.predict_interval(X[:1])[0, 0] > second.predict_interval(X[:1])[0, 0]


def test_more_settings_take_no_more_passes(monkeypatch):
    X, y = rows(20_000)
    counts, run = [], Passes.run
    monkeypatch.setattr(Passes, "run", lambda *each: counts.append(1) or run(*each))
    MADRRegressorCV({"C": np.geomspace(0.01, 3, 20)}).fit(X, y)
    assert len(counts) <= 16


def test_little_memory_gives_the_same_scores():
    X, y = rows(700, 330)
    grid = {"C": [0.0, 0.1, 0.3]}
    roomy, tight = (MADRRegressorCV(grid, 4, memory=size).fit(X, y) for size in ("1GB", "16MB"))
    np.testing.assert_allclose(split_scores(tight), split_scores(roomy), atol=1e-3)


def test_the_final_model_is_a_plain_fit_and_loads_as_one(tmp_path):
    X, y = rows()
    search = MADRRegressorCV(GRID, nu=0.3).fit(X, y)
    plain = MADRRegressor(nu=0.3, outliers="skip", **search.best_params_).fit(X, y)
    search.save(tmp_path / "m.madr")
    loaded = load_model(tmp_path / "m.madr")
    assert type(loaded) is MADRRegressor and loaded.get_params() == plain.get_params()
    assert search.converged_ and search.duality_gap_ <= 1e-4 and not hasattr(search, "partial_fit")
    for model in (search, search.best_estimator_, loaded, pickle.loads(pickle.dumps(search))):
        np.testing.assert_array_equal(model.predict(X), plain.predict(X))


@pytest.mark.parametrize(
    ("given", "searched"),
    [({}, "gamma_factor"), ({"gamma": "scale"}, "gamma_factor"), ({"scale": "standard"}, "gamma")],
)
def test_the_default_grid_covers_gamma_and_keeps_what_the_user_set(given, searched):
    X = np.random.default_rng(0).normal(size=(120, 2))
    y = np.sin(4 * X[:, 0])
    search = MADRRegressorCV(cv=2, kernel="rbf", C=0.0, **given).fit(X, y)
    assert set(search.best_params_) == {"lambda1", "lambda2", searched} and search.best_estimator_.C == 0
    assert np.max(search.gamma_) > 0.5 and search.best_score_ > 0.5


def test_fits_that_stop_short_are_reported():
    with pytest.warns(ConvergenceWarning) as caught:
        MADRRegressorCV({"C": [50.0]}, max_passes=1).fit(*rows())
    assert "5 of the search's 5 fits" in str(caught[0].message)


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"cv": 1}, "cv must be"),
        ({"cv": "5"}, "cv must be"),
        ({"cv": 200}, "at least 200 rows"),
        ({"cv": []}, "no splits"),
        ({"cv": [([0, 0, 1], [2])]}, "twice"),
        ({"cv": [([0, 1], [999])]}, "among the 150"),
        ({"cv": [([0, 1], [])]}, "holds out no row"),
        ({"cv": KFold(), "folds": "forward"}, "needs a number"),
        ({"param_grid": {"C": 1}}, "list of values for C"),
        ({"param_grid": {"C": []}}, "list of values for C"),
        ({"param_grid": {"C": iter([1, 2])}}, "list of values for C"),
        ({"param_grid": []}, "empty"),
        ({"param_grid": {"C": [-1]}}, "C must be"),
        ({"param_grid": {"alpha": [1]}}, "no parameter alpha"),
        ({"param_grid": {"coverage": [0.5]}}, "calibration rows"),
        ({"param_grid": dict.fromkeys(["C", "nu", "lambda1"], range(1000))}, "more than 100,000"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        MADRRegressorCV(**settings).fit(*rows())


def test_a_missing_value_is_named():
    X, y = rows()
    X[77, 2] = np.nan
    with pytest.raises(ValueError, match="row 77"):
        MADRRegressorCV(GRID).fit(X, y)


def test_tune_command(cli, tmp_path):
    report = cli("tune data.h5 --grid C=0.001,1 --grid lambda2=0,1 --lambda1 0 --cv 3 --json --plot s.png")
    results = report["cv_results"]
    assert results["params"] == list(ParameterGrid({"C": [0.001, 1], "lambda2": [0, 1]}))
    assert report["best_params"] == results["params"][np.argmax(results["mean_test_score"])]
    assert report["converged"] and report["best_params"]["C"] == load_model("data.madr").C
    assert (tmp_path / "s.png").read_bytes().startswith(b"\x89PNG")


def test_tune_prints_a_table_and_keeps_given_options(cli):
    header, best, *_ = cli("tune data.csv -C 1 --cv 2").out.splitlines()
    assert header.split() == ["rank", "lambda1", "lambda2", "R2", "RMSE", "MAE"]
    assert best.startswith("1 ") and best.count("+-") == 3


@pytest.mark.parametrize("words", ["--grid C", "--grid c=1", "--grid C=1,x", "--grid C=1 -C 2", "--cv 1"])
def test_tune_refuses_bad_usage(cli, words):
    assert len(cli(f"tune data.h5 {words}", code=2).err.splitlines()) == 1


def test_the_default_grid_is_extended_past_an_edge_and_counts_its_settings():
    class Counting(Monitor):
        added = done = 0

        def settings_added(self, count):
            self.added += count

        def settings_done(self, count):
            self.done += count

    X = np.random.default_rng(0).normal(size=(300, 3))
    y, X[:, 1] = X[:, 1].copy(), X[:, 0] + 1e-3 * X[:, 1]  # only a very strong loss finds the difference
    search, monitor = MADRRegressorCV(), Counting()
    with as_dataset(X, y, resources=search._resources()) as dataset:
        search._fit_dataset(dataset, monitor)
    assert search.best_params_["lambda2"] > 4**5 and search.best_score_ > 0.999
    assert 30 < monitor.added == len(search.cv_results_["params"]) == pytest.approx(monitor.done)


def test_the_default_grid_follows_the_weights_unit_and_leaves_given_values_alone():
    X, y = rows()
    plain, light = (MADRRegressorCV(C=0.0).fit(X, y, np.full(len(y), unit)) for unit in (1, 1e-6))
    assert light.best_score_ == pytest.approx(plain.best_score_, abs=1e-4)
    assert "C" not in MADRRegressorCV(C=1.0).fit(X, y).best_params_

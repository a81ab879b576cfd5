"""Searches with kernel="spline" and kernel="auto"."""

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.model_selection import GridSearchCV, KFold

from madr_stream import MADRRegressor, MADRRegressorCV, WildValueWarning, load_model
from madr_stream.errors import ParameterError
from tests.spline_helpers import AUTO, NOISE, SPLINE, bent, error, rough_metrics, visits  # noqa: F401

RMSE = "neg_root_mean_squared_error"


def test_folds_score_as_separate_fits_do():
    X, y = bent(600)
    grid = {"strength": [0.3, 30.0, "auto"]}
    ours = MADRRegressorCV(grid, KFold(2), scoring=RMSE, **SPLINE).fit(X, y)
    theirs = GridSearchCV(MADRRegressor(**SPLINE), grid, cv=KFold(2), scoring=RMSE, refit=False).fit(X, y)
    np.testing.assert_allclose(*(each.cv_results_["mean_test_score"] for each in (ours, theirs)), rtol=0.02)


def test_no_held_out_target_has_a_say_in_a_fold_s_splines(monkeypatch):
    from madr_stream.search import splines

    found, choose = [], splines.choose
    monkeypatch.setattr(splines, "choose", lambda *given: found.append(choose(*given)) or found[-1])
    X, y = bent(400)
    split = [(np.arange(200), np.arange(200, 400))]
    for held in (y[200:], 5 * np.cos(9 * X[200:, 2])):
        MADRRegressorCV({"C": [1.0]}, split, **SPLINE).fit(X, np.append(y[:200], held))
    assert found[0].splines == found[1].splines and found[0].splines.terms


def test_the_default_grid_lies_around_the_automatic_strength():
    X, y = bent(800)
    search, plain = MADRRegressorCV(cv=2, **SPLINE).fit(X, y), MADRRegressor(**SPLINE).fit(X, y)
    assert any(each["C"] == pytest.approx(plain.C_, rel=0.01) for each in search.cv_results_["params"])
    assert error(search, *bent(2000, 1)) < 1.02 * error(plain, *bent(2000, 1))


def test_more_pairs_are_tried_if_all_were_taken():
    X = np.random.default_rng(0).uniform(-1, 1, (600, 8))
    y = (X[:, ::2] * X[:, 1::2]).sum(axis=1) + 0.1 * np.random.default_rng(1).normal(size=600)
    search = MADRRegressorCV(cv=2, kernel="spline")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MADRRegressor, "interactions", 2)  # as if that were the default
        search.set_params(interactions=2).fit(X, y)
    assert search.best_params_["interactions"] == 5 and search.best_score_ > 0.9


@pytest.mark.parametrize("copies", [1, 2])
def test_each_kind_in_a_grid_has_its_own_form_of_a_table_on_the_same_folds(copies):
    X, y = visits(450, days=range(10), shops=range(30))
    X, y = X.iloc[np.arange(450).repeat(copies)], y.repeat(copies)
    y[0] = 1e6

    def scores(*kernels):
        search = MADRRegressorCV({"kernel": kernels}, 3, scoring=RMSE, interactions=0, n_components=20)
        with pytest.warns(WildValueWarning):
            return -search.fit(X, y).cv_results_["mean_test_score"]

    linear, spline, _ = scores("linear", "spline", "poly")
    assert NOISE < spline < 0.4 * linear
    assert spline == pytest.approx(scores("spline")[0], rel=0.15)
    assert linear == pytest.approx(scores("linear")[0], rel=0.15)


def test_a_mixed_grid_calibrates_on_rows_that_it_never_saw():
    X, y = visits(1500, shops=range(30))
    search = MADRRegressorCV({"kernel": ["poly", "spline"]}, 2, coverage=0.9, interactions=0, n_components=20)
    assert search.fit(X, y).kernel_ == "spline"
    assert search.evaluate(*visits(2000, 1, shops=range(30)))["coverage"] == pytest.approx(0.9, abs=0.05)


def test_leave_one_out_is_not_trusted_with_splines():
    X, y = bent(200)
    with pytest.warns(UserWarning, match="splines are chosen from rows"):
        search = MADRRegressorCV({"C": [1.0]}, "loo", **SPLINE).fit(X, y)
    assert search.n_splits_ == 5
    with pytest.raises(ParameterError, match="splines were chosen from the targets"):
        search.best_estimator_.leave_one_out(X, y)


def test_auto_settles_the_kind_and_tunes_it():
    search = MADRRegressorCV(cv=2, folds="forward", scoring=RMSE, **AUTO).fit(*bent(900))
    assert search.kernel_ == search.best_estimator_.kernel == "spline"
    assert search.model_.summary.kinds[0]["parameters"] == {"kernel": "spline"}
    assert 1 < error(search, *bent(4000, 1)) < -search.best_score_ / NOISE < 1.4


@pytest.mark.parametrize(
    "options", ["--kernel spline --time day --log-target", "--kernel auto --n-components 20 --groups shop"]
)
def test_the_command_holds_out_rows(cli, options):
    X, y = visits(900, shops=range(40))
    y = bent(900)[1]
    X.assign(y=np.exp(y / 3)).to_csv("visits.csv", index=False)
    facts = cli(f"tune visits.csv --target y --interactions 0 --cv 2 --holdout 0.2 --json {options}")
    assert facts["holdout"]["r2"] > 0.8 and facts["best_score"] > 0.7
    assert load_model("visits.madr").model_.summary.rows + facts["holdout"]["rows"] == 900


@pytest.mark.parametrize("parameters", [{"solver": "asgd"}, {"scale": "none"}, {"warm_start": True}])
def test_other_settings_on_weighted_sparse_rows(parameters):
    (X, y), weights = bent(1500), np.arange(1500) % 3 / 100
    search = MADRRegressorCV(cv=2, **SPLINE, **parameters).fit(
        sp.csr_array(X), y + 5 * (weights == 0), weights
    )
    assert error(search, *bent(2000, 1)) < 1.25

"""Wild values are skipped, heavy tails are not, and kept ones do not blunt the stopping rule."""

import warnings

import numpy as np
import pytest
import scipy.sparse as sp

from madr_stream import TPISVR, MADRRegressor, MADRRegressorCV, WildValueWarning
from tests.automatic.test_choice import claims, linear, rmse
from tests.fit.test_training import wide

pytestmark = pytest.mark.filterwarnings("error")


def spoiled(array, place, value):
    array = array.copy()
    array[place] = value
    return array


@pytest.mark.parametrize("rows", [[0], [1234], slice(3, None, 100)], ids=["first", "one", "1%"])
@pytest.mark.parametrize("code", [-999, 1e9, 3e38])
@pytest.mark.parametrize("case", ["linear", "rbf", "wide"])
def test_wild_targets_give_the_model_of_the_other_rows(case, code, rows):
    X, y = wide(4000, 3000) if case == "wide" else linear(4000, 5, 2)[:2]
    settings = {"kernel": "rbf", "n_components": 60} if case == "rbf" else {}
    count, first = len(y[:3000][rows]), np.arange(3000)[rows][0]
    with pytest.warns(
        WildValueWarning, match=rf"skipped {count} row.* in the target at X, row {first} .*keep"
    ) as caught:
        model = MADRRegressor(**settings).fit(X[:3000], spoiled(y[:3000], rows, code))
    assert len(caught) == 1 and (model.n_skipped_, model.outliers_) == (count, "skip")
    clean = MADRRegressor(**settings).fit(X[:3000], y[:3000])
    assert rmse(model, X[3000:], y[3000:]) < 1.03 * rmse(clean, X[3000:], y[3000:])


@pytest.mark.parametrize("layout", [np.asarray, np.float32, sp.csr_array])
@pytest.mark.parametrize(("n", "row"), [(40, 7), (3000, 0), (300_000, 200_001)])
def test_a_wild_feature_is_skipped_in_any_layout(n, row, layout):
    X, y, *_ = linear(n, 4, 2)
    with pytest.warns(WildValueWarning, match=f"-999 in column 2 at X, row {row}"):
        model = MADRRegressor().fit(layout(spoiled(X, (row, 2), -999)), y)
    without = MADRRegressor().fit(np.delete(X, row, 0), np.delete(y, row))
    np.testing.assert_allclose(model.coef_, without.coef_, atol=0.01)


def test_rows_that_are_all_sentinels_do_not_explain_each_other():
    X, y, *_ = linear(2000, 4, 2)
    with pytest.warns(WildValueWarning):
        assert MADRRegressor().fit(spoiled(X, slice(5), -999), spoiled(y, slice(5), -999)).n_skipped_ == 5


def test_a_sentinel_among_claims_is_skipped():
    X, y = claims()
    with pytest.warns(WildValueWarning):
        assert MADRRegressor().fit(X, spoiled(y, slice(None, None, 100), 1e9)).n_skipped_ == 400


@pytest.mark.parametrize("n", [30, 300, 5000, 100_000])
def test_heavy_tails_indicators_and_mostly_zero_columns_lose_no_row(n):
    for seed in range(3 if n > 5000 else 20):
        random = np.random.default_rng(seed)
        rare = random.random((n, 3)) < [0.001, 0.02, 0.1]
        X = np.column_stack(
            [random.lognormal(0, 2, (n, 6)), rare, rare * random.lognormal(5, 1, (n, 3)), 999 - rare]
        )
        for y in (
            random.lognormal(0, 2, n),
            rare[:, 2] * random.lognormal(7, 1.5, n),
            1.0 * (np.arange(n) == 3),
        ):
            assert MADRRegressor(tol=0.01).fit(X, y).n_skipped_ == 0


@pytest.mark.parametrize("layout", [np.asarray, sp.csr_array])
def test_far_targets_that_the_features_explain_are_kept(layout):
    X, y, *_ = linear(3000, 4, 5)
    flag = np.arange(3000) % 300 == 0
    assert MADRRegressor().fit(layout(np.column_stack([X, flag])), y + 1e4 * flag).n_skipped_ == 0
    X[5], y[5] = 2000 * X[np.argmax(y)], 2000 * y.max()
    assert MADRRegressor().fit(layout(X), y).n_skipped_ == 0


def test_given_values_keep_wild_rows_unless_asked():
    X, y, *_ = linear(500, 4, 2)
    y[9] = 1e4
    assert MADRRegressor(C=1).fit(X, y).n_skipped_ == MADRRegressor(outliers="keep").fit(X, y).n_skipped_ == 0
    with pytest.warns(WildValueWarning):
        model = MADRRegressor(C=1, outliers="skip").fit(X, y)
    assert model.objective_ == pytest.approx(
        MADRRegressor(C=1).fit(np.delete(X, 9, 0), np.delete(y, 9)).objective_, rel=1e-4
    )
    assert model.leave_one_out(X, y)["loo_rmse"] < 1.1


def test_searches_and_calibration_skip_them_with_one_warning():
    X, y, *test = linear(2000, 4, 2)
    y[::150] = 99999
    for model in (
        MADRRegressorCV(coverage=0.9),
        MADRRegressorCV({"C": [0.1, 1]}, coverage=0.9),
        TPISVR(coverage=0.9),
    ):
        with pytest.warns(WildValueWarning) as caught:
            scores = model.fit(X, y).evaluate(*test)
        assert len(caught) == 1 and model.n_skipped_ == 14 and getattr(model, "best_score_", 1) > 0.6
        assert scores["rmse"] < 1.05 and scores["coverage"] == pytest.approx(0.9, abs=0.04)


@pytest.mark.parametrize("rows", [[2], [25_000], slice(7, None, 100)], ids=["early", "late", "1%"])
@pytest.mark.parametrize("case", ["tall", "wide", "after a fit"])
def test_a_stream_skips_them_with_one_warning(case, rows):
    X, y = wide(32_000, 3000) if case == "wide" else linear(32_000, 20, 2)[:2]

    def streamed(y):
        model = MADRRegressor(memory="32MB")
        for start in range(0, 30_000, 2000):
            add = model.fit if case == "after a fit" and not start else model.partial_fit
            add(X[start : start + 2000], y[start : start + 2000])
            model.predict(X[:1]) if start < 6000 else None
        return model, rmse(model, X[30_000:], y[30_000:])

    with pytest.warns(WildValueWarning) as caught:
        model, error = streamed(np.append(spoiled(y[:30_000], rows, -99999), y[30_000:]))
    assert error < 1.03 * streamed(y)[1] and model.n_skipped_ == len(y[:30_000][rows])
    assert len(caught) <= 1 + (case == "after a fit")


def test_a_stream_that_moves_far_is_followed():
    X, y, *_ = linear(200_000, 4, 2)
    model = MADRRegressor(memory="16MB").partial_fit(X, y)
    for start in range(0, 4000, 1000):
        model.partial_fit(X[start : start + 1000], y[start : start + 1000] + 1e4)
    assert model.n_skipped_ == 0


def test_the_command_names_the_column_and_counts_the_rows(cli):
    with open("data.csv", "a") as file:
        file.write("1,-999,0,4\n")
    with warnings.catch_warnings():
        warnings.simplefilter("default")
        printed = cli("train data.csv")
    assert (
        "-999 in column 'height' at data.csv, row 300" in printed.err
        and "1 row with wild values" in printed.out
    )
    assert cli("info data.madr --json")["rows"] == 300
    assert cli("train data.csv --outliers keep --json")["rows"] == 301


@pytest.mark.parametrize("code", [1e4, 1e9])
@pytest.mark.parametrize("settings", [{"C": 1}, {"lambda1": 0, "lambda2": 0}, {"C": 0}], ids=str)
@pytest.mark.parametrize("case", ["tall", "wide", "rbf"])
def test_a_kept_wild_row_does_not_blunt_the_stopping_rule(case, settings, code):
    X, y = wide(2000, 3000) if case == "wide" else linear(4000, 8, 2)[:2]
    settings = settings | ({"kernel": "rbf", "n_components": 25} if case == "rbf" else {})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model, tight = (
            MADRRegressor(tol=tol, max_passes=60 if case == "rbf" else 400, **settings).fit(
                X, spoiled(y, 0, code)
            )
            for tol in (1e-4, 1e-12)
        )
    optimum = tight.predict(X[1:])
    assert not model.converged_ or rmse(model, X[1:], optimum) < 0.01 * optimum.std()
    assert model.converged_ or case == "wide"


def test_a_rare_indicator_with_noise_on_it_loses_no_row():
    random = np.random.default_rng(0)
    X = np.column_stack(
        [random.normal(size=5000), (random.random(5000) < 0.01) + random.normal(0, 1e-3, 5000)]
    )
    y = X[:, 0] + random.normal(size=5000)
    assert MADRRegressor().fit(X, y).n_skipped_ == 0
    X[far := X[:, 1] > 0.5, 1] = -999
    with pytest.warns(WildValueWarning):
        assert MADRRegressor().fit(X, y).n_skipped_ == np.count_nonzero(far)

"""`kernel="spline"`, from the rows to the model."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from madr_stream import MADRRegressor, load_model
from madr_stream.automatic.splines import selection
from madr_stream.errors import BudgetError, DataError, ParameterError, WildValueWarning
from tests import reference
from tests.features.test_splines import features

pytestmark = pytest.mark.filterwarnings("error")


def curved(n, d=5, seed=0, noise=0.2):
    random = np.random.default_rng(seed)
    X = random.uniform(-2, 2, (n, d))
    return X, np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] + 0.5 * X[:, 3] + noise * random.normal(size=n)


def shops(n, seed=0):
    """Each shop's sales grow at its own rate, and are higher at weekends in proportion to its size."""
    random, fixed = np.random.default_rng(seed), np.random.default_rng(0)
    shop, day, price = random.integers(0, 20, n), random.integers(0, 700, n), random.uniform(1, 5, n)
    date, (size, growth) = (
        pd.Timestamp("2020-01-01") + pd.to_timedelta(day, "D"),
        fixed.uniform(1, 5, (2, 20)),
    )
    y = size[shop] * (1 + (date.day_of_week > 4)) + growth[shop] * day / 700 + 4 / price
    gaps = random.random(n) < 0.05
    frame = pd.DataFrame(
        {"shop": [f"s{k}" for k in shop], "date": date, "price": np.where(gaps, np.nan, price)}
    )
    return frame, np.where(gaps, y - 4 / price, y) + 0.2 * random.normal(size=n)


def spline(**parameters):
    return MADRRegressor(kernel="spline", **parameters)


def error(model, X, y):
    return np.sqrt(np.mean((model.predict(X) - y) ** 2))


def pairs(model):
    terms = model.model_.splines.terms
    return {tuple(sorted(basis.variable for basis in term.bases)) for term in terms if len(term.bases) > 1}


@pytest.mark.parametrize(
    "parameters", [{}, {"C": 3.0, "lambda1": 0.0, "lambda2": 0.1}, {"C": 1.0, "scale": "none"}]
)
def test_it_reaches_the_optimum_for_the_features_that_it_chose(parameters):
    X, y = curved(400)
    weights = np.random.default_rng(0).integers(1, 4, 400)
    model = spline(tol=1e-6, **parameters).fit(X, y, weights)
    Z, fitted = features(model.model_.splines, X), model.model_.prediction
    coef, intercept = fitted.coef, fitted.intercept
    if parameters.get("scale") != "none":
        centre, mean = np.average(Z, 0, weights), np.average(y, weights=weights)
        unit = np.sqrt(np.average((y - mean) ** 2, weights=weights))
        Z, y, coef, intercept = (
            Z - centre,
            (y - mean) / unit,
            coef / unit,
            (intercept + coef @ centre - mean) / unit,
        )
    loss = {"C": model.C_, "lambda1": model.lambda1_, "lambda2": model.lambda2_, "weights": weights}
    optimum = reference.madr_optimum(Z, y, **loss)[2]
    assert pairs(model) and model.converged_
    assert reference.madr_objective(Z, y, coef, intercept, **loss) == pytest.approx(optimum, rel=3e-6)
    assert model.objective_ == pytest.approx(optimum, rel=3e-6)


def test_it_finds_the_curves_and_the_pair_in_any_storage_and_units():
    (X, y), (new, truth) = curved(4000), curved(2000, seed=1)
    model = spline().fit(X, y)
    assert error(model, new, truth) < 0.21 and pairs(model) == {(1, 2)}
    assert model.kernel_ == "spline" and not hasattr(model, "coef_")
    units, origins = np.array([1e-30, 1e9, 1, 1, 1e40]), np.array([0, 1e15, 3, 0, 0])
    others = [
        spline(n_jobs=1).fit(sp.csr_array(X), y).predict(new),
        spline().fit(X.astype(np.float32), y).predict(sp.csr_array(new)),
        spline().fit(X * units + origins, 1e-50 * y).predict(new * units + origins) * 1e50,
        spline().fit(X, y, np.full(len(y), 1e-4)).predict(new),
    ]
    assert np.std(np.array(others) - model.predict(new), axis=1).max() < 0.02


def test_a_table_is_fitted_saved_and_read_by_row(tmp_path):
    (frame, y), (new, truth) = shops(8000), shops(1000, seed=1)
    model = spline().fit(frame, y)
    assert error(model, new, truth) < 0.22 < 0.6 < error(MADRRegressor().fit(frame, y), new, truth)
    model.save(tmp_path / "m.madr")
    for copy in load_model(tmp_path / "m.madr"), pickle.loads(pickle.dumps(model)):
        np.testing.assert_array_equal(copy.predict(new[new.columns[::-1]]), model.predict(new))
    assert model.predict(new.iloc[0].to_dict()) == pytest.approx(model.predict(new)[:1])
    stranger = model.predict({"shop": "new", "date": "2021-06-02", "price": 2.0})
    assert np.quantile(y, 0.2) < stranger[0] < np.quantile(y, 0.8)


def test_later_dates_and_larger_values_are_predicted():
    frame, y = shops(8000)
    late = (frame.date > "2021-10-01").to_numpy()
    assert error(spline().fit(frame[~late], y[~late]), frame[late], y[late]) < 0.4
    X, y = curved(3000)
    far = X[:100] + [0, 0, 0, 50, 0]
    np.testing.assert_allclose(spline().fit(X, y).predict(far), y[:100] + 25, atol=1)
    assert np.abs(spline().fit(X, y).predict(X[:100] + [1e9, 0, 0, 0, 0])).max() < 20  # a curve's line ends


@pytest.mark.parametrize(("n", "d", "slope"), [(40, 3, 0), (300, 20, 0), (60, 5, 1), (2000, 10, 1)])
def test_it_loses_nothing_where_there_is_no_curve(n, d, slope):
    errors = np.zeros(2)
    for seed in range(6):
        random = np.random.default_rng(seed)
        X = random.normal(size=(n + 2000, d))
        y = slope * X @ random.normal(size=d) + random.standard_t(5, len(X))
        errors += [error(each.fit(X[:n], y[:n]), X[n:], y[n:]) for each in (spline(), MADRRegressor())]
    assert errors[0] < 1.01 * errors[1]


@pytest.mark.parametrize("phase", [0, 2, 4])
def test_a_season_recurs(phase):
    day = np.arange(790)
    frame = pd.DataFrame({"date": pd.Timestamp("2018-01-01") + pd.to_timedelta(day, "D")})
    y = 0.05 * day + 10 * np.sin(day / 58.13 + phase) + np.random.default_rng(0).normal(size=790)
    assert error(spline().fit(frame[:730], y[:730]), frame[730:], y[730:]) < 1.25


def test_a_forecast_goes_on_from_the_last_level_though_each_date_has_its_own_effect():
    random, day = np.random.default_rng(0), np.arange(6000) // 20
    frame = pd.DataFrame({"date": pd.Timestamp("2021-05-01") + pd.to_timedelta(day, "D")})
    y = 6 * np.tanh(day / 60) + 2 * (frame.date.dt.day_of_week > 4) + random.normal(size=6000)
    y, late = y.to_numpy() + random.normal(size=300)[day] / 4, day >= 270
    assert error(spline().fit(frame[~late], y[~late]), frame[late], y[late]) < 1.2


def test_one_year_of_many_rows_shows_the_season():
    day = np.arange(9000) // 16
    frame = pd.DataFrame({"date": pd.Timestamp("2021-05-01") + pd.to_timedelta(day, "D")})
    y, late = 5 * np.sin(day / 58.13) + np.random.default_rng(0).normal(size=9000), day >= 365
    assert error(spline().fit(frame[~late], y[~late]), frame[late], y[late]) < 1.6


def test_a_missing_time_gets_no_hour_and_no_season():
    days = np.random.default_rng(0).uniform(0, 800, 3000)
    frame = pd.DataFrame({"time": pd.Timestamp("2021-01-01") + pd.to_timedelta(days, "D")})
    y = -4 * np.cos(2 * np.pi * days) - 4 * np.cos(days / 58.13) + np.random.default_rng(1).normal(size=3000)
    assert abs(spline().fit(frame, y).predict({"time": None})[0] - y.mean()) < 2  # noon in June has 8


def test_noisy_rows_in_heavy_tails_are_no_evidence_for_pairs():
    errors = np.zeros(2)
    for seed in range(4):
        random = np.random.default_rng(seed)
        X = np.exp(2 * random.normal(size=(12_000, 5)))
        y = X @ random.uniform(0.5, 1.5, 5) * (1 + 0.3 * random.normal(size=len(X)))
        fits = spline(outliers="keep"), MADRRegressor(outliers="keep")
        errors += [error(each.fit(X[:2000], y[:2000]), X[2000:], y[2000:]) for each in fits]
    assert errors[0] < 1.03 * errors[1]


def test_rare_columns_close_columns_and_uneven_weights_keep_their_lines():
    random = np.random.default_rng(0)
    X = sp.random(30_000, 60, 3e-4, "csr", random_state=0, data_rvs=np.ones)
    y = X @ random.normal(size=60) + 0.01 * random.normal(size=30_000)
    assert error(spline(memory="16MB", outliers="keep").fit(X, y), X, y) < 0.011
    X = random.normal(size=(2000, 4))
    close = np.column_stack([X[:, 0], X[:, 0] + 0.003 * X[:, 1]])
    assert error(spline().fit(close, X[:, 1] + 0.1 * X[:, 2]), close, X[:, 1]) < 0.02
    weights = np.exp(4 * random.normal(size=2000))
    assert error(spline().fit(X[:, :3], X[:, 0] + 0.1 * X[:, 3], weights), X[:, :3], X[:, 0]) < 0.15
    weights = np.append(1e4, np.ones(1999))
    assert error(spline().fit(X[:, :3], X[:, 0] + X[:, 3], weights), X[:, :3], X[:, 0]) < 0.55


def test_a_panel_with_hardly_any_noise_is_certified():
    random, (unit, year) = np.random.default_rng(0), np.divmod(np.arange(4000), 40)
    y = np.exp(
        random.normal(size=100)[unit]
        + np.cumsum(random.normal(size=(100, 40)), axis=1).cumsum(1).ravel() / 300
    )
    model = spline().fit(pd.DataFrame({"unit": [f"u{k}" for k in unit], "year": year}), y)
    assert model.model_.splines.n_features > 1000 and model.converged_ and model.n_passes_ < 200


def test_fine_pairs_with_hardly_any_noise_are_certified_in_few_passes():
    random = np.random.default_rng(0)
    X, keys = random.random((60_000, 5)), random.integers(0, 300, 60_000)
    y = 10 * np.sin(9 * X[:, 0] * X[:, 1]) + 5 * np.abs(X[:, 2] - X[:, 3])
    y += random.normal(size=300)[keys] * np.sin(6 * X[:, 4])
    table = pd.DataFrame(X, columns=list("abcde")).assign(key=pd.Categorical(keys))
    model = MADRRegressor(kernel="spline").fit(table[5000:], y[5000:])
    assert model.converged_ and model.n_passes_ < 120 and model.score(table[:5000], y[:5000]) > 0.9999


def test_copies_and_wild_rows_are_no_evidence():
    (X, y), (new, truth) = curved(300, noise=1.0), curved(2000, seed=1, noise=1.0)
    clean = error(spline().fit(X, y), new, truth)
    assert error(spline().fit(np.tile(X, (8, 1)), np.tile(y, 8)), new, truth) < 1.02 * clean
    y[7] = 1e9
    with pytest.warns(WildValueWarning, match="1 row"):
        model = spline().fit(X, y)
    assert model.n_skipped_ == 1 and error(model, new, truth) < 1.03 * clean


def test_a_pair_without_main_effects_is_found_among_many_columns_without_trying_all(monkeypatch):
    tried, ranked = [], selection.ranked_pairs
    monkeypatch.setattr(selection, "ranked_pairs", lambda *each: tried.append(len(each[1])) or ranked(*each))
    X = np.random.default_rng(0).normal(size=(3000, 201))
    model = spline().fit(X[:, :200], X[:, :50].sum(axis=1) + X[:, 120] * X[:, 170] + X[:, 200] / 2)
    assert (120, 170) in pairs(model) and max(tried) <= 40 * 39 / 2


def test_interactions_limit_or_name_the_pairs():
    X = np.random.default_rng(0).normal(size=(2000, 4))
    y, frame = 2 * X[:, 0] * X[:, 1] + X[:, 2] * X[:, 3], pd.DataFrame(X, columns=list("abcd"))
    for interactions, expected in (
        (0, set()),
        (1, {(0, 1)}),
        ([], set()),
        ([("d", "c")], {(2, 3)}),
        ([[3, 2]], {(2, 3)}),
    ):
        assert pairs(spline(interactions=interactions).fit(frame, y)) == expected
    with pytest.warns(UserWarning, match="no joint effect of a:c,"):
        spline(interactions=[("a", "b"), ("a", "c"), ("c", "d")]).fit(frame, y + np.sin(np.arange(2000)))
    with pytest.raises(DataError, match="lacks the column 'e'"):
        spline(interactions=[("a", "e")]).fit(frame, y)
    with pytest.raises(ParameterError, match="from 0 to 3"):
        spline(interactions=[(0, 4)]).fit(X, y)
    with pytest.raises(ParameterError, match="interactions must be"):
        spline(interactions=["ab"]).fit(X, y)


@pytest.mark.parametrize("n", [1, 2, 5, 200])
def test_constants_and_exact_lines_are_fitted(n):
    X = np.random.default_rng(0).normal(size=(n, 2))
    np.testing.assert_allclose(spline().fit(X, np.full(n, 3.0)).predict(X), 3)
    np.testing.assert_allclose(spline().fit(0 * X, X[:, 0]).predict(X), np.median(X[:, 0]), atol=0.7)
    if n > 2:
        np.testing.assert_allclose(spline().fit(X, X @ [1, 2]).predict(X), X @ [1, 2], atol=0.02)


def test_what_it_cannot_take_is_refused_by_name():
    with pytest.raises(ParameterError, match="at most 2,000 columns"):
        spline().fit(sp.random(50, 3000, 0.01, "csr", random_state=0), np.arange(50.0))
    with pytest.raises(BudgetError, match="splines for 900 columns needs memory="):
        spline(memory="32MB").fit(np.ones((500, 900)), np.arange(500.0))
    X, y = curved(300)
    model, X[5, 0] = spline().fit(X, y), np.nan
    for call in lambda: model.predict(X), lambda: spline().fit(X, y):
        with pytest.raises(DataError, match="row 5"):
            call()

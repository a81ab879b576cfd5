"""Test-then-train: between solves a tracker follows the rows, and stays close to a solve."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse as sp

from madr_stream import PINSVR, TPISVR, MADRRegressor, TwinSVR, WildValueWarning, load_model
from madr_stream._core.filtering import coefficients, filter_rows
from madr_stream._core.rows import Rows
from madr_stream.data import as_chunk
from madr_stream.online.stream import Stream

from .test_streaming import by_target, chunks, curved, dense, excess, sparse, swept

RBF = {"kernel": "rbf", "n_components": 40, "gamma": 1.0}


@pytest.fixture
def solves(monkeypatch):
    """The streams that have solved, once for each time."""
    calls, solved = [], Stream._solved
    monkeypatch.setattr(
        Stream, "_solved", lambda *args, **named: calls.append(args[0]) or solved(*args, **named)
    )
    return calls


def watched(model, X, y, size):
    for chunk in chunks(X, y, size):
        model.partial_fit(*chunk).predict(X[:1])
    return model


@pytest.mark.parametrize(
    ("kind", "make", "settings", "most_solves"),
    [
        (MADRRegressor, dense, {}, 6),
        (MADRRegressor, dense, {"C": 1, "scale": "standard", "epsilon": 5.0}, 6),
        (TwinSVR, dense, {}, 18),
        (TPISVR, dense, {}, 30),
        (PINSVR, dense, {}, 18),
        (MADRRegressor, curved, RBF, 18),
        (MADRRegressor, sparse, {}, 14),
        (MADRRegressor, sparse, {"C": 1, "scale": "none"}, 24),
    ],
)
def test_looks_seldom_solve_and_end_near_a_solve(kind, make, settings, most_solves, solves):
    X, y = make(6000)
    model = watched(kind(**settings), X, y, 100)
    assert len(solves) <= most_solves and model.model_.summary.rows == 6000
    assert excess(model, kind(**settings).fit(X, y), make) < 0.005


def test_without_a_tube_tracking_is_least_squares():
    X, y = dense(1100)
    model = watched(MADRRegressor(C=0, lambda1=0, lambda2=1e6, tol=1e-12), X, y, 25)
    Z = np.column_stack([(X - X.mean(axis=0)) / X.std(axis=0), np.ones(len(y))])
    assert model.converged_ is None
    np.testing.assert_allclose(model.predict(X), Z @ np.linalg.lstsq(Z, y, rcond=None)[0], atol=0.05)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("size", [10, 2000])
def test_a_long_stream_is_tracked_without_summing_most_of_its_rows(size, weighted, solves):
    random = np.random.default_rng(0)
    X = random.normal(size=(12_500, 12)) @ random.normal(size=(12, 12)) + 1000
    y, weights = X @ random.normal(size=12) + random.normal(size=len(X)), random.uniform(size=len(X))
    settings, weights = {"C": 0, "lambda2": 1e6, "tol": 1e-10}, weights if weighted else np.ones(len(X))
    model = MADRRegressor(**settings).partial_fit(X[:2500], y[:2500], weights[:2500])
    first = model.predict(X)
    for rows in np.split(np.arange(2500, len(X)), 10_000 // size):
        model.partial_fit(X[rows], y[rows], weights[rows] if weighted else None).predict(X[:1])
    assert len(solves) == 1 and model._stream.tracker["n_summed"] < 4000
    best = MADRRegressor(**settings).fit(X, y, weights).predict(X)
    assert np.std(model.predict(X) - best) < 0.15 * np.std(first - best)


def test_a_rare_column_that_turns_common_is_summed_and_not_overshot():
    random = np.random.default_rng(0)
    X = random.normal(size=(4000, 3))
    X[:, 2] = (np.arange(4000) < 5) | (np.arange(4000) >= 3000)
    y = X @ [1, 2, 3] + random.normal(size=4000)
    model = MADRRegressor().partial_fit(X[:3000], y[:3000])
    first = model.coef_[2]
    for chunk in chunks(X[3000:], y[3000:], 200):
        assert abs(model.partial_fit(*chunk).coef_[2] - 3) < max(abs(first - 3), 0.2)
    assert model.converged_ is None and model._stream.tracker["n_summed"] > 3000


def test_the_filter_is_exact_bayes_where_rows_have_one_column():
    random = np.random.default_rng(0)
    numbers, values, y, weights = random.integers(5, size=40), *random.uniform(0.5, 2, (3, 40))
    X, columns = sp.csr_array((values, numbers, np.arange(41)), (40, 6)), np.zeros((6, 4))
    prior = {"flat": 2.0, "per_unit": 0.0, "least_count": 1.0}
    step = {"curvature": 3.0, "cap": 0.0, "width": 0.0, "stiffness": 3.0, "intercept": 0.0, "precision": 1e30}
    filter_rows(Rows(as_chunk(X, y, weights)[0]), prior, step, columns)
    ridge = 3 * X.T @ (weights * y) / (2 + 3 * X.power(2).T @ weights)
    np.testing.assert_allclose(coefficients(prior, 1.0, columns), ridge, rtol=1e-6)


@pytest.mark.parametrize("make", [dense, sparse])
def test_a_sorted_stream_is_predicted_as_by_a_fit_at_every_look(make):
    X, y = by_target(*make(3000))
    model, errors = MADRRegressor(), []
    for stop in range(150, 3000, 150):
        pair = (
            model.partial_fit(X[stop - 150 : stop], y[stop - 150 : stop]),
            MADRRegressor().fit(X[:stop], y[:stop]),
        )
        errors.append([each.evaluate(X[stop : stop + 150], y[stop : stop + 150])["rmse"] for each in pair])
    ours, theirs = np.linalg.norm(errors, axis=0)
    assert ours < 1.005 * theirs


def test_a_drifting_kernel_stream_does_not_solve_at_every_look(solves):
    X, y = by_target(*curved(3000))
    watched(MADRRegressor(**RBF).partial_fit(X[:2000], y[:2000]), X[2000:], y[2000:], 10)
    assert len(solves) <= 6


@pytest.mark.parametrize(("make", "settings"), [(dense, {}), (sparse, {}), (curved, RBF)])
def test_a_tracked_model_is_one_model_everywhere_and_claims_no_proof(make, settings, tmp_path):
    X, y = make(3200)
    model = watched(MADRRegressor(**settings).partial_fit(X[:3000], y[:3000]), X[3000:3100], y[3000:3100], 25)
    assert model.objective_ is model.duality_gap_ is model.converged_ is None
    copies = [pickle.loads(pickle.dumps(model)), copy.copy(model)]
    model.save(tmp_path / "m.madr")
    loaded = load_model(tmp_path / "m.madr")
    assert loaded.model_.extras["target"][0] == 3100 and loaded.converged_ is None
    for each in (loaded, *copies):
        assert np.array_equal(each.predict_interval(X), model.predict_interval(X))
    if not settings:
        np.testing.assert_allclose(model.predict(X), X @ model.coef_ + model.intercept_, atol=1e-4)
    before, expected = model.predict(X), watched(model, X[3100:], y[3100:], 25).predict(X)
    assert not np.array_equal(before, expected)
    for each in copies:
        assert np.array_equal(watched(each, X[3100:], y[3100:], 25).predict(X), expected)
    assert abs(excess(loaded.partial_fit(X[3100:], y[3100:]), model, make)) < 0.01


def test_threads_that_look_at_once_see_one_update():
    X, y = dense(3000)
    model, alone = MADRRegressor(), watched(MADRRegressor(), X, y, 100)
    with ThreadPoolExecutor(4) as pool:
        for chunk in chunks(X, y, 100):
            list(pool.map(model.partial_fit(*chunk).predict, [X[:1]] * 4))
    assert np.array_equal(model.coef_, alone.coef_)


@pytest.mark.parametrize("make", [dense, sparse])
def test_wild_values_reach_no_tracked_model_and_cost_few_solves(make, solves):
    X, y = make(6000)
    spoiled, model = y.copy(), MADRRegressor().partial_fit(X[:2000], y[:2000])
    spoiled[2550::100] = -99999
    with pytest.warns(WildValueWarning) as caught:
        for chunk in chunks(X[2000:], spoiled[2000:], 100):
            assert model.partial_fit(*chunk).evaluate(X, y)["rmse"] < y.std()
    assert len(caught) == 1 and model.n_skipped_ == 35 and len(solves) <= 6


def test_a_column_that_wakes_between_solves_is_learned_at_once():
    random = np.random.default_rng(0)
    X = random.normal(size=(2100, 2))
    X[:2000, 1] = 0
    assert watched(MADRRegressor(), X, X @ [1, 3] + random.normal(size=2100), 100).coef_[1] > 2.5


@pytest.mark.parametrize("is_sorted", [False, True])
def test_many_held_wide_rows_are_filtered_unless_they_drift(is_sorted):
    X, y = by_target(*sparse(18_000)) if is_sorted else sparse(18_000)
    model = MADRRegressor().partial_fit(X, y)
    assert excess(model, MADRRegressor().fit(X, y), sparse) < 0.005
    assert model.converged_ is (True if is_sorted else None)


@pytest.mark.parametrize("kind", [MADRRegressor, TwinSVR])
def test_a_wide_stream_outgrows_a_strength_that_was_chosen_on_noise(kind):
    X, y = sparse(30_000)
    model = kind(memory="16MB").partial_fit(X[:5000], np.random.default_rng(0).permutation(y[:5000]))
    first = model.lambda2_
    assert swept(model, X[5000:], y[5000:]).lambda2_ > 10 * first


def test_a_random_state_is_drawn_from_once():
    X, y = dense(300)
    source, twin = np.random.RandomState(0), np.random.RandomState(0)
    model, seed = swept(MADRRegressor(random_state=source), X, y, 100), twin.randint(2**32, dtype=np.int64)
    assert source.rand() == twin.rand()
    assert model.set_params(nu=0.3).partial_fit(X, y).model_.parameters["random_state"] == seed


def test_too_little_memory_for_a_kernels_sums_is_refused_at_the_first_call():
    X, y = curved(20)
    settings = {"kernel": "rbf", "n_components": 2000, "memory": "32MB"}
    for model in (MADRRegressor(**settings), MADRRegressor(**settings).fit(X, y)):
        with pytest.raises(ValueError, match="2,000 landmarks"):
            model.partial_fit(X, y)

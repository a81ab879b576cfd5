"""Properties of a fit: what must not change the model, and data that must not break it."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import scipy.sparse as sp

from madr_stream import PINSVR, TPISVR, ConvergenceWarning, MADRRegressor, TwinSVR
from madr_stream.data import as_dataset
from madr_stream.passes.local import Passes
from madr_stream.solvers.problem import Candidate
from madr_stream.solvers.state import SolverState
from madr_stream.system.resources import Resources
from tests import reference

pytestmark = pytest.mark.filterwarnings("error")


def awkward(n, seed=0):
    """Raw units, a timestamp, one-hot columns from common to rare, and rows in date order."""
    random = np.random.default_rng(seed)
    numbers = random.standard_t(5, (n, 5)) * [1e-3, 1, 50, 1e4, 1]
    category = np.minimum(random.geometric(0.35, n), 24) - 1
    X = np.column_stack([numbers, np.linspace(0, 3e4, n), np.eye(24)[category]])
    y = numbers @ [900, 1, 0.02, 1e-4, 0] + np.sin(X[:, 5] / 1e4) + random.normal(size=24)[category]
    X[:, 5] += 1.7e12
    return X, 300 * (y + random.standard_t(3, n)) + 5e4


def distance(first, second, y):
    return np.sqrt(np.mean((first - second) ** 2)) / y.std()


@pytest.mark.parametrize("settings", [{}, {"kernel": "rbf", "n_components": 2000}], ids=["linear", "rbf"])
def test_the_model_ignores_units_order_and_storage(settings):
    X, y = awkward(400 if settings else 5000)
    random = np.random.default_rng(1)
    order, units, counts = (
        random.permutation(len(y)),
        10.0 ** random.integers(-9, 9, 30),
        random.integers(0, 3, len(y)),
    )

    def predictions(rows, target, weights=None, at=None):
        model = MADRRegressor(tol=1e-7, **settings).fit(rows, target, weights)
        assert model.converged_
        return model.predict(rows if at is None else at)

    expected, moved = predictions(X, y), X - 1.7e12 * (np.arange(30) == 5) + (np.arange(30) == 5)
    assert distance(predictions(X * units, y), expected, y) < 0.002
    assert distance(predictions(moved, y), expected, y) < 0.002
    assert distance((predictions(X, y * 1e-6 + 7) - 7) * 1e6, expected, y) < 0.002
    assert distance(predictions(X[order], y[order], at=X), expected, y) < 0.002
    assert distance(predictions(sp.csr_matrix(X), y), expected, y) < 0.002
    assert distance(predictions(np.asfortranarray(moved, np.float32), y), expected, y) < 0.002
    repeated = predictions(X.repeat(counts, axis=0), y.repeat(counts), at=X)
    assert distance(predictions(X, y, counts), repeated, y) < 0.002


def wide(n=3000, d=20_000, seed=0):
    random = np.random.default_rng(seed)
    columns = (d ** random.random((n, 12))).astype(int) - 1
    X = sp.csr_matrix((random.random(n * 12) + 0.5, columns.ravel(), np.arange(0, 12 * n + 1, 12)), (n, d))
    X.sum_duplicates()
    return X, X @ random.normal(size=d) + random.normal(size=n)


def test_weights_may_decay_to_nothing():
    X, y = wide()
    weights = 0.75 ** np.arange(len(y))  # through numbers too small to invert
    model, rest = MADRRegressor(max_passes=50).fit(X, y, weights), weights * (weights > 1e-200)
    # The choice draws its random probes by the columns that vary, so it is only about the same.
    assert MADRRegressor(max_passes=50).fit(X, y, rest).lambda2_ == pytest.approx(model.lambda2_, rel=0.1)
    cut = MADRRegressor(max_passes=50, **model.model_.summary.chosen).fit(X, y, rest)
    assert model.converged_ and model.objective_ == pytest.approx(cut.objective_, rel=1e-4)


@pytest.mark.filterwarnings("ignore::madr_stream.ConvergenceWarning")
def test_one_row_may_outweigh_all_others():
    for seed in range(20):
        random = np.random.default_rng(seed)
        X, y = sp.random(7, 20, 0.1, "csr", random_state=random), random.normal(size=7)
        model = MADRRegressor(scale="none", max_passes=2).fit(X, y, 1e-55 ** np.arange(7))
        assert np.isfinite(model.predict(X)).all()


def test_a_constant_target_with_weights_is_certified_at_once():
    for seed in range(10):
        random = np.random.default_rng(seed)
        model = TwinSVR(C=10, max_passes=1).fit(
            random.normal(size=(200, 3)), np.full(200, 3.0), random.random(200)
        )
        assert model.converged_ and model.objective_ == 0


def test_a_wide_model_ignores_a_timestamp_and_units():
    X, y = wide()
    time = np.arange(1.0, len(y) + 1)[:, None]
    plain, raw = sp.hstack([X, time]).tocsr(), sp.hstack([X * 1e5, time + 1.7e12]).tocsr()
    first, second = (MADRRegressor(tol=1e-7).fit(rows, y).predict(rows) for rows in (plain, raw))
    assert distance(first, second, y) < 0.002


@pytest.mark.parametrize("solver", ["dcd", "asgd"])
def test_one_large_column_does_not_hold_back_a_wide_fit(solver):
    X, y = wide()
    padded = sp.hstack([X, 100 * np.random.default_rng(0).normal(3, size=(len(y), 1))]).tocsr()
    plain, model = (MADRRegressor(scale="none", solver=solver).fit(rows, y) for rows in (X, padded))
    assert model.n_passes_ <= 2 * plain.n_passes_
    assert model.score(padded, y) > plain.score(X, y) - 0.02


def test_rows_that_outweigh_all_others_converge_in_little_memory():
    random = np.random.default_rng(0)
    X = random.standard_cauchy((150_000, 20))
    y = X @ random.normal(size=20) + random.normal(size=len(X))
    model = MADRRegressor(memory="16MB", lambda1=0, lambda2=0, epsilon=0).fit(X, y)
    assert np.median(np.abs(model.predict(X) - y)) < 0.8


def test_a_warm_start_in_other_units_costs_nothing():
    X, y = awkward(5000)
    model = MADRRegressor(warm_start=True).fit(X, y * 1e6)
    assert model.fit(X, y).n_passes_ == MADRRegressor().fit(X, y).n_passes_


def test_a_bound_above_the_objective_is_no_certificate():
    status = SolverState(lower_bound=2.0)
    status.offer(Candidate(np.zeros(1), 1.0))
    status.raise_bound(1.001)
    assert status.gap == 1


@pytest.mark.parametrize("data", [awkward(60_000), wide()], ids=["tall", "wide"])
@pytest.mark.parametrize("solver", ["dcd", "asgd"])
def test_a_fit_repeats_exactly(data, solver):
    first, second = (MADRRegressor(solver=solver, n_jobs=3).fit(*data) for _ in range(2))
    np.testing.assert_array_equal(first.coef_, second.coef_)


@pytest.mark.parametrize("settings", [{}, {"lambda1": 0, "lambda2": 0}, {"scale": "standard", "C": 100}])
@pytest.mark.parametrize("order", ["date", "target"])
def test_little_memory_changes_nothing(settings, order):
    X, y = awkward(150_000)
    if order == "target":
        X, y = X[np.argsort(y)], np.sort(y)
    small, large = (MADRRegressor(memory=memory, **settings).fit(X, y) for memory in ("16MB", "1GB"))
    assert small.converged_ and large.converged_
    assert small.objective_ == pytest.approx(large.objective_, rel=1e-4)


def test_row_state_that_does_not_fit_goes_to_a_file():
    X, y = wide(120_000, 5000)
    small, large = (MADRRegressor(C=1, memory=memory).fit(X, y) for memory in ("16MB", "1GB"))
    assert small.converged_
    assert small.objective_ == pytest.approx(large.objective_, rel=1e-4)


@pytest.mark.parametrize(
    "settings", [{}, {"lambda1": 0, "lambda2": 0}, {"lambda1": 0, "lambda2": 0, "epsilon": 0}]
)
@pytest.mark.parametrize("ties", ["mostly zero", "few distinct rows"])
def test_ties_may_outnumber_the_memory(settings, ties):
    random = np.random.default_rng(4)
    X = random.normal(size=(300_000, 6))
    y = np.exp(X[:, 0] + random.normal(size=len(X))) * (random.random(len(X)) < 0.3)
    if ties == "few distinct rows":
        X = np.sign(X[:, :3])
        y = np.round(X.sum(axis=1) + random.normal(size=len(X)))
    assert MADRRegressor(memory="16MB", **settings).fit(X, y).converged_


def test_clusters_of_equal_rows_converge_in_little_memory():
    random = np.random.default_rng(6)
    distinct = random.lognormal(size=(3000, 25)) @ (np.eye(25) + random.random((25, 25)))
    rows = np.minimum(random.zipf(1.2, 60_000), random.integers(1, 3001, 60_000)) - 1
    X, y = distinct[rows], np.log(distinct[:, :3].sum(axis=1))[rows]
    small = MADRRegressor(memory="16MB", lambda1=0, lambda2=0).fit(X, y)
    assert "Newton" in small.model_.summary.methods
    assert small.objective_ == pytest.approx(
        MADRRegressor(lambda1=0, lambda2=0).fit(X, y).objective_, rel=1e-4
    )


@pytest.mark.parametrize("order", ["date", "target"])
@pytest.mark.parametrize("layout", [np.asarray, sp.csr_matrix])
@pytest.mark.parametrize("settings", [{}, {"lambda1": 0, "lambda2": 0, "nu": 0.3}])
def test_asgd_gets_close_with_no_step_size(order, layout, settings):
    X, y = awkward(40_000)
    X = np.column_stack([(X[:, :6] - X[:, :6].mean(axis=0)) / X[:, :6].std(axis=0), X[:, 6:]])
    y = (y - y.mean()) / y.std()
    if order == "target":
        X, y = X[np.argsort(y)], np.sort(y)
    best = MADRRegressor(scale="none", tol=1e-7, **settings).fit(X, y)
    model = MADRRegressor(scale="none", solver="asgd", **settings).fit(layout(X), y)
    terms = {"C": 1, "lambda1": 0.5, "lambda2": 0.5, **settings}
    assert reference.madr_objective(X, y, model.coef_, model.intercept_, **terms) < best.objective_ * 1.001
    assert model.epsilon_ == pytest.approx(best.epsilon_, rel=0.02)
    assert (model.n_passes_, model.objective_, model.duality_gap_, model.converged_) == (5, None, None, None)


@pytest.mark.parametrize("kind", [MADRRegressor, TwinSVR, TPISVR, PINSVR])
@pytest.mark.parametrize("case", ["wide", "kernel"])
def test_asgd_serves_every_model(kind, case):
    X, y = wide() if case == "wide" else awkward(3000)
    settings = {} if case == "wide" else {"kernel": "rbf", "n_components": 100}
    averaged, best = (
        kind(solver=solver, strength=1, **settings).fit(X, y).predict(X) for solver in ("asgd", "dcd")
    )
    assert distance(averaged, best, y) < 0.15


DEGENERATE = {
    "one row": (np.array([[1.0, 2.0]]), np.array([3.0])),
    "constant target": (np.random.default_rng(0).normal(size=(50, 3)), np.full(50, 7.0)),
    "constant columns": (np.ones((50, 3)), np.full(50, -2.0)),
    "all zeros": (np.zeros((50, 3)), np.zeros(50)),
    "exact fit, duplicated columns": (np.arange(5000.0)[:, None].repeat(2, axis=1), np.arange(5000.0)),
}


@pytest.mark.parametrize("case", DEGENERATE)
@pytest.mark.parametrize("kind", [MADRRegressor, TwinSVR, TPISVR, PINSVR])
@pytest.mark.parametrize("settings", [{}, {"solver": "asgd"}, {"kernel": "poly"}], ids=str)
def test_degenerate_data_trains(case, kind, settings):
    X, y = DEGENERATE[case]
    for rows in (X, sp.csr_matrix(X)):
        model = kind(**settings).fit(rows, y)
        assert model.converged_ is not False
        np.testing.assert_allclose(model.predict(rows), y, atol=0.02 * y.std() + 1e-2)


def test_constant_and_empty_columns_get_no_weight():
    X, y = awkward(500)
    padded = np.column_stack([X, np.full(500, 0.1), np.zeros(500)])
    for rows in (padded, sp.csr_matrix(padded)):
        model = MADRRegressor(tol=1e-7).fit(rows, y, np.random.default_rng(0).random(500))
        assert list(model.coef_[-2:]) == [0, 0]


@pytest.mark.parametrize(
    "kind", [MADRRegressor, partial(MADRRegressor, epsilon=1.0), TwinSVR, TPISVR, PINSVR]
)
def test_a_fit_that_stops_short_says_by_how_much(kind):
    with pytest.warns(ConvergenceWarning, match=r"after 1 pass.* duality gap of .* above tol=1e-12"):
        model = kind(tol=1e-12, max_passes=1, C=100).fit(*awkward(5000))
    assert model.converged_ is False


@pytest.mark.parametrize(
    "settings",
    [{"C": -1}, {"nu": 0}, {"nu": 1.5}, {"lambda1": -1}, {"tol": 0}, {"epsilon": np.nan}, {"memory": "lots"}]
    + [{"scale": "z"}, {"gamma": "auto"}, {"max_passes": 1.5}, {"C": 0, "lambda1": 0, "lambda2": 0}],
    ids=str,
)
def test_a_bad_parameter_is_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        MADRRegressor(**settings).fit(*DEGENERATE["one row"])


@pytest.mark.parametrize("layout", [np.asarray, sp.csr_matrix])
def test_a_bad_value_is_located(layout):
    X, y = awkward(30_000)
    X[20_123, 3] = np.inf
    with pytest.raises(ValueError, match=r"row 20,?123.*column 3"):
        MADRRegressor().fit(layout(X), y)
    X[20_123, 3] = 1e200
    with pytest.raises(ValueError, match="too large"):
        MADRRegressor().fit(layout(X), y)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_fits_run_side_by_side_and_survive_a_fork():
    X, y = awkward(100_000)

    def coef(_=None):
        return MADRRegressor(n_jobs=2).fit(X, y).coef_

    expected = coef()
    with ThreadPoolExecutor(3) as pool:
        assert all(np.array_equal(each, expected) for each in pool.map(coef, range(6)))
    if (child := os.fork()) == 0:
        os._exit(not np.array_equal(coef(), expected) or threading.active_count() != 2)
    assert os.waitpid(child, 0)[1] == 0


def test_callers_do_not_wait_for_each_others_threads():
    resources, all_four = Resources(threads=2), threading.Barrier(4, timeout=10)

    def meet(_):
        with as_dataset(np.ones((2, 1)), np.ones(2), resources=resources) as dataset:
            return Passes(dataset, resources).in_parallel([all_four.wait] * 2)

    with ThreadPoolExecutor(2) as pool:
        assert sorted(np.ravel(list(pool.map(meet, range(2))))) == [0, 1, 2, 3]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("settings", [{}, {"scale": "standard"}, {"kernel": "rbf"}], ids=str)
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_a_column_that_varies_only_by_rounding_is_constant(dtype, settings, method):
    random = np.random.default_rng(0)
    shares = random.dirichlet(np.ones(9), 60).astype(dtype)
    X = np.column_stack([np.arange(60, dtype=dtype), shares.cumsum(axis=1)[:, -1]])
    assert np.ptp(X[:, 1]) > 0
    for rows in (X, sp.csr_matrix(X)):
        model = getattr(MADRRegressor(**settings), method)(rows, 2 * X[:, 0] + random.normal(size=60))
        np.testing.assert_allclose(model.predict([[30, 1], [30, 1.01]]), 60, atol=3)


def test_a_model_counts_the_rows_that_it_was_trained_on(cli):
    with open("data.csv", "a") as file:
        file.write("1,2,,4\n")
    trained = cli("train data.csv --missing drop --json")
    assert trained["rows"] == cli("info data.madr --json")["rows"] == 300
    assert trained["stop"] == "certified" and trained["methods"][0] == "L-BFGS"
    assert trained["plan"]["stages"][-1]["method"] == "primal" and trained["plan"]["threads"] >= 1
    assert cli("evaluate data.madr data.csv --missing drop --leave-one-out --json")["loo_rmse"] < 0.4

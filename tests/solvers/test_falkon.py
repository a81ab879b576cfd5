"""Kernels whose landmarks stand in for a Gram matrix, against the optimum of a general convex solver."""

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.gaussian_process.kernels import Matern

from madr_stream import PINSVR, TPISVR, MADRRegressor, MADRRegressorCV, TwinSVR, load_model
from madr_stream.errors import BudgetError, ConvergenceWarning
from madr_stream.features import triangle
from madr_stream.features.statistics import SampleJob
from madr_stream.objective import Loss
from madr_stream.plan import memory, planner
from madr_stream.plan.shape import Shape
from madr_stream.progress import Monitor
from madr_stream.search import validation
from madr_stream.solvers.factors import Factors
from madr_stream.system.resources import Resources
from tests import reference
from tests.features.test_kernels import curved
from tests.plan_helpers import fit_planned

pytestmark = pytest.mark.filterwarnings("error")
GAMMA = np.array([0.5, 0.3, 0.3, 0.02])


@pytest.fixture
def falkon(monkeypatch):
    for module in (planner, validation):
        monkeypatch.setattr(module, "falkon_pays", lambda shape, *_: shape.n_landmarks > 0)
    monkeypatch.setattr(triangle, "PANEL_ROWS", 16)


def preconditioner(model):
    return model.model_.summary.plan["stages"][-1]["preconditioner"]


def nystroem(model, X, smoothness):
    """The features, and the model's coefficients on them."""
    kernel, marks = (
        Matern(0.5**0.5, nu=smoothness),
        model.model_.features.kernel.landmarks.values * GAMMA**0.5,
    )
    factor = np.linalg.cholesky(kernel(marks))
    return np.linalg.solve(factor, kernel(marks, X * GAMMA**0.5)).T, model.model_.prediction.coef @ factor


@pytest.mark.parametrize("by_falkon", [True, False])
@pytest.mark.parametrize(
    ("smoothness", "n_rows", "terms"),
    [
        (np.inf, 400, {}),
        (0.5, 400, {"C": 30, "lambda1": 15, "lambda2": 15}),
        (1.5, 60, {"C": 0}),
        (2.5, 40, {"lambda2": 0}),
        (1.5, 300, {"lambda1": 0, "lambda2": 0}),
    ],
)
def test_the_optimum_is_reached_with_a_true_gap(smoothness, n_rows, terms, by_falkon, request):
    if by_falkon:
        request.getfixturevalue("falkon")
    (X, y), terms = curved(n_rows), {"C": 1, "lambda1": 0.5, "lambda2": 0.5} | terms
    weights = np.random.default_rng(1).choice([0, 0.1, 1, 3], n_rows)
    kernel = {"kernel": "rbf"} if smoothness > 3 else {"kernel": "matern", "smoothness": smoothness}
    optimum = None
    for tol in (0.1, 1e-3, 1e-5):
        model = MADRRegressor(**kernel, gamma=GAMMA, n_components=40, scale="none", tol=tol, **terms)
        features, coef = nystroem(model.fit(X, y, weights), X, smoothness)
        optimum = optimum or reference.madr_optimum(features, y, weights=weights, **terms)[2]
        found = reference.madr_objective(
            features, y, coef, model.model_.prediction.intercept, weights=weights, **terms
        )
        assert model.converged_ and (preconditioner(model) == "falkon") == by_falkon
        assert found * (1 - 1e-7) <= model.objective_ <= found * (1 + tol)
        assert 1 - optimum / found <= model.duality_gap_ + 1e-7


@pytest.mark.parametrize("cls", [MADRRegressor, TwinSVR, TPISVR, PINSVR])
@pytest.mark.parametrize("layout", [np.asarray, sp.csr_matrix])
def test_every_model_is_that_of_a_gram_matrix(cls, layout, request, tmp_path):
    X, y = curved(1500)
    X = layout(X if layout is np.asarray else np.hstack([X, np.zeros((len(X), 100))]))
    settings = {
        "kernel": "matern",
        "gamma": "scale",
        "n_components": 60,
        "C": 2,
        "coverage": 0.9,
        "tol": 1e-3,
    }
    expected = cls(**settings).fit(X, y)
    request.getfixturevalue("falkon")
    cls(**settings).fit(X, y).save(tmp_path / "m")
    model = load_model(tmp_path / "m")
    assert preconditioner(model) == "falkon" and model.objective_ == pytest.approx(
        expected.objective_, rel=1e-3
    )
    assert np.abs(model.predict_interval(X) - expected.predict_interval(X)).mean() < 0.05


@pytest.mark.parametrize("n_rows", [150, 250, 3000])
def test_the_chosen_strength_is_as_good_as_that_from_a_gram_matrix(n_rows, request):
    (X, y), new = curved(n_rows), curved(2000, seed=1)
    errors = []
    for _ in range(2):
        errors.append(
            MADRRegressor(kernel="matern", gamma=GAMMA, n_components=150).fit(X, y).evaluate(*new)["rmse"]
        )
        request.getfixturevalue("falkon")
    assert errors[1] < 1.05 * errors[0]


def test_copies_and_a_flat_kernel_lose_their_landmarks(falkon):
    X, y = curved(30)
    model = MADRRegressor(kernel="rbf", gamma=0.5, n_components=90, C=1).fit(X.repeat(3, axis=0), y.repeat(3))
    assert model.converged_ and model.model_.features.kernel.landmarks.n_rows == 30
    model = MADRRegressor(kernel="rbf", gamma=1e-4, n_components=200, C=1e4).fit(*curved(300))
    assert model.converged_ and model.model_.features.kernel.landmarks.n_rows < 60


def test_a_stopped_fit_claims_only_what_float64_proved_and_resumes(falkon, tmp_path):
    X, y = curved(2000)
    settings = {"kernel": "rbf", "gamma": GAMMA, "n_components": 80, "C": 5, "checkpoint": tmp_path / "state"}
    with pytest.warns(ConvergenceWarning):
        early = MADRRegressor(**settings, max_passes=3).fit(X, y)
    resumed = MADRRegressor(**settings).fit(X, y)
    whole = MADRRegressor(**settings | {"checkpoint": None}).fit(X, y)
    assert 0 < 1 - whole.objective_ / early.objective_ <= early.duality_gap_
    assert resumed.converged_ and resumed.objective_ == pytest.approx(whole.objective_, rel=1e-4)


def test_a_search_and_a_warm_start_work(falkon):
    X, y = curved(600)
    search = MADRRegressorCV({"strength": [1e-3, 10]}, 2, kernel="rbf", gamma=GAMMA, n_components=50).fit(
        X, y
    )
    assert search.best_params_ == {"strength": 10} and search.best_score_ > 0.7
    model = search.best_estimator_
    assert model.n_passes_ > model.set_params(warm_start=True).fit(X, y).n_passes_


def test_the_monitor_hears_of_each_stage(falkon):
    stages, monitor = [], Monitor()
    monitor.stage = stages.append
    fit_planned(MADRRegressor(kernel="rbf", n_components=20), *curved(100), monitor=monitor)
    assert list(dict.fromkeys(stages)) == [
        "learning the metric",
        "factorising the landmarks",
        "choosing the strength",
        "building the preconditioner",
    ]


@pytest.mark.parametrize("threads", [1, 2, 64])
@pytest.mark.parametrize(("count", "size"), [(9000, "1GB"), (16_000, "3GB"), (20_000, "5GB")])
def test_many_landmarks_get_a_plan_at_any_thread_count(count, size, threads):
    shape, losses = Shape(500_000, 16, 16, 72).with_landmarks(count), (Loss.madr(1, 0.5, None, 0.5, 0.5),)
    plan = planner.make_plan(shape, losses, planner.SolverSettings(), Resources.parse(size, threads))
    assert plan.falkon and plan.threads == threads
    assert memory.falkon_bytes(count, plan.falkon.n_factors) < 12 * count**2
    with pytest.raises(BudgetError, match=f"{count:,} landmarks needs memory"):
        planner.make_plan(shape, losses, planner.SolverSettings(), Resources.parse("500MB", threads))


@pytest.mark.parametrize(("rank", "expected"), [(1400, "falkon"), (300, "gram")])
def test_few_independent_landmarks_get_a_gram_matrix_only_if_it_fits(rank, expected):
    shape, losses = Shape(50_000, 16, 16, 72).with_landmarks(2000), (Loss.madr(1, 0.5, None, 0.5, 0.5),)
    plan = planner.make_plan(shape, losses, planner.SolverSettings(), Resources.parse("100MB", 2), rank=rank)
    assert plan.stages[-1].preconditioner == expected


def test_an_automatic_fit_that_nearly_interpolates_takes_the_squares_alone(falkon):
    X, y = curved(400)
    exact, noisy = np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2], y + 3 * np.random.default_rng(1).normal(size=400)
    settings = {"kernel": "matern", "gamma": GAMMA, "n_components": 250}
    model = MADRRegressor(**settings).fit(X, exact)
    assert model.C_ == 0 and model.n_passes_ < 60 and model.score(X, exact) > 0.97
    assert MADRRegressor(**settings).fit(X, noisy).C_ > 0


def test_weighted_samples_count_against_the_lanes_memory(falkon, monkeypatch):
    jobs, start = [], SampleJob.start
    monkeypatch.setattr(SampleJob, "start", lambda job: jobs.append(job) or start(job))
    (X, y), weights = curved(400), np.linspace(1, 2, 400)
    model = MADRRegressor(kernel="rbf", gamma=0.3, n_components=40, C=1).fit(X, y, weights)
    assert preconditioner(model) == "falkon" and len({job.seed for job in jobs}) > 1
    assert all(job.lane_bytes >= 2 * job.size * X[0].nbytes for job in jobs)


@pytest.mark.parametrize("ratio", [1, 3, 10])
def test_a_factor_is_damped_to_serve_a_lower_weight(ratio):
    variances, squares = np.geomspace(1e-6, 1, 50), triangle.Triangle(50, np.float32, 1)
    squares.add_diagonal(variances)
    factors = Factors(squares, None, 1, 2.0)
    factors.at(1000.0 * ratio)
    shares = factors.damped(np.ones(50), 1000.0) * (1 / 1000 + variances)
    assert shares.min() > 0 and shares.max() < 1.5  # the least eigenvalues may be all but left out
    assert np.allclose(shares[variances > 0.1], 1, atol=0.01)

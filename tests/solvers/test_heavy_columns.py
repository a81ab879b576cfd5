"""Sparse rows whose heaviest columns have a Gram matrix."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp

from madr_stream import MADRRegressor, TwinSVR
from madr_stream._core.gram import add_chosen_products
from madr_stream._core.rows import Rows
from madr_stream.data import as_chunk
from madr_stream.data.chunk import concatenate
from madr_stream.errors import ConvergenceWarning
from madr_stream.features.mapping import FeatureMap
from madr_stream.features.moments import MomentSums
from madr_stream.features.scaling import Scaling
from madr_stream.features.triangle import Triangle
from madr_stream.plan import planner
from madr_stream.plan.panels import BlockPlan
from madr_stream.plan.planner import Stage
from madr_stream.plan.shape import Shape
from madr_stream.solvers import design
from madr_stream.solvers.primal.lbfgs import Lbfgs
from madr_stream.solvers.sampled_curvature import SampledRowsJob
from tests import reference
from tests.features.test_triangle import whole
from tests.plan_helpers import fit_planned
from tests.solvers.test_optimum import assert_certified, terms

pytestmark = pytest.mark.filterwarnings("error")


def indicators(n, sizes=(3, 4, 12), seed=0):
    """Of a few categories and of their pairs, which add up to them, and one number."""
    random = np.random.default_rng(seed)
    codes = [(size * random.random(n) ** 2).astype(int) for size in sizes]
    codes += [codes[0] * sizes[1] + codes[1], codes[1] * sizes[2] + codes[2]]
    blocks = [sp.csr_array((np.ones(n), each, np.arange(n + 1))) for each in codes]
    X = sp.hstack([*blocks, sp.csr_array(3 + random.normal(size=(n, 1)))], format="csr")
    return X, X @ random.normal(size=X.shape[1]) + random.standard_t(4, n)


def by_blocks(limit):
    return (Stage("primal", "block", limit),)


def limit_block(monkeypatch, size, share=1.0, sharers=1, stride=0):
    plan_block = planner.plan_block
    monkeypatch.setattr(
        planner,
        "plan_block",
        lambda *each: replace(plan_block(*each), size=size, sharers=sharers, stride=stride),
    )
    monkeypatch.setattr(design, "block_rows", lambda shape, _: (int(share * shape.n_rows), 1.0))


@pytest.mark.parametrize("n_shares", [1, 3])
def test_the_sums_are_those_of_the_chosen_rows_and_columns(n_shares):
    random = np.random.default_rng(0)
    X, weights = sp.random(50, 30, 0.4, "csr", random_state=0), random.random(50)
    places, runs = np.zeros(30, np.int32), np.array([[2, 9], [20, 50]])
    places[chosen := random.permutation(30)[:11]] = np.arange(1, 12)
    sums, rows = Triangle(12, np.float64, 1), Rows(as_chunk(X, np.zeros(50), weights)[0])
    for share in range(n_shares):
        add_chosen_products(rows, runs, places, sums.row_addresses(), n_shares, share)
    Z = (np.column_stack([np.ones(50), X.toarray()[:, chosen]]) * weights[:, None] ** 0.5)[np.r_[2:9, 20:50]]
    np.testing.assert_allclose(whole(sums), np.tril(Z.T @ Z), atol=1e-12)


@pytest.mark.parametrize(
    ("size", "share", "sharers"), [(1, 1.0, 1), (20, 0.3, 2), (500, 1.0, 1), (500, 0.1, 1)]
)
@pytest.mark.parametrize("settings", [{}, {"C": 0}, {"lambda2": 0}, {"epsilon": 0.5}], ids=str)
def test_the_optimum_is_reached_with_a_true_gap(settings, size, share, sharers, monkeypatch):
    (X, y), weights = indicators(400), np.random.default_rng(1).choice([0, 0.5, 2], 400)
    optimum = reference.madr_optimum(X.toarray(), y, weights=weights, **terms(settings))[2]
    limit_block(monkeypatch, size, share, sharers)
    for tol in (0.1, 1e-2, 1e-4):
        model = fit_planned(MADRRegressor(scale="none", tol=tol, **settings), X, y, weights, by_blocks)
        found = reference.madr_objective(
            X, y, model.coef_, model.intercept_, weights=weights, **terms(settings)
        )
        assert_certified(model, found, optimum, tol)


@pytest.mark.parametrize(("size", "stride"), [(1, 2), (20, 3), (30, 500)])
@pytest.mark.parametrize("settings", [{}, {"C": 0}], ids=str)
def test_a_held_sample_leads_to_the_optimum_with_a_true_gap(settings, size, stride, monkeypatch):
    (X, y), weights = indicators(400), np.random.default_rng(1).choice([0, 0.5, 2], 400)
    optimum = reference.madr_optimum(X.toarray(), y, weights=weights, **terms(settings))[2]
    limit_block(monkeypatch, size, stride=stride)
    for tol in (1e-2, 1e-4):
        model = fit_planned(MADRRegressor(scale="none", tol=tol, **settings), X, y, weights, by_blocks)
        found = reference.madr_objective(
            X, y, model.coef_, model.intercept_, weights=weights, **terms(settings)
        )
        assert_certified(model, found, optimum, tol)


def test_a_held_sample_saves_most_passes_of_a_small_block(monkeypatch):
    (X, y), passes = indicators(40_000, (6, 10, 30)), []
    for stride in (0, 4):
        limit_block(monkeypatch, 50, stride=stride)
        passes.append(fit_planned(MADRRegressor(C=1, scale="none"), X, y, stages=by_blocks).n_passes_)
    assert 2 * passes[1] < passes[0]


def test_held_rows_favour_rare_columns_within_their_budget_whatever_the_chunks():
    X, y = indicators(20_000, (6, 20, 150))
    chunk, sums = as_chunk(X, y)[0], MomentSums(X.shape[1])
    sums.add(chunk)
    shape, scaling = Shape(20_000, X.shape[1], 6, 88, True), Scaling(*np.outer([0, 1], np.ones(X.shape[1])))
    plan = BlockPlan(1, 5, 1, 2, 2.0, 1.0, stride=5)
    job, drawn = SampledRowsJob(FeatureMap(), None, 0, np.arange(5), plan, shape, sums.moments(), scaling), []
    for size in 20_000, 777:
        parts = job.start()
        for block in chunk.blocks(size):
            job.add(parts, block)
        drawn.append(concatenate([part.rows for part in parts]))
    np.testing.assert_array_equal(drawn[0].values, drawn[1].values)
    assert 3600 < drawn[0].n_rows < 4200
    assert len(np.unique(drawn[0].indices)) > 1.15 * len(np.unique(X[::5].indices))


def test_the_block_saves_most_passes_on_indicators_and_the_planner_picks_it():
    X, y = indicators(40_000, (12, 30, 100))
    model = MADRRegressor(C=0, lambda1=0, scale="none")
    assert model.fit(X, y).model_.summary.plan["stages"][0]["preconditioner"] == "block"
    passes = model.n_passes_
    assert (
        2 * passes
        < fit_planned(model, X, y, stages=lambda limit: (Stage("primal", "diagonal", limit),)).n_passes_
    )


def test_a_coarse_first_step_saves_passes_on_nested_indicators(monkeypatch):
    X, y = indicators(20_000, (6, 20, 150))
    limit_block(monkeypatch, 300)
    model = MADRRegressor(C=0, lambda1=0, scale="none", tol=1e-3, random_state=0)
    passes = fit_planned(model, X, y, stages=by_blocks).n_passes_
    monkeypatch.setattr(Lbfgs, "coarse_step", Lbfgs.step)
    assert passes < 0.8 * fit_planned(model, X, y, stages=by_blocks).n_passes_


def test_timestamps_twins_and_checkpoints(tmp_path):
    X, y = indicators(3000)
    X = sp.hstack([X, sp.csr_array(1.7e9 + y[:, None] + np.sin(np.arange(3000))[:, None])], format="csr")
    expected, settings = TwinSVR(C=1).fit(X, y), {"C": 1, "checkpoint": tmp_path / "state"}
    with pytest.warns(ConvergenceWarning):
        TwinSVR(**settings, max_passes=1).fit(X, y)
    resumed = fit_planned(TwinSVR(**settings), X, y, stages=by_blocks)
    for model in (resumed, fit_planned(TwinSVR(C=1), X, y, stages=by_blocks)):
        assert model.converged_ and model.objective_ == pytest.approx(expected.objective_, rel=1e-4)


def test_a_constant_target_and_empty_columns():
    X, y = indicators(300)
    assert fit_planned(MADRRegressor(C=1), X, 0 * y + 2, stages=by_blocks).predict(X) == pytest.approx(2)
    assert fit_planned(MADRRegressor(C=1), 0 * X, y, stages=by_blocks).converged_


def test_one_side_of_a_twin_may_grow_the_block_while_the_other_steps(monkeypatch):
    plan_block = planner.plan_block
    monkeypatch.setattr(
        planner, "plan_block", lambda *each: replace(plan_block(*each), size=2 * each[3] + 4, passes=2)
    )
    X, y = indicators(3000)
    model = fit_planned(TwinSVR(C=3), X, np.exp(y / y.std()), stages=by_blocks)
    assert model.objective_ == pytest.approx(TwinSVR(C=3).fit(X, np.exp(y / y.std())).objective_, rel=1e-4)

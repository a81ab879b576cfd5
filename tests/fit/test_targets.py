"""Each target of a joint fit is at its own optimum, however the targets are grouped."""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from sklearn.linear_model import RidgeCV
from sklearn.metrics import r2_score

from madr_stream import ConvergenceWarning, DataError, MADRRegressor, WildValueWarning, open_dataset
from madr_stream.fit import joint, run, targets
from madr_stream.passes.local import Passes
from madr_stream.plan import planner
from madr_stream.solvers.evaluation import Evaluation
from tests.reference import madr_objective, madr_optimum


def rows(n=400, d=6, k=4, density=0.0, seed=0):
    """The targets differ in their units, their means and their noise."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(n, d)) + 1
    if density:
        X = sp.csr_array(sp.random(n, d, density, random_state=random))
    noise = random.standard_t(5, (n, k)) * random.uniform(0.3, 3, k)
    return X, (X @ random.normal(size=(d, k)) + noise + 3) * 10 ** random.uniform(-2, 2, k)


def assert_as_alone(model, X, Y, weights=None, numbers=range(3)):
    assert model.converged_ and model.duality_gap_.max() <= model.tol
    for j in numbers:
        alone = MADRRegressor(**model.get_params()).fit(X, Y[:, j].astype(float), weights)
        assert model.objective_[j] == pytest.approx(alone.objective_, rel=model.tol)
        assert (model.C_[j], model.lambda2_[j]) == (alone.C_, alone.lambda2_)
        assert np.std(model.predict_interval(X)[:, j] - alone.predict_interval(X)) < 0.02 * Y[:, j].std()


@pytest.mark.parametrize(
    "settings",
    [{}, {"C": 0}, {"C": 0, "lambda1": -0.25}, {"lambda1": 0, "lambda2": 0}, {"epsilon": 0.3}, {"nu": 0.1}],
    ids=str,
)
def test_each_target_is_at_the_optimum_that_its_gap_claims(settings):
    X, Y = rows(120, k=3)
    Y, weights = Y / Y.std(axis=0), np.random.default_rng(1).integers(0, 4, len(Y)).astype(float)
    terms = {"C": 1, "lambda1": 0.5, "lambda2": 0.5, **settings}
    model = MADRRegressor(scale="none", **terms).fit(X, Y, weights)
    assert model.converged_
    for j, y in enumerate(Y.T):
        found = madr_objective(X, y, model.coef_[j], model.intercept_[j], **terms, weights=weights)
        assert 1 - madr_optimum(X, y, **terms, weights=weights)[2] / found <= model.duality_gap_[j] + 1e-7
        assert found * (1 - 1e-10) <= model.objective_[j] <= found * (1 + 1e-4)


RBF = {"kernel": "rbf", "gamma": 0.3, "n_components": 60}
CASES = {
    "automatic": ((400, 6, 4), {}),
    "tall": ((9000, 5, 9), {}),
    "calibrated": ((1500, 6, 3), {"coverage": 0.8}),
    "ridge": ((300, 20, 9), {"C": 0, "strength": "auto"}),
    "many tubes": ((300, 20, 150), {"C": 0}),
    "more columns than rows": ((40, 90, 3), {"C": 1}),
    "sparse": ((900, 60, 7, 0.05), {"C": 1}),
    "sparse ridge": ((900, 60, 7, 0.05), {"C": 0}),
    "heavy columns": ((9000, 2100, 3, 0.003), {"C": 1}),
    "wide": ((400, 3000, 5, 0.005), {"C": 1}),
    "kernel": ((900, 4, 7), {**RBF, "C": 1}),
    "exact kernel": ((60, 4, 3), {**RBF, "C": 1}),
    "calibrated kernel": ((900, 4, 3), {**RBF, "C": 1, "coverage": 0.8}),
    "sparse kernel": ((500, 900, 3, 0.01), {**RBF, "C": 0, "gamma": "scale"}),
    "polynomial": ((500, 4, 3), {"kernel": "poly", "n_components": 30, "C": 1}),
}


@pytest.mark.parametrize("case", CASES)
def test_each_target_gets_its_own_fit(case):
    (X, Y), settings = rows(*CASES[case][0]), CASES[case][1]
    assert_as_alone(MADRRegressor(**settings).fit(X, Y), X, Y, numbers=(0, Y.shape[1] - 1))


@pytest.mark.parametrize("layout", [np.float32, np.asfortranarray, np.int32])
def test_any_layout_of_the_targets_with_weights(layout):
    X, Y = rows(k=7)
    Y, weights = layout(100 * Y / Y.std(axis=0)), np.random.default_rng(1).random(len(Y))
    assert_as_alone(MADRRegressor(C=1).fit(X, Y, weights), X, Y, weights, numbers=[5])


def test_threads_that_share_one_gram_matrix(monkeypatch):
    monkeypatch.setattr(planner, "_gram_sharers", lambda *_: 2)
    X, Y = rows(700)
    weights = np.random.default_rng(1).random(len(Y))
    assert_as_alone(MADRRegressor(C=0).fit(X, Y, weights), X, Y, weights)


def test_many_landmarks_without_a_gram_matrix(monkeypatch):
    monkeypatch.setattr(planner, "falkon_pays", lambda *_: True)
    X, Y = rows(900, 4, 3)
    model = MADRRegressor(**RBF, C=1).fit(X, Y)
    assert model.model_.summary.plan["stages"][0]["preconditioner"] == "falkon"
    assert_as_alone(model, X, Y, numbers=[2])
    assert_chosen_as_alone(MADRRegressor(**RBF), X, Y)


def assert_chosen_as_alone(model, X, Y):
    """The first target deals the rows for all, so a copy of it gets what it would alone."""
    together = model.fit(X, np.c_[Y, 5 * Y[:, 0] + 1]).lambda2_
    assert together[-1] == pytest.approx(model.fit(X, Y[:, 0]).lambda2_, rel=0.1)


def test_strengths_on_wide_rows():
    assert_chosen_as_alone(MADRRegressor(), *rows(400, 3000, 2, 0.005))


def test_asgd_gives_each_target_its_own_model():
    X, Y = rows(2000)
    model = MADRRegressor(solver="asgd").fit(X, Y)
    assert model.objective_ is None and model.converged_ is None
    alone = MADRRegressor(solver="asgd").fit(X, Y[:, 2])
    assert np.std(model.predict(X)[:, 2] - alone.predict(X)) < 0.02 * Y[:, 2].std()


def test_constant_and_exactly_linear_targets_among_others():
    X, Y = rows(k=80)
    Y[:, 1], Y[:, 2] = 7.0, X @ np.arange(6.0)
    for settings in ({}, {"C": 0, "strength": 1e9}):
        model = MADRRegressor(**settings).fit(X, Y[:, : 80 if settings else 3])
        assert model.converged_ and (model.predict(X)[:, 1] == 7).all()
        assert model.epsilon_[2] == pytest.approx(MADRRegressor(**settings).fit(X, Y[:, 2]).epsilon_, rel=0.5)


def test_hundreds_of_strengths_predict_as_well_as_exact_leave_one_out():
    random = np.random.default_rng(0)
    X = random.normal(size=(900, 60)) * np.exp(0.4 * random.normal(size=(900, 1)))
    Y = X @ (random.normal(size=(60, 400)) * 10 ** random.uniform(-2, 0, 400)) + random.normal(
        size=(900, 400)
    )
    ours = MADRRegressor(C=0, strength="auto").fit(X[:300], Y[:300])
    peer = RidgeCV(np.logspace(-2, 5, 29), alpha_per_target=True).fit(X[:300], Y[:300])
    assert ours.lambda2_.max() > 100 * ours.lambda2_.min()
    assert ours.score(X[300:], Y[300:]) > r2_score(Y[300:], peer.predict(X[300:])) - 0.003


def test_passes_are_shared_and_finished_targets_drop_out(monkeypatch):
    counts, run = [], Passes.run

    def counted(self, jobs):
        counts.extend(len(job._most_edges) for job in jobs if isinstance(job, Evaluation))
        return run(self, jobs)

    monkeypatch.setattr(Passes, "run", counted)
    model = MADRRegressor(C=1, tol=1e-7).fit(*rows(k=12))
    passes = model.model_.by_target["passes"]
    assert len(counts) == passes.max() == model.n_passes_ and sum(counts) == passes.sum() < 12 * len(counts)


@pytest.mark.parametrize("settings", [{}, {"coverage": 0.8}, {"kernel": "rbf", "n_components": 40}], ids=str)
def test_groups_and_waves_give_the_same_model(settings, monkeypatch):
    X, Y = rows(300, 3, 5)
    whole = MADRRegressor(**settings, C=1).fit(X, Y)
    monkeypatch.setattr(targets, "targets_in_group", lambda *_: 2)
    monkeypatch.setattr(joint, "solvers_at_once", lambda *_: 1)
    parts = MADRRegressor(**settings, C=1).fit(X, Y)
    assert parts.model_.summary.plan["groups"] == 3 and parts.converged_
    np.testing.assert_allclose(parts.objective_, whole.objective_, rtol=1e-4)
    assert (
        (parts.predict_interval(X) - whole.predict_interval(X)).std(axis=(0, 2)) < 0.02 * Y.std(axis=0)
    ).all()


def test_active_sets_take_turns(monkeypatch):
    X, Y = rows(60, 30, 5)
    model = MADRRegressor(C=1, lambda1=0, lambda2=0)
    expected, plan_solver = model.fit(X, Y).objective_, planner.plan_solver
    monkeypatch.setattr(planner, "plan_solver", lambda *given: replace(plan_solver(*given), active_rows=130))
    assert "active-set DCD" in model.fit(X, Y).model_.summary.methods and model.converged_
    np.testing.assert_allclose(model.objective_, expected, rtol=1e-4)


def test_a_small_memory_makes_groups_and_too_small_a_one_is_refused():
    X, Y = rows(2500, 4, 300)
    model = MADRRegressor(C=0, memory="16MB").fit(X, Y)
    assert model.model_.summary.plan["groups"] > 1
    np.testing.assert_allclose(model.coef_, MADRRegressor(C=0).fit(X, Y).coef_, rtol=1e-7)
    with pytest.raises(ValueError, match="300 targets on 5,000 features needs memory="):
        MADRRegressor(memory="16MB").fit(
            sp.random(2500, 5000, 1e-3, random_state=np.random.default_rng(0)).tocsr(), Y
        )


def test_a_learned_metric_serves_every_target():
    random = np.random.default_rng(0)
    X = random.normal(size=(500, 6))
    Y = np.sin(2 * X[:, :2]) * [1, 1000] + random.normal(size=(500, 2)) * [0.1, 100]
    Y[:5, 0] = np.nan  # so that they are in different groups
    with open_dataset(X, target=Y, missing="drop") as data:
        gamma = MADRRegressor(kernel="rbf", n_components=80).fit(data).gamma_
    assert gamma[:2].min() > 10 * gamma[2:].max()


@pytest.mark.parametrize("settings", [{}, {**RBF, "C": 1}], ids=str)
def test_a_gap_costs_only_its_own_target_the_row(settings):
    X, Y = rows(k=5)
    Y[:40, 1] = Y[:40, 3] = Y[30:90, 2] = Y[399] = np.nan
    frame = pd.DataFrame(X)
    model = MADRRegressor(**settings).fit(frame, Y)
    assert model.model_.by_target["skipped"].tolist() == [1, 41, 61, 41, 1]
    scores = model.evaluate(frame, Y)["targets"]
    for j in range(4):
        alone = MADRRegressor(**settings).fit(frame, Y[:, j])
        assert scores[f"y{j}"]["r2"] == pytest.approx(
            alone.score(frame, Y[:, j]), abs=0.05 if settings else 1e-3
        )
        assert settings or model.objective_[j] == pytest.approx(alone.objective_, rel=1e-4)


def test_with_gaps_a_shared_kernel_differs_only_in_its_landmarks_and_scales():
    X, Y = rows(150, k=2)
    Y[:40, 0] = Y[100:, 1] = np.nan
    frame, Y = pd.DataFrame(X), Y / np.nanstd(Y, axis=0)
    exact = MADRRegressor(kernel="rbf", gamma=0.3, scale="none", n_components=len(X))
    alone = [exact.fit(frame, y).objective_ for y in Y.T]
    np.testing.assert_allclose(exact.fit(frame, Y).objective_, alone, exact.tol)


def test_gaps_in_a_matrix_and_a_target_without_values_are_errors_that_name_it():
    X, Y = rows()
    Y[7, 2] = np.nan
    with pytest.raises(DataError, match=r'row 7 .* the target y\[:, 2\] is NaN; .*missing="drop"'):
        MADRRegressor().fit(X, Y)
    Y[:, 2] = np.nan
    with pytest.raises(DataError, match="the target 'c' is missing in 400 rows"):
        MADRRegressor().fit(pd.DataFrame(X), pd.DataFrame(Y, columns=list("abcd")))


def test_a_wild_value_costs_only_its_own_target_the_row():
    X, Y = rows(k=5)
    Y[[3, 9], 1] = Y[[3, 9], 4] = Y[11, 2] = -9e6
    X[20, 0] = -999
    with pytest.warns(
        WildValueWarning, match="for 2 of the targets, 3 rows .* the target y1 .* 3 more"
    ) as caught:
        model = MADRRegressor().fit(X, Y)
    assert len(caught) == 1 and model.model_.by_target["skipped"].tolist() == [1, 3, 2, 1, 3]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", WildValueWarning)
        for j in range(5):
            assert model.objective_[j] == pytest.approx(MADRRegressor().fit(X, Y[:, j]).objective_, rel=1e-4)


def test_a_shortfall_names_the_worst_target_and_a_warm_start_goes_on():
    X, Y = rows()
    model = MADRRegressor(C=1, max_passes=1, tol=1e-6, warm_start=True)
    with pytest.warns(ConvergenceWarning, match=r"for the target 'y\d' \(the worst of 4"):
        assert model.fit(X, Y).converged_ is False
    objectives = model.set_params(max_passes=None).fit(X, Y).objective_
    np.testing.assert_allclose(
        model.set_params(max_passes=1, tol=1e-2).fit(X, Y).objective_, objectives, 1e-6
    )


def test_a_target_s_view_follows_the_design_and_cannot_change_it_alone(monkeypatch):
    designs, solve = [], joint.solve_jointly
    monkeypatch.setattr(run, "solve_jointly", lambda *given: designs.append(given[1]) or solve(*given))
    MADRRegressor(scale="none").fit(*(data := rows()))
    design, view = designs[0], designs[0].of_target(2)
    assert (view.y_mean, view.y_deviation) == pytest.approx((data[1][:, 2].mean(), data[1][:, 2].std()))
    view.set_mean(np.ones(design.size), exact=False)
    assert view.mean is design.mean and not design.mean_is_exact
    with pytest.raises(AttributeError):
        view.version += 1

"""A fit in about one read: what it reads, and that all it claims is true."""

import warnings

import h5py
import numpy as np
import pytest

from madr_stream import MADRRegressor, TwinSVR
from madr_stream.automatic.choice import Choice
from madr_stream.data import Chunk, Dataset
from madr_stream.errors import DataError, WildValueWarning
from madr_stream.features.mapping import FeatureMap
from madr_stream.features.statistics import MomentsJob
from madr_stream.fit import pilot
from madr_stream.fit.pilot import Pilot
from madr_stream.objective import smoothed_duals
from madr_stream.passes.rounds import deal_rounds
from madr_stream.plan import pilot as planning
from madr_stream.solvers import incremental
from madr_stream.solvers.evaluation import Evaluation, Query
from madr_stream.solvers.incremental import IncrementalNewton
from madr_stream.solvers.round import RoundJob
from tests.reference import madr_objective, madr_optimum

TERMS = {"C": 1.0, "lambda1": 0.5, "lambda2": 0.5}


@pytest.fixture(autouse=True)
def small_data_gets_a_pilot(monkeypatch):
    monkeypatch.setattr(planning, "LEAST_HELD_BYTES", 0)
    monkeypatch.setattr(planning, "LEAST_READ_BYTES", 0)


@pytest.fixture
def rows_read(monkeypatch):
    counts, read = [], Dataset.read
    monkeypatch.setattr(
        Dataset, "read", lambda self, span: counts.append(span[1] - span[0]) or read(self, span)
    )
    return counts


def rows(n, d=6, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d)) @ (np.eye(d) + 0.3 * rng.normal(size=(d, d))) + rng.normal(size=d)
    return X, X @ rng.normal(size=d) + (1 + np.abs(X[:, 0])) * (
        rng.standard_t(6, n) + rng.exponential(size=n)
    )


def without_pilot(model, *data):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planning, "LEAST_HELD_BYTES", np.inf)
        patch.setattr(planning, "LEAST_READ_BYTES", np.inf)
        return model.fit(*data)


def piloted(model):
    return "incremental Newton" in model.model_.summary.methods


def assert_certificate_holds(model, *data):
    """Against the ordinary solver's sharp optimum of the same objective."""
    best = without_pilot(
        MADRRegressor(**model.get_params() | model.model_.summary.chosen | {"tol": 1e-9}), *data
    )
    assert model.converged_ and model.duality_gap_ <= model.tol
    assert model.objective_ * (1 - model.duality_gap_) <= best.objective_ * (1 + 1e-11)
    assert model.objective_ >= best.objective_ * (1 - 2e-9)


@pytest.mark.parametrize("memory", ["1GB", "16MB"])
@pytest.mark.parametrize("by_target", [False, True])
def test_default_fit_reads_a_file_about_once(tmp_path, rows_read, by_target, memory):
    X, y = rows(1_000_000)
    order = np.argsort(y) if by_target else slice(None)
    with h5py.File(tmp_path / "tall.h5", "w") as file:
        file["X"], file["y"] = X[order].astype("f4"), y[order]
    model = MADRRegressor(memory=memory).fit(tmp_path / "tall.h5")
    assert len(y) < sum(rows_read) < 1.3 * len(y)
    assert (
        model.n_passes_ == 1 and piloted(model) and 0.05 < model.model_.summary.plan["pilot"]["share"] < 0.3
    )
    assert_certificate_holds(model, tmp_path / "tall.h5")


@pytest.mark.parametrize(
    "changes", [{}, {"epsilon": 0.7}, {"C": 0.0}, {"nu": 0.9, "C": 20.0}, {"lambda1": -0.2}, {"lambda2": 0.0}]
)
@pytest.mark.filterwarnings("ignore:the fit stopped")
def test_claims_hold_wherever_the_rounds_are_evaluated(monkeypatch, changes):
    X, y = rows(2500, 2, seed=1)
    weights, terms = np.random.default_rng(2).integers(0, 4, len(y)) / 2, TERMS | changes
    optimum, rng = madr_optimum(X, y, **terms, weights=weights)[2], np.random.default_rng(3)
    exact, gaps = IncrementalNewton.optimum.fget, []
    for noise in (0.0, 0.01, 0.1):
        disturbed = property(
            lambda self, noise=noise: (best := exact(self)) * rng.normal(1, noise, len(best))
        )
        monkeypatch.setattr(IncrementalNewton, "optimum", disturbed)
        model = MADRRegressor(**terms, scale="none", max_passes=1).fit(X, y, weights)
        own = terms | {"epsilon": model.epsilon_ if "epsilon" in changes else None}
        least = madr_objective(X, y, model.coef_, model.intercept_, **own, weights=weights)
        sizes = np.abs(y - model.predict(X))
        if terms["C"] and "epsilon" not in changes:  # `least` has the best tube, and the model its own
            tubes = np.append(sizes, model.epsilon_)[:, None]
            costs = (terms.get("nu", 0.5) * tubes + np.maximum(sizes - tubes, 0)) @ weights
            least += terms["C"] * (costs[-1] - costs.min())
        assert piloted(model) and model.objective_ == pytest.approx(least, rel=1e-10)
        assert model.objective_ * (1 - model.duality_gap_) <= optimum * (1 + 1e-8)
        gaps.append(model.duality_gap_)
    assert gaps[0] < 0.05


def test_tangent_is_the_lagrangian_of_the_rounds_duals(monkeypatch):
    """In NumPy, on the exact scaling, with every round at a point and in a scaling of its own."""
    (X, y), pilots, finish = rows(300_000), [], Pilot.finish
    monkeypatch.setattr(Pilot, "finish", lambda self: pilots.append(self) or finish(self))
    MADRRegressor(**TERMS, max_passes=1).fit(X, y)
    solver = pilots[0]._solver
    problem, scaling, visits = solver.problem, solver.problem.design.scaling, solver._latest
    assert len({visit.guess.scaling.y_scale for visit in visits.values()}) > 2
    features = np.column_stack([(X - X.mean(axis=0)) * scaling.multiplier, np.ones(len(y))])
    target, (own, up, down) = (y - y.mean()) / y.std(), np.full((3, len(y)), np.nan)
    for number, visit in visits.items():
        point, part = (
            visit.guess.in_units_of(problem),
            np.concatenate([np.arange(*run) for run in pilots[0]._rounds[number]]),
        )
        own[part] = target[part] - features[part] @ point[:-1]
        up[part], down[part] = (
            smoothed_duals(sign * own[part] - point[-1], 1.0, solver._smoothing / y.std()) for sign in (1, -1)
        )
    theta = np.random.default_rng(0).normal(size=8) ** 2
    function, residuals, own = theta[:-1], target - features @ theta[:-1], own - own.mean()
    value = function @ function / 2 + 3 * own @ (residuals - own / 2) + len(y) * residuals.mean() ** 2 / 2
    value += (up - down) @ residuals + (len(y) / 2 - (up + down).sum()) * theta[-1]
    slopes = function - (3 * own + residuals.mean() + up - down) @ features
    tangent = incremental._joined(problem, list(visits.values()), theta, 1.0).tangent
    assert tangent.value == pytest.approx(value, rel=1e-10)
    np.testing.assert_allclose(tangent.gradient, [*slopes, len(y) / 2 - (up + down).sum()], atol=1e-5)


def timestamp(X, y, rng):
    X[:, 0] = 1.7e12 + np.arange(len(y))
    return X, y + 1e9 + 1e-5 * np.arange(len(y))


def late_columns(X, y, rng):
    X[:, :2] = 0, 5
    X[70_001:70_004, 0], X[150_001, 1] = 1, 5.001
    return X, y + 30 * X[:, 0]


def clusters(X, y, rng):
    groups = np.arange(len(y)) // 700
    return X + rng.normal(size=(groups[-1] + 1, X.shape[1]))[groups], y + 5 * rng.normal(size=groups[-1] + 1)[
        groups
    ]


def ties(X, y, rng):
    return np.sign(X), np.maximum(y - np.quantile(y, 0.8), 0).round()


def uneven_weights(X, y, rng):
    return X, y, np.exp(2 * rng.normal(size=len(y))) * (np.arange(len(y)) > len(y) / 3)


def no_noise(X, y, rng):
    return X, X.sum(axis=1)


@pytest.mark.parametrize("change", [timestamp, late_columns, clusters, ties, uneven_weights, no_noise])
def test_awkward_rows_are_certified(change):
    data = change(*rows(200_000), np.random.default_rng(4))
    assert_certificate_holds(MADRRegressor().fit(*data), *data)


@pytest.mark.parametrize("change", [lambda X, y, _: (X, y), ties, uneven_weights])
def test_chosen_values_give_the_same_model(change):
    data = change(*rows(200_000), np.random.default_rng(5))
    model = MADRRegressor().fit(*data)
    assert piloted(model) and np.array_equal(MADRRegressor().fit(*data).coef_, model.coef_)
    given = MADRRegressor(**model.model_.summary.chosen).fit(*data)
    np.testing.assert_allclose(given.coef_, model.coef_, rtol=1e-9)


def test_choice_that_the_first_round_misjudges_is_made_again(monkeypatch):
    X, y = rows(200_000)
    choices, choose = [Choice(1.0, 16.0)], Pilot._choose
    monkeypatch.setattr(Pilot, "_choose", lambda self: choices.pop() if choices else choose(self))
    model = MADRRegressor().fit(X, y)
    assert not choices and model.C_ == without_pilot(MADRRegressor(), X, y).C_
    np.testing.assert_allclose(
        MADRRegressor(**model.model_.summary.chosen).fit(X, y).coef_, model.coef_, rtol=1e-9
    )


def test_wild_rows_are_skipped():
    X, y = rows(200_000)
    X[123_456, 2], y[1000::50_000] = -1e30, 1e7
    with pytest.warns(WildValueWarning, match="skipped 5 rows.*row 1000"):
        model = MADRRegressor().fit(X, y)
    with pytest.warns(WildValueWarning):
        assert_certificate_holds(model, X, y)


def skipped_and_said(model, fit, *data):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", WildValueWarning)
        return fit(model, *data).n_skipped_, [str(each.message) for each in said]


@pytest.mark.parametrize("later", ["nothing", "a further column", "a value in the gap", "a full gap", "more"])
def test_the_pilots_fences_stand_only_if_all_rows_agree(later, rows_read, monkeypatch):
    (X, y), rounds, random = rows(200_000), [], np.random.default_rng(0)
    X[random.choice(len(y), 400, replace=False), 2] = -9999
    deal = pilot.deal_rounds
    monkeypatch.setattr(pilot, "deal_rounds", lambda *each: rounds.append(deal(*each)) or rounds[-1])
    model = MADRRegressor(random_state=0, tol=1e-3)
    skipped_and_said(model, MADRRegressor.fit, X, y)
    assert sum(rows_read) < 1.8 * len(y)
    unseen = np.concatenate([np.arange(*run) for run in rounds[0][-1]])
    count, column, values = {
        "nothing": (0, 2, 0),
        "a further column": (3, 4, 1e6),
        "a value in the gap": (1, 2, -1000),
        "a full gap": (300, 2, -np.geomspace(5, 9999, 300)),
        "more": (8000, 2, -9999),  # too many to be wild
    }[later]
    X[unseen[:count], column] = values
    found = skipped_and_said(model, MADRRegressor.fit, X, y)
    with warnings.catch_warnings(action="ignore", category=WildValueWarning):
        assert_certificate_holds(model, X, y)
    assert found == skipped_and_said(model, without_pilot, X, y)
    assert (found[0] == 0) == (later in ("a full gap", "more"))


@pytest.mark.parametrize("row", [0, 77_777, 199_999])
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e200])
def test_bad_values_give_the_usual_error(row, value):
    X, y = rows(200_000)
    X[row, 3] = X[-1, 3] = value
    with pytest.raises(DataError) as usual:
        without_pilot(MADRRegressor(n_jobs=1), X, y)
    with pytest.raises(DataError) as found:
        MADRRegressor(n_jobs=1).fit(X, y)
    assert str(found.value) == str(usual.value)


def test_several_files_are_read_as_one(tmp_path):
    X, y = rows(200_000)
    paths = [tmp_path / f"{number}.npz" for number in range(3)]
    for path, part, dtype in zip(paths, np.split(np.arange(len(y)), [3, 90_001]), "dfd", strict=True):
        np.savez(path, X=X[part].astype(dtype), y=y[part])
    model = MADRRegressor().fit(paths)
    assert piloted(model)
    assert_certificate_holds(model, paths)


@pytest.mark.parametrize(
    "model",
    [
        TwinSVR(),
        MADRRegressor(coverage=0.9),
        MADRRegressor(lambda1=0, lambda2=0),
        MADRRegressor(solver="asgd"),
    ],
)
def test_other_fits_have_no_pilot(model):
    assert "pilot" not in model.fit(*rows(20_000)).model_.summary.plan


@pytest.mark.parametrize("n_rows", [7, 1000, 10_000_019])
def test_rounds_have_every_row_once(n_rows):
    rounds = deal_rounds(n_rows, (0.01, 0.29, 0.7), 24, seed=1)
    runs = np.sort(np.concatenate(rounds), axis=0)
    assert np.array_equal(np.append(runs[:, 0], n_rows), np.append(0, runs[:, 1]))
    assert np.diff(rounds[1]).sum() == pytest.approx(0.29 * n_rows, abs=50)


@pytest.mark.parametrize("d", [1, 8, 17, 40, 300])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("shifted", [False, True])
def test_round_sums_what_separate_jobs_do(d, dtype, weighted, shifted):
    rng = np.random.default_rng(d)
    X, y = (rng.normal(size=(700, d)) * (rng.random((700, d)) < 0.7)).astype(dtype), rng.normal(size=700)
    weights = rng.integers(0, 3, 700) / 2 if weighted else None
    features, origin = FeatureMap(rng.normal(size=d) if shifted else None), rng.normal(size=d + 1)
    loss = {"curvature": 3.0, "above": 1.0, "below": 0.5, "smoothing": 0.1, "y_centre": 0.2, "y_factor": 1.5}
    loss |= {"intercept": 0.1, "width": 0.4}
    queries = [Query(features, None, loss, rng.normal(size=d) / d, wants_soft_slope=True) for _ in range(2)]
    jobs, results = (
        [RoundJob(queries, origin, True), evaluation := Evaluation(queries), MomentsJob(d, None)],
        [],
    )
    for job in jobs:
        running = job.start()
        for start, stop in ((0, 1), (1, 24), (24, 700)):
            job.add(running, Chunk.dense(X, y, weights).slice(start, stop))
        results.append(job.finish(running))
    (sums, *moments), (first, second) = results[0], evaluation.answers(results[1])
    close = {"rtol": 1e-10, "atol": 1e-10}
    np.testing.assert_allclose(sums.totals[0, :-1], list(first.totals.values())[:-1], **close)
    np.testing.assert_allclose(sums.totals[1, :3], list(second.totals.values())[:3], **close)
    np.testing.assert_allclose(3 * sums.slopes[0] + sums.slopes[1], first.slope, **close)
    np.testing.assert_allclose(sums.slopes[2], first.soft_slope, **close)
    for found, expected in zip(moments, results[2], strict=True):
        for name in ("weight", "mean", "scatter", "present", "n_rows", "counts", "noise"):
            np.testing.assert_allclose(getattr(found, name), getattr(expected, name), **close)
    reach = np.abs(np.column_stack([X, y]) - origin)[slice(None) if weights is None else weights > 0].max(
        axis=0
    )
    np.testing.assert_allclose(np.append(moments[0].reach, moments[1].reach), reach, **close)

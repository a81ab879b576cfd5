"""Fits that share their sweeps reach the optimum that each would alone."""

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.model_selection import ParameterGrid

from madr_stream import MADRRegressorCV, TwinSVR
from madr_stream.objective import Loss
from madr_stream.plan import memory, planner
from madr_stream.plan.planner import Stage
from madr_stream.search import fold_fits
from madr_stream.solvers.dual import sweeps

from .. import reference
from ..plan_helpers import fit_planned


@pytest.fixture
def sizes(monkeypatch):
    """Of the bundles that are swept."""
    seen, sweep = set(), sweeps.sweep
    monkeypatch.setattr(sweeps, "sweep", lambda fits, *a, **k: seen.add(len(fits)) or sweep(fits, *a, **k))
    return seen


def rows(n=300, d=120, dtype="f8"):
    random = np.random.default_rng(0)
    X = sp.random(n, d, 12 / d, "csr", dtype, random_state=0)
    return X, X @ random.normal(size=d) + 0.3 * random.standard_t(4, n) + 1, random.choice([0, 0.5, 2], n)


@pytest.mark.parametrize(("dtype", "scale"), [("f4", "none"), ("f8", "auto")])
def test_a_twin_models_sides_share_one_threads_sweeps(dtype, scale, sizes):
    X, y, weights = rows(dtype=dtype)
    by_sweeps = lambda limit: (Stage("dual", "diagonal", limit),)  # noqa: E731
    model = fit_planned(TwinSVR(C=1, scale=scale, n_jobs=1), X, y, weights, by_sweeps)
    exact = TwinSVR(C=1, scale=scale, tol=1e-8).fit(X.toarray(), y, weights).objective_
    assert 2 in sizes and model.converged_
    assert exact * (1 - 1e-7) <= model.objective_ <= exact / (1 - model.duality_gap_) * (1 + 1e-7)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_searchs_fits_are_certified_against_the_true_optimum(threads, sizes, monkeypatch):
    (X, y, weights), solved, solve = rows(150, 40), [], fold_fits.solve
    monkeypatch.setattr(planner, "_sweeps_worth_a_gram", lambda *_: np.inf)
    monkeypatch.setattr(planner, "_wide_stages", lambda *_: [Stage("dual", "diagonal", 5000)])
    monkeypatch.setattr(fold_fits, "solve", lambda *each, **k: solved.append(each[2]) or solve(*each, **k))
    grid = [{"C": [C], "lambda1": [0.1], "lambda2": [more]} for C in (0, 0.3, 2) for more in (0.05, 0.5)]
    grid += [{"C": [1], "lambda1": [0], "lambda2": [0]}]
    train = np.arange(110)
    MADRRegressorCV(grid, [(train, np.arange(110, 150))], scale="none", n_jobs=threads).fit(X, y, weights)
    assert {3, 4} <= sizes
    for state, settings in zip(solved[0], grid, strict=True):
        terms = {name: value for name, (value,) in settings.items()}
        optimum = reference.madr_optimum(
            X[train].toarray(), y[train], weights=weights[train], nu=0.5, **terms
        )[2]
        assert state.lower_bound <= optimum * (1 + 1e-7) and state.objective == pytest.approx(
            optimum, rel=1e-5
        )


@pytest.mark.parametrize(
    ("most", "threads", "n_folds"),
    [(8, 2, [2, 2, 1]), (8, 1, [1] * 3), (24, 2, [3]), (7, 64, [3] * 4), (0, 2, [1] * 24)],
)
def test_a_search_by_sweeps_runs_one_folds_settings_together(most, threads, n_folds):
    batches = list(fold_fits._by_folds(range(8), range(3), most, threads))
    assert sorted(fit for batch in batches for fit in batch) == [(i, k) for i in range(8) for k in range(3)]
    assert [len({fold for _, fold in batch}) for batch in batches] == n_folds
    assert max(map(len, batches)) <= max(most, 1)


@pytest.mark.parametrize(("at_once", "on_disk"), [(1, False), (2, True), (4, False)])
def test_fits_that_inherit_duals_are_certified_against_the_true_optimum(at_once, on_disk, monkeypatch):
    (X, y, weights), fits, solve, row_state = rows(150, 40), [], fold_fits.solve, sweeps.RowState

    def record(passes, problems, states, *more, **options):
        fits.extend((each.loss, own, bool(own.inherited)) for each, own in zip(problems, states, strict=True))
        solve(passes, problems, states, *more, **options)

    monkeypatch.setattr(planner, "_sweeps_worth_a_gram", lambda *_: np.inf)
    monkeypatch.setattr(planner, "_wide_stages", lambda *_: [Stage("dual", "diagonal", 5000)])
    monkeypatch.setattr(memory, "fits_at_once", lambda *_, **__: at_once)
    monkeypatch.setattr(fold_fits, "WIDE_FEATURES", 10)
    monkeypatch.setattr(fold_fits, "solve", record)
    if on_disk:
        monkeypatch.setattr(
            sweeps, "RowState", lambda shape, kind, _, start: row_state(shape, kind, 0, start)
        )
    axes = {"C": [0, 0.3, 1], "lambda1": [0], "lambda2": [0.05, 0.2, 0.5], "epsilon": [None, 0.2]}
    settings = [*ParameterGrid(axes), {"C": 0.3, "lambda1": 0, "lambda2": 0, "epsilon": None}]
    by_loss = {Loss.madr(nu=0.5, **each): each for each in settings}
    grid, train = [{name: [value] for name, value in each.items()} for each in settings], np.arange(110)
    search = MADRRegressorCV(grid, [(train, np.arange(110, 150))], scale="none", tol=1e-7, n_jobs=1)
    search.fit(X, y, weights)
    assert sum(inherited for *_, inherited in fits) >= 3
    for loss, state, _ in fits:
        *_, optimum = reference.madr_optimum(
            X[train].toarray(), y[train], weights=weights[train], **by_loss[loss]
        )
        assert state.within(1e-7) and state.lower_bound <= optimum * (1 + 1e-7)
        assert state.objective == pytest.approx(optimum, rel=1e-6)

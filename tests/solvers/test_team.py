"""Threads that share one fit's sweep reach its optimum, in about as many sweeps, whatever their timing."""

import dask.array
import distributed
import numpy as np
import pytest
import scipy.sparse as sp

from madr_stream import MADRRegressor
from madr_stream.plan import costs
from madr_stream.plan.planner import Stage
from madr_stream.solvers.dual import team

from .. import reference
from ..passes.test_cluster import write
from ..plan_helpers import fit_planned
from .test_gram_products import ragged

LOSSES = [
    {"C": 1, "lambda1": 0.5, "lambda2": 0.5},
    {"C": 1, "lambda1": 0, "lambda2": 0},
    {"C": 0, "lambda1": 0, "lambda2": 0.5},
]


@pytest.fixture
def lanes(monkeypatch):
    """Of each shared sweep. Any number of rows is enough for one."""
    seen, sweep = [], team.Lanes.sweep
    monkeypatch.setattr(costs, "sweep_lanes", lambda values, columns, threads: max(int(threads), 1))
    monkeypatch.setattr(team.Lanes, "sweep", lambda *a, **k: seen.append(a[4]) or sweep(*a, **k))
    return seen


def text(n, d, seed=0, length=12):
    """Zipf's law for the columns, and rows of unit length."""
    random = np.random.default_rng(seed)
    columns = (d ** random.random(n * length)).astype("i4") - 1
    X = sp.csr_array((np.log(2.0 + columns), columns, np.arange(n + 1) * length), (n, d))
    X.sum_duplicates()
    X.data /= np.repeat(np.sqrt((X * X).sum(axis=1)), np.diff(X.indptr))
    return X, X @ random.normal(size=d) + 0.4 * random.standard_t(4, n) + 1


def by_sweeps(X, y, weights=None, **settings):
    stages = lambda limit: (Stage("dual", "diagonal", limit),)  # noqa: E731
    return fit_planned(MADRRegressor(**settings), X, y, weights, stages)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("threads", [2, 5])
def test_the_certificate_holds_against_the_true_optimum(loss, threads, lanes):
    (X, y), weights = text(400, 150), np.random.default_rng(0).choice([0, 0.5, 2], 400)
    model = by_sweeps(X, y, weights, **loss, scale="none", tol=1e-6, n_jobs=threads)
    optimum = reference.madr_optimum(X.toarray(), y, weights=weights, nu=0.5, **loss)[2]
    assert lanes[0] == threads and model.converged_
    assert optimum * (1 - 1e-7) <= model.objective_ <= optimum / (1 - model.duality_gap_) * (1 + 1e-7)


@pytest.mark.parametrize("loss", LOSSES)
def test_sharing_costs_few_further_sweeps(loss, lanes):
    X, y = text(12_000, 12_000, length=30)
    alone, shared = (by_sweeps(X, y, **loss, n_jobs=threads) for threads in (1, 4))
    assert set(lanes) == {4} and shared.n_passes_ <= alone.n_passes_ + 3
    assert shared.objective_ == pytest.approx(alone.objective_, rel=1e-4)


def test_the_model_does_not_depend_on_how_many_threads_come(lanes, monkeypatch):
    X, y = text(3000, 2000)
    together = by_sweeps(X, y, C=1, n_jobs=3)
    monkeypatch.setattr(team, "in_parallel", lambda tasks, _: [task() for task in reversed(tasks)])
    assert lanes and np.array_equal(by_sweeps(X, y, C=1, n_jobs=3).coef_, together.coef_)


def test_lanes_that_clash_on_copies_of_rows_give_way(lanes):
    X, y = text(300, 20_000, length=30)
    X, y = sp.vstack([X] * 16, format="csr"), np.tile(y, 16)
    alone, shared = (by_sweeps(X, y, C=1, scale="none", n_jobs=threads) for threads in (1, 8))
    assert lanes[0] == 8 > lanes[-1] and shared.converged_ and shared.n_passes_ <= 2 * alone.n_passes_
    assert shared.objective_ == pytest.approx(alone.objective_, rel=1e-4)


def test_windows_of_a_file_share_their_sweeps(lanes):
    X, y = text(60_000, 5000, length=30)
    whole, windowed = (by_sweeps(X, y, C=1, n_jobs=2, memory=memory) for memory in ("1GB", "24MB"))
    assert len(lanes) > whole.n_passes_ + windowed.n_passes_ and windowed.converged_
    assert windowed.objective_ == pytest.approx(whole.objective_, rel=1e-4)


@pytest.mark.parametrize("threads", [1, 3])
def test_empty_columns_and_the_chunks_layouts_change_nothing(threads, lanes, tmp_path):
    """With so many columns, a sweep fetches those of a coming row, which may be in another chunk."""
    (X, y), paths = ragged(600, 300), [tmp_path / f"{number}.h5" for number in range(3)]
    wide = sp.csr_array((X.data, 250 * X.indices, X.indptr), (600, 75_000))
    for path, rows, index in zip(paths, np.split(np.arange(600), 3), ("i4", "i8", "i4"), strict=True):
        part = wide[rows]
        part.indices = part.indices.astype(index)
        write(path, part, y[rows])
    found = by_sweeps(paths, None, C=0.1, scale="none", tol=1e-6, n_jobs=threads)
    exact = MADRRegressor(C=0.1, scale="none", tol=1e-8).fit(X.toarray(), y)
    assert found.converged_ and found.objective_ == pytest.approx(exact.objective_, rel=1e-6)


def test_a_window_may_have_no_weight(lanes):
    X, y = text(60_000, 5000, length=30)
    weights = np.arange(60_000) < 100
    found = by_sweeps(X, y, weights, C=1, scale="none", n_jobs=2, memory="24MB")
    exact = MADRRegressor(C=1, scale="none", tol=1e-8).fit(X[:100], y[:100])
    assert found.converged_ and found.n_passes_ < 30
    assert found.objective_ == pytest.approx(exact.objective_, rel=1e-4)


def test_a_shards_threads_share_its_sweeps(lanes):
    X, y = text(2000, 8000)
    place = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": None, "memory_limit": 0}
    with distributed.Client(n_workers=2, threads_per_worker=2, processes=False, **place) as client:
        blocks = dask.array.from_array(sp.csr_matrix(X), (1000, -1), asarray=False)
        found = MADRRegressor(C=1, n_jobs=2).fit(blocks, dask.array.from_array(y, 1000), client=client)
    assert lanes and found.converged_
    assert found.objective_ == pytest.approx(MADRRegressor(C=1, n_jobs=1).fit(X, y).objective_, rel=2e-4)

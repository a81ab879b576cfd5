"""Many threads change neither the model nor the memory, and leave the process as it was."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse as sp
from threadpoolctl import threadpool_info, threadpool_limits

from madr_stream import MADRRegressor
from madr_stream.system.blas import SINGLE_THREADED
from madr_stream.system.threads import in_parallel
from tests.fit.test_training import awkward, wide
from tests.plan_helpers import fit_planned

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("settings", [{}, {"kernel": "rbf", "n_components": 150}], ids=["linear", "rbf"])
@pytest.mark.parametrize("layout", [np.asarray, sp.csr_matrix])
def test_a_shared_gram_matrix_is_that_of_separate_lanes(settings, layout):
    X, y = awkward(9000)
    data = layout(X), y, np.random.default_rng(0).random(len(y))
    apart, shared = (
        fit_planned(MADRRegressor(C=1, n_jobs=3, **settings), *data, gram_sharers=n) for n in (1, 3)
    )
    assert shared.n_passes_ == apart.n_passes_
    np.testing.assert_allclose(shared.predict(X), apart.predict(X), rtol=1e-7)


@pytest.mark.parametrize("data", [awkward(100_000), wide(20_000)], ids=["tall", "wide"])
@pytest.mark.parametrize("settings", [{"C": 1}, {"lambda1": 0, "lambda2": 0}], ids=["mixed", "tube"])
def test_64_threads_reach_the_optimum_of_one(data, settings):
    one, many = (MADRRegressor(n_jobs=n, **settings).fit(*data) for n in (1, 64))
    assert many.converged_ and many.objective_ == pytest.approx(one.objective_, rel=1e-4)


def test_three_rows_of_a_million_features_train_on_64_threads():
    X = sp.csr_matrix(([1.0, 2.0, 3.0], [0, 5, 999_999], [0, 1, 2, 3]))
    assert MADRRegressor(n_jobs=64).fit(X, [1.0, 2.0, 4.0]).converged_


def test_thousands_of_landmarks_are_factorised_with_or_without_pivots():
    X = np.random.default_rng(0).normal(size=(2001, 12))
    for rows, rank in ((X, 2001), (np.vstack([X[:-1], X[:1]]), 2000)):
        model = MADRRegressor(C=0, kernel="rbf", gamma="scale", n_components=2001).fit(rows, rows[:, 0])
        assert model.converged_ and model.model_.features.kernel.landmarks.n_rows == rank


def blas_threads():
    return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}


def test_blas_keeps_the_callers_threads():
    X, y = awkward(2000)
    with threadpool_limits(2):
        before, model = blas_threads(), MADRRegressor().fit(X, y)
        for _ in zip(model.predict_chunks(X), model.predict_chunks(X), strict=True):
            assert blas_threads() == before
        next(model.predict_chunks(X))  # abandoned
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda _: MADRRegressor().fit(X, y), range(6)))
        assert blas_threads() == before


def test_a_few_tasks_keep_to_the_same_threads_and_nested_ones_take_others():
    """Or every thread's heap would grow to hold them."""

    def threads_of(count, barrier=None):
        barrier = barrier or threading.Barrier(count)
        return set(in_parallel([lambda: (barrier.wait(10), threading.get_ident())[1]] * count, 16))

    threads_of(16)
    assert len(set.union(*(threads_of(3) for _ in range(20)))) == 3
    all_six = threading.Barrier(6)
    assert len(set.union(*in_parallel([lambda: threads_of(3, all_six)] * 2, 16))) == 6


def test_blas_has_one_thread_wherever_a_job_runs():
    """Also after a job on another thread, and where the first of two jobs ends first."""
    barrier = threading.Barrier(2)

    def on_both_threads():
        return in_parallel([lambda: (barrier.wait(10), blas_threads())[1]] * 2, 2)

    with ThreadPoolExecutor(1) as other:
        before = blas_threads(), other.submit(blas_threads).result()
        with SINGLE_THREADED:
            assert on_both_threads() == [{1}, {1}]
        other.submit(SINGLE_THREADED.hold).result()
        try:
            assert other.submit(on_both_threads).result() == [{1}, {1}]
        finally:
            SINGLE_THREADED.hold()
            other.submit(SINGLE_THREADED.release).result()
            during = blas_threads()
            SINGLE_THREADED.release()
        assert during == {1} and (blas_threads(), other.submit(blas_threads).result()) == before


def test_a_fit_on_another_thread_gives_the_same_model():
    X = sp.random_array((3000, 60_000), density=2e-4, format="csr", random_state=0)
    y = X @ np.random.default_rng(0).normal(size=60_000)
    with ThreadPoolExecutor(1) as other:
        here = MADRRegressor(C=0.3, n_jobs=1).fit(X, y)
        there = other.submit(MADRRegressor(C=0.3, n_jobs=1).fit, X, y).result()
    np.testing.assert_array_equal(there.coef_, here.coef_)


PEAK = """
import re, sys, warnings, madr_stream
warnings.simplefilter("ignore")
model = getattr(madr_stream, sys.argv[2])(C=1, memory=sys.argv[3], n_jobs=64, max_passes=2)
def size(name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
before = size("VmRSS")
model.fit(sys.argv[1])
print(size("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("kind", "shape", "memory"),
    [("MADRRegressor", (200_000, 1_000_000), 512), ("PINSVR", (1_000_000, 20_000), 32)],
)
def test_wide_fits_keep_the_memory(kind, shape, memory, tmp_path):
    """Neither the lanes' sums nor the duals in a temporary file may pile up."""
    import h5py

    (n, d), random = shape, np.random.default_rng(0)
    with h5py.File(tmp_path / "wide.h5", "w") as file:
        file["y"], file["X/data"] = random.normal(size=n), np.ones(2 * n, np.float32)
        file["X/indices"] = (random.integers(d // 2, size=(n, 2)) + [0, d // 2]).ravel().astype(np.int32)
        file["X/indptr"], file["X"].attrs["shape"] = np.arange(0, 2 * n + 1, 2), shape
    command = [sys.executable, "-c", PEAK, tmp_path / "wide.h5", kind, f"{memory}MB"]
    assert int(subprocess.run(command, capture_output=True, check=True).stdout) < memory + 60

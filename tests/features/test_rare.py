"""Columns with few non-zeros under `scale="auto"`: tiny values throw no prediction, and units change none."""

import numpy as np
import pytest
import scipy.sparse as sp

from madr_stream import MADRRegressor
from madr_stream.data import as_dataset
from madr_stream.data.dataset import Span
from madr_stream.features.moments import MomentSums
from madr_stream.features.scaling import Scaling
from madr_stream.system.resources import Resources
from tests.fit.test_training import distance

pytestmark = pytest.mark.filterwarnings("error")


def test_a_rare_column_with_a_tiny_value_throws_no_prediction():
    random = np.random.default_rng(5)
    X = sp.random(3000, 5000, density=0.002, format="csr", random_state=random)
    y = X @ random.normal(size=5000)
    model = MADRRegressor(tol=1e-7).fit(X[:2000], y[:2000])
    assert model.score(X[2000:], y[2000:]) > 0.1
    rescaled = X.multiply(10.0 ** random.integers(-5, 5, 5000)).tocsr()
    other = MADRRegressor(tol=1e-7).fit(rescaled[:2000], y[:2000])
    assert distance(other.predict(rescaled), model.predict(X), y) < 0.002


@pytest.mark.parametrize("case", ["equal weights", "whole weights", "a few copies", "among indicators"])
def test_weights_copies_and_indicators_hide_no_tiny_value(case):
    random = np.random.default_rng(0)
    columns = (25_000 * random.random(96_000) ** 3).astype(int)
    signed = np.where(columns % 5, 1, random.normal(size=96_000))
    values = signed if case == "among indicators" else random.random(96_000)
    X = sp.csr_matrix((values, (np.arange(96_000) // 12, columns)), (8000, 25_000))
    y = X @ random.normal(size=25_000) + 0.3 * random.normal(size=8000)
    train = np.r_[:4000, : 800 * (case == "a few copies")]
    weights = {"equal weights": np.full(4000, 3), "whole weights": random.integers(1, 6, 4000)}.get(case)
    model = MADRRegressor(C=1, lambda1=0.1, lambda2=0.5, tol=1e-3).fit(X[train], y[train], weights)
    assert model.score(X[4000:], y[4000:]) > 0.1


def rare_columns(values, random):
    columns = (15_000 * random.random(60_000) ** 3).astype(int)
    drawn = {
        "uniform": random.random(60_000),
        "signed": random.normal(size=60_000),
        "half indicators": np.where(columns % 2, 1, random.random(60_000)),
        "counts": random.geometric(0.7, 60_000).astype(float),
        "indicators": np.ones(60_000),
    }[values]
    return sp.csr_matrix((drawn, (np.arange(60_000) // 12, columns)), (5000, 15_000))


@pytest.mark.parametrize("values", ["uniform", "signed", "half indicators"])
@pytest.mark.parametrize("rows", ["once", "five times", "resampled", "joined"])
def test_repeated_values_hide_no_tiny_one(values, rows):
    random = np.random.default_rng(3)
    X, once = rare_columns(values, random), np.arange(2500)
    train = {"once": once, "resampled": random.choice(once, 5000)}.get(rows, np.tile(once, 5))
    X = X[np.r_[train, 2500:5000]]
    if rows == "joined":
        X = sp.hstack([X, random.normal(size=(X.shape[0], 2))], format="csr")
    y = X @ random.normal(size=X.shape[1]) + 0.3 * random.normal(size=X.shape[0])
    model = MADRRegressor(C=1, lambda1=0.1, lambda2=0.5, tol=1e-3).fit(X[:-2500], y[:-2500])
    assert model.score(X[-2500:], y[-2500:]) > 0.1


@pytest.mark.parametrize("values", ["uniform", "signed", "half indicators"])
@pytest.mark.parametrize("order", [np.tile, np.repeat])
def test_a_stream_of_repeated_rows_is_never_thrown(values, order):
    random = np.random.default_rng(3)
    X, model = rare_columns(values, random), MADRRegressor()
    y = X @ random.normal(size=15_000) + 0.3 * random.normal(size=5000)
    for rows in np.array_split(order(np.arange(2500), 5), 25):
        assert model.partial_fit(X[rows], y[rows]).score(X[2500:], y[2500:]) > -0.1
    assert model.score(X[2500:], y[2500:]) > 0.2


@pytest.mark.parametrize("values", ["uniform", "signed", "counts", "indicators"])
@pytest.mark.parametrize("units", ["far apart", "close", "blocks", "a few"])
def test_units_are_not_mistaken_for_tiny_values(values, units):
    random = np.random.default_rng(4)
    X = rare_columns(values, random)
    factors = {
        "far apart": 10 ** random.uniform(-3, 3, 15_000),
        "close": random.uniform(0.1, 10, 15_000),
        "blocks": np.repeat(10 ** random.uniform(-3, 3, 500), 30),
        "a few": np.where(random.random(15_000) < 0.02, 1e-4, 1),
    }[units]

    def multiplier(X):
        sums = MomentSums(15_000)
        with as_dataset(X, np.zeros(5000), resources=Resources()) as dataset:
            sums.add(dataset.read(Span(0, 5000)))
        return Scaling.of("auto", sums.moments(), sums.moments().take([0])).multiplier

    np.testing.assert_allclose(multiplier(X @ sp.diags(factors)) * factors, multiplier(X), rtol=1e-6)


@pytest.mark.parametrize("unit", [1e-170, 1, 1e100])
@pytest.mark.parametrize("sparse", [False, True])
def test_a_columns_count_is_its_effective_number_of_rows(sparse, unit):
    random = np.random.default_rng(0)
    X, weights = random.normal(size=(90, 7)) * (random.random((90, 7)) < 0.3), random.integers(0, 2, 90) * 1.0
    weights[30:60] *= random.exponential(size=30)
    parts = [MomentSums(7), MomentSums(7)]
    with as_dataset(
        sp.csr_matrix(X) if sparse else X, weights, unit * weights, resources=Resources()
    ) as dataset:
        for start in range(0, 90, 15):
            parts[start >= 75].add(dataset.read(Span(start, start + 15)))
    total = parts[0].moments() + parts[1].moments()
    np.testing.assert_allclose(total.counts, (weights @ (X != 0)) ** 2 / (weights**2 @ (X != 0)))


def test_rare_columns_are_judged_by_their_neighbours_whatever_the_weights_unit():
    random = np.random.default_rng(7)
    indicators = sp.csr_matrix(
        (np.ones(4000), random.integers(3000, size=4000), np.arange(4001)), (4000, 3000)
    )
    signed = sp.random(4000, 1500, density=0.0005, random_state=random, data_rvs=random.standard_normal)
    X, y = sp.hstack([indicators, signed]).tocsr(), indicators @ random.normal(size=3000)
    model = MADRRegressor(C=1, tol=1e-7).fit(X[:3000], y[:3000])
    assert model.score(X[3000:], y[3000:]) > 0.35
    light = MADRRegressor(C=8, lambda1=4, lambda2=4, tol=1e-7).fit(X[:3000], y[:3000], np.full(3000, 1 / 8))
    assert distance(light.predict(X), model.predict(X), y) < 0.002

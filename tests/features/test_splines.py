"""The compiled splines and backfitting, against plain NumPy."""

from functools import reduce

import numpy as np
import pytest
import scipy.sparse as sp

from madr_stream._core.backfitting import Block, best_penalty, screen_pair
from madr_stream.data import Chunk, as_chunk
from madr_stream.features.splines import HATS, LEVELS, LINE, SCORES, Basis, Line, Splines, SplineTerm


def functions(basis, x):
    if basis.kind == LEVELS:
        return 1.0 * (x[:, None] == np.arange(basis.size))
    if basis.kind == SCORES:
        return 1.0 * (x[:, None] == np.arange(len(basis.knots))) @ np.array(basis.knots)[:, None]
    if basis.kind == LINE:
        low, centre, high = basis.knots
        return (np.clip(x, low, high)[:, None] - centre) / (high - low)
    return np.column_stack([np.interp(x, basis.knots, each) for each in np.eye(basis.size)])


def products(bases, X):
    parts = (functions(basis, X[:, basis.variable]) for basis in bases)
    return reduce(lambda a, b: (a[:, :, None] * b[:, None]).reshape(len(X), -1), parts)


def features(splines, X):
    lines = [
        (np.clip(X[:, [each.variable]], each.low, each.high) - each.centre) * each.scale
        for each in splines.lines
    ]
    return np.hstack(lines + [term.scale * products(term.bases, X) for term in splines.terms])


def hats(variable, size, seed=0):
    return Basis(variable, HATS, size, tuple(np.sort(np.random.default_rng(seed).normal(size=size)).tolist()))


def rows(n, seed=0):
    """Two numbers, which reach the knots and go beyond, and two keys, of which some are unknown."""
    random = np.random.default_rng(seed)
    X = np.column_stack([2 * random.normal(size=(n, 2)), random.integers(0, 7, (n, 2))])
    X[:5, 0] = hats(0, 5).knots[:n]
    return X


FIRST = hats(0, 5), hats(0, 17), Basis(0, LINE, 1, (-1, 0.2, 2)), Basis(2, LEVELS, 5)
SECOND = hats(1, 2), hats(1, 13), Basis(3, LEVELS, 7), Basis(3, SCORES, 1, (0.3, -1, 0.5, 0, 1))
TERMS = [(a,) for a in FIRST + SECOND] + [(a, b) for a in FIRST for b in SECOND]


@pytest.mark.parametrize(("n_rows", "n_terms"), [(1, 24), (203, 24), (70, 1), (66, 9)])
def test_rows_and_predictions_have_the_stated_features(n_rows, n_terms):
    terms = tuple(SplineTerm(bases, 0.5 + k) for k, bases in enumerate(TERMS[:n_terms]))
    splines, X = Splines(4, (Line(1, 0.3, 2.0, -3.0, 1.0),), terms), rows(n_rows)
    expected = features(splines, X)
    coefs = np.random.default_rng(1).normal(size=(2, splines.n_features))
    for chunk in Chunk.dense(X), as_chunk(sp.csr_array(X))[0]:
        np.testing.assert_allclose(splines(chunk).matrix().toarray(), expected, atol=1e-12)
        np.testing.assert_allclose(splines(chunk, np.float32).matrix().toarray(), expected, atol=1e-5)
        np.testing.assert_allclose(splines.times(chunk, coefs), coefs @ expected.T, atol=1e-10)
    indices = splines(Chunk.dense(X)).indices.reshape(n_rows, -1)
    assert (np.diff(indices) > 0).all()


@pytest.mark.parametrize("size", [2, 3, 9, 200])
@pytest.mark.parametrize(("skew", "unit"), [(0.1, 1.0), (8.0, -1.0), (1.0, 1e-315), (0.1, 1e308)])
def test_values_find_their_segment_however_the_knots_crowd(size, skew, unit):
    knots = np.unique(np.random.default_rng(size).lognormal(0, skew, size) * unit)
    x = np.concatenate(
        [knots, np.nextafter(knots, -np.inf), knots[1:] / 2 + knots[:-1] / 2, [-1e308, 1.7e308]]
    )
    places, _ = Basis(0, HATS, len(knots), tuple(knots)).locate(x)
    np.testing.assert_array_equal(places, knots[1:-1].searchsorted(x, side="right"))


@pytest.mark.parametrize(
    "damage",
    [
        {"knots": [0.0, 0.0, 1.0]},
        {"knots": [0.0, float("nan"), 1.0]},
        {"size": 4},
        {"variable": 2},
        {"kind": "line"},
        {"kind": "waves"},
    ],
)
def test_damaged_splines_are_refused(damage):
    basis = {"variable": 0, "kind": "hats", "size": 3, "knots": [0.0, 0.5, 1.0]}

    def fields(basis):
        return {"n_variables": 2, "lines": [], "terms": [{"bases": [basis], "scale": 1.0}]}

    assert Splines.from_dict(fields(basis)).n_features == 3
    with pytest.raises((KeyError, ValueError)):
        Splines.from_dict(fields(basis | damage))


@pytest.mark.parametrize("bases", [each for each in TERMS if each[0].kind != HATS or each[-1].kind == HATS])
def test_a_visit_solves_its_term_at_the_best_penalty(bases):
    random, X = np.random.default_rng(2), rows(3000)
    Z, weights = products(bases, X), random.uniform(0.5, 1.5, 3000)
    truth, old = 0.5 * random.normal(size=(2, Z.shape[1])) + 1
    partial = Z @ truth + random.normal(size=3000)
    located = [(*each.locate(X[:, each.variable]), each.size, each.kind == HATS) for each in bases]
    block, residuals = Block(located[0] if len(bases) > 1 else None, located[-1]), partial.copy()
    block.subtract(old, residuals)
    np.testing.assert_allclose(residuals, partial - Z @ old, atol=1e-5)
    band, sums = block.gram(weights), block.products(weights, residuals, old)
    gram, b = Z.T @ (weights[:, None] * Z), Z.T @ (weights * partial)
    np.testing.assert_allclose(sums.T, [b, (Z**2).T @ (weights * partial**2)], rtol=1e-4, atol=1e-3)
    sums[:, 1] = band[:, 0]  # as if every row had the same noise
    penalty, gain, coef = best_penalty(band, sums, 1.0, 100.0, 1e-6, 1e6)

    def evidence(penalty):
        matrix = gram + penalty * np.eye(len(b))
        return (b @ np.linalg.solve(matrix, b) - np.linalg.slogdet(matrix / penalty)[1]) / 2

    np.testing.assert_allclose(coef, np.linalg.solve(gram + penalty * np.eye(len(b)), b), atol=1e-4)
    assert gain == pytest.approx(evidence(penalty), rel=1e-5)
    assert gain > max(evidence(penalty / 1.5), evidence(penalty * 1.5))


def test_a_pair_is_screened_by_its_cells_means_without_their_own_rows():
    random = np.random.default_rng(0)
    a, b = random.integers(0, 9, (2, 400), np.int32)
    r = random.normal(size=(9, 9))[a, b] + random.normal(size=400)
    inside = a < 8
    cells, own = (9 * a + b)[inside], r[inside]
    others, counts = np.bincount(cells, own)[cells] - own, np.bincount(cells)[cells] - 1
    gains = [(own**2 - (own - others / (counts + 0.5 * 3**k)) ** 2).sum() for k in range(6)]
    moments = np.column_stack([r, r**2, np.ones(400), np.zeros(400)]).astype(np.float32)
    assert screen_pair(a, 8, b, 9, moments) == pytest.approx(max(gains), rel=1e-4)

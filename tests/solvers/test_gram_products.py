"""Products with the Gram matrix by passes, against the matrix itself."""

import numpy as np
import pytest
import scipy.sparse as sp

from madr_stream.data import as_dataset
from madr_stream.fit.data_statistics import gather_statistics
from madr_stream.fit.prepare import prepare
from madr_stream.fit.settings import FeatureSettings
from madr_stream.passes.local import Passes
from madr_stream.plan import costs
from madr_stream.solvers.gram_products import GramProducts
from madr_stream.system.resources import Resources


def ragged(n, d, dtype="f8", index="i4", seed=0):
    """Rows with from none to a few hundred non-zeros."""
    random = np.random.default_rng(seed)
    starts = np.append(0, np.cumsum((300 ** random.random(n)).astype(int) - 1))
    columns = (d ** random.random(starts[-1])).astype(int) - 1
    X = sp.csr_array((random.normal(1, 1, len(columns)).astype(dtype), columns, starts), (n, d))
    X.sum_duplicates()
    X.indices, X.indptr = X.indices.astype(index), X.indptr.astype(index)
    return X, X @ random.normal(size=d) + random.standard_t(4, n)


@pytest.mark.parametrize("n_vectors", [2, 3])
@pytest.mark.parametrize(
    "d, dtype, index, threads",
    [(50, "f8", "i4", 1), (700, "f4", "i8", 3), (40_000, "f4", "i4", 3), (40_000, "f8", "i8", 1)],
)
def test_the_products_are_those_of_the_centred_and_scaled_rows(
    d, dtype, index, threads, n_vectors, monkeypatch
):
    monkeypatch.setattr(costs, "interleaving_pays", lambda shape: True)
    monkeypatch.setattr(costs, "split_pass", lambda *_: (threads, 5))
    (X, y), random, resources = (
        ragged(900, d, dtype, index),
        np.random.default_rng(1),
        Resources(threads=threads),
    )
    weights, selection = random.choice([0, 0.5, 2], 900), lambda numbers: numbers % 5 > 0
    with as_dataset(X, y, weights, resources=resources) as dataset, Passes(dataset, resources) as passes:
        statistics = gather_statistics(passes, FeatureSettings(), [selection])
        (design,) = prepare(passes, statistics, FeatureSettings(), None).designs
        times, vectors = GramProducts(design, passes), random.normal(size=(2, n_vectors, d))
        found = [times(each, rough=False) for each in vectors]  # the second pass has used tables
    weights = weights * selection(np.arange(900))
    features = X.astype(float) * design.scaling.multiplier
    for products, each in zip(found, vectors, strict=True):
        values = features @ each.T
        expected = features.T @ (weights[:, None] * (values - np.average(values, 0, weights)))
        np.testing.assert_allclose(products, expected.T, atol=1e-10 * np.abs(expected).max())

"""The sums over sparse rows, against NumPy on their dense form."""

import numpy as np
import pytest

from madr_stream.data.chunk import Chunk
from madr_stream.features.moments import MomentSums
from tests.solvers.test_gram_products import ragged


@pytest.mark.parametrize("seed", range(3))
def test_sparse_moments_are_those_of_the_weighted_rows_and_reach_a_far_value(seed):
    (X, _), random = ragged(2000, 400, seed=seed), np.random.default_rng(seed)
    weights, far = random.choice([0, 0.5, 2], 2000), random.choice(X.nnz, 300, replace=False)
    X.data[far] = 1e3 * 1.2 ** np.argsort(np.argsort(far)) ** 0.7
    sums, dense = MomentSums(400, with_reach=True), X.toarray()
    for rows in np.array_split(np.arange(2000), 3):
        part = X[rows]
        sums.add(Chunk(part.data, part.indices, part.indptr.astype("i8"), 400, None, weights[rows], 0))
    found, mean = sums.moments(), np.average(dense, 0, weights)
    np.testing.assert_allclose(found.mean, mean, rtol=1e-9, atol=1e-12)
    np.testing.assert_allclose(found.scatter, weights @ (dense - mean) ** 2, rtol=1e-9)
    np.testing.assert_array_equal(found.present, weights @ (dense != 0))
    used = dense[weights > 0]
    lone = (np.abs(used) > 100).sum(axis=0) == 1
    assert lone.sum() > 20 and (found.reach <= np.ptp(used, axis=0) * (1 + 1e-12)).all()
    np.testing.assert_allclose(found.reach[lone], np.ptp(used, axis=0)[lone], rtol=0.01)

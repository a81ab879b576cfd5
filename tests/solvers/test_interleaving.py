"""Several models in one pass over sparse rows, held to NumPy."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp

from madr_stream.data import Chunk
from madr_stream.features.mapping import FeatureMap
from madr_stream.solvers.evaluation import Evaluation, Query


@pytest.mark.parametrize("count", [2, 3, 5, 8, 11])
@pytest.mark.parametrize(
    ("n_columns", "value_type", "index_type"),
    [(7, "f4", "i4"), (40, "f8", "i8"), (70_000, "f8", "i4"), (70_000, "f4", "i8")],
)
def test_interleaved_vectors_give_each_its_own_sums(count, n_columns, value_type, index_type):
    random = np.random.default_rng(count)
    rows, columns = random.integers(600, size=2500), random.integers(n_columns, size=2500)
    X = sp.csr_array((random.normal(size=2500).astype(value_type), (rows, columns)), (600, n_columns))
    y, weights = random.normal(size=600), random.choice([0, 0.5, 2], 600)
    chunk = Chunk(X.data, X.indices.astype(index_type), X.indptr.astype("i8"), n_columns, y, weights, 0)
    loss = {"curvature": 0.5, "below": 0.0, "smoothing": 1e-9, "y_factor": 1.0}
    coefs = random.normal(size=(count, n_columns))
    queries = [
        Query(FeatureMap(), None, loss | {"above": number % 2}, coef, interleaves=True)
        for number, coef in enumerate(coefs)
    ]
    # A data set may have dense parts too.
    parts = [chunk] if n_columns > 40 else [chunk.slice(0, 300), dense(chunk.slice(300, 600))]
    job = Evaluation(queries)
    sums = job.start()
    for part in parts:
        job.add(sums, part)
    for number, (answer, coef) in enumerate(zip(job.answers(sums), coefs, strict=True)):
        residuals = y - X @ coef
        slope = X.T @ (weights * (0.5 * residuals + number % 2 * (residuals > 0)))
        assert answer.totals["square"] == pytest.approx(weights @ residuals**2, rel=1e-12)
        np.testing.assert_allclose(answer.slope, slope, atol=1e-10)


def dense(chunk):
    return replace(chunk, values=chunk.matrix().toarray(), indices=None, indptr=None)

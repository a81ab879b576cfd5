"""Splines, and the comparison of kinds, on a real cluster of two workers."""

import numpy as np

from madr_stream import MADRRegressor, open_dataset
from madr_stream.cluster import open_shards
from tests.spline_helpers import AUTO, SPLINE, bent, rough_metrics, visits  # noqa: F401

from .test_cluster import by_target, client, shards  # noqa: F401


def assert_alike(found, expected, X):
    assert found.converged_ and found.kernel_ == expected.kernel_ == "spline"
    np.testing.assert_allclose(found.predict(X), expected.predict(X), atol=0.02)


def test_files_give_the_local_model(client, tmp_path):  # noqa: F811
    paths, X = shards(tmp_path, *by_target(*bent(1000))), bent(100, 1)[0]
    found, expected = (MADRRegressor(**SPLINE, coverage=0.9).fit(paths, client=c) for c in (client, None))
    assert_alike(found, expected, X)
    np.testing.assert_allclose(found.predict_interval(X), expected.predict_interval(X), atol=0.05)
    np.testing.assert_allclose(found.predict(paths, client=client), found.predict(paths))


def test_raw_tables_give_the_local_model(client, tmp_path):  # noqa: F811
    X, y = visits(600, days=range(10))
    paths = [tmp_path / "a.csv", tmp_path / "b.csv"]
    for path, rows in zip(paths, (slice(200), slice(200, None)), strict=True):
        X.assign(y=y)[rows].to_csv(path, index=False)
    with open_shards(client, paths, target="y") as there, open_dataset(paths, target="y") as here:
        found = MADRRegressor(**AUTO).fit(there)
        assert_alike(found, MADRRegressor(**AUTO).fit(here), X)
    assert found.n_passes_ < 150

"""Intervals, the twin models and checkpoints, with kernel="spline" and kernel="auto"."""

import numpy as np
import pytest
from sklearn.utils.estimator_checks import check_estimator

from madr_stream import PINSVR, TPISVR, DataError, MADRRegressor, TwinSVR
from madr_stream.data import as_dataset
from madr_stream.estimators import kinds
from madr_stream.fit import splines
from tests.estimators.test_sklearn import EXCUSED
from tests.fit.test_checkpoint import StopAfter
from tests.spline_helpers import AUTO, NOISE, SPLINE, bent, error, rough_metrics  # noqa: F401


def uneven(n, seed):
    """The noise is largest in the middle of a column."""
    X, y = bent(n, seed)
    return X, y + (np.abs(X[:, 0]) < 0.3) * np.random.default_rng(seed + 1).normal(size=n)


@pytest.mark.parametrize(("parameters", "copies"), [(SPLINE, 1), (SPLINE, 3)])
def test_intervals_cover_new_rows_and_follow_the_noise(parameters, copies):
    X, y = (each.repeat(copies, axis=0) for each in uneven(3000, 0))
    model = MADRRegressor(**parameters, coverage=0.9).fit(X, y)
    X, y = uneven(5000, 2)
    lower, upper = model.predict_interval(X).T
    assert np.mean((lower <= y) & (y <= upper)) == pytest.approx(0.9, abs=0.03)
    assert np.mean(upper - lower) < 0.95 * 2 * np.quantile(np.abs(y - model.predict(X)), 0.9)


@pytest.mark.parametrize("kind", [TwinSVR, TPISVR, PINSVR])
def test_twin_models_certify_and_predict(kind):
    model, (X, y) = kind(**SPLINE, coverage=0.9).fit(*bent(2500)), bent(4000, 1)
    lower, upper = model.predict_interval(X).T
    assert model.converged_ and error(model, X, y) < 1.1
    assert np.mean((lower <= y) & (y <= upper)) == pytest.approx(0.9, abs=0.035)
    assert np.mean(upper - lower) < 1.2 * 2 * 1.645 * NOISE


@pytest.mark.parametrize("parameters", [SPLINE, AUTO])
def test_a_checkpoint_keeps_what_was_chosen(parameters, tmp_path, monkeypatch):
    X, y = bent(800)
    whole = MADRRegressor(**parameters).fit(X, y)
    model = MADRRegressor(**parameters, checkpoint=tmp_path / "state")
    with as_dataset(X, y, resources=model._resources()) as dataset, pytest.raises(KeyboardInterrupt):
        model._fit_dataset(dataset, StopAfter(1))
    monkeypatch.delattr(splines, "choose")
    monkeypatch.delattr(kinds, "compare_kinds")
    model.set_params(memory="16MB", n_jobs=1).fit(X, y)
    assert model.converged_ and model.model_.splines == whole.model_.splines
    assert (model.C_, model.model_.summary.kinds) == (whole.C_, whole.model_.summary.kinds)
    np.testing.assert_allclose(model.predict(X), whole.predict(X), atol=0.02)
    for other in ((X, y[::-1]), (X[:, :2], y)):
        with pytest.raises(DataError, match="other data"):
            model.fit(*other)


@pytest.mark.filterwarnings("ignore:Estimator .* does not inherit")
def test_the_estimator_checks_pass():
    results = check_estimator(MADRRegressor(kernel="spline"), expected_failed_checks=EXCUSED, on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 45

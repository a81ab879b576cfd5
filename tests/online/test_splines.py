"""Streams and updates with kernel="spline" and kernel="auto"."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from madr_stream import TPISVR, DataError, MADRRegressor, WildValueWarning, load_model
from madr_stream.data import Chunk
from madr_stream.errors import ParameterError
from madr_stream.estimators import first_rows, kinds
from madr_stream.features.spline_growth import grown_splines
from madr_stream.features.splines import HATS, LEVELS, SCORES, Basis, Line, Splines, SplineTerm
from madr_stream.features.variables import Variable
from madr_stream.online import gram_digest
from madr_stream.online.stream import Stream
from tests.spline_helpers import AUTO, SPLINE, bent, error, rough_metrics, visits  # noqa: F401


@pytest.fixture(params=["gram", "wide"])
def digest(request, monkeypatch):
    monkeypatch.setattr(first_rows, "MOST_SAMPLE_ROWS", 1000)
    if request.param == "wide":
        monkeypatch.setattr(gram_digest, "MOST_COLUMNS", 8)


def test_grown_splines_predict_as_before_and_keep_their_features():
    random = np.random.default_rng(0)
    hats, levels = Basis(0, HATS, 4, (0.0, 1.0, 1.5, 3.0)), Basis(1, LEVELS, 4)
    scores, days = Basis(1, SCORES, 1, (0.1, -0.5, 1.0, 0.3)), Basis(2, LEVELS, 3)
    pairs = (hats,), (levels, hats), (scores, hats), (levels, days)
    old = Splines(3, (Line(0, 1.0, 2.0),), tuple(SplineTerm(each, 0.7) for each in pairs))
    before = Variable(0, 0), Variable(1, 1, "key", 4, False, True), Variable(2, 2, "key", 3, False)
    after = before[0], replace(before[1], n_keys=6), replace(before[2], n_keys=5)
    coef = random.normal(size=old.n_features)
    new, embedding = grown_splines(old, coef, list(zip(before, after, strict=True)), {0: (-2.0, 40.0)})
    knots = new.terms[0].bases[0].knots
    assert (knots[0], knots[-1], len(knots)) == (-2, 40, 10)

    X = np.c_[random.uniform(-5, 50, 300), random.integers(6, size=300), random.integers(6, size=300)]
    known = np.c_[X[:, 0], np.where(X[:, 1] < 4, X[:, 1], 1), np.minimum(X[:, 2], 3)]
    np.testing.assert_allclose(
        new.times(Chunk.dense(X), embedding.coefficients(coef)[None]),
        old.times(Chunk.dense(known), coef[None]),
    )
    inside = Chunk.dense(X % [3, 4, 3])
    np.testing.assert_allclose(embedding.rows(old(inside)).matrix().toarray(), new(inside).matrix().toarray())


@pytest.mark.parametrize(("parameters", "digest"), [(SPLINE, "wide"), (AUTO, "gram")], indirect=["digest"])
def test_a_loaded_model_goes_on_as_what_it_chose(parameters, digest, tmp_path):
    old = MADRRegressor(**parameters).fit(*bent(400))
    old.save(tmp_path / "m.madr")
    model = load_model(tmp_path / "m.madr").partial_fit(*bent(3000, 1))
    assert error(model, *bent(2000, 2)) < min(error(old, *bent(2000, 2)) - 0.01, 1.1)
    model.save(tmp_path / "m.madr")
    model = load_model(tmp_path / "m.madr")
    assert (model.kernel, model.kernel_, model.C_) == (old.kernel, "spline", old.C_)
    assert (model.model_.summary.kinds, model.model_.summary.rows) == (old.model_.summary.kinds, 3400)
    np.testing.assert_allclose(model.feature_importances_, old.feature_importances_, atol=0.03)


@pytest.mark.parametrize(("kind", "digest"), [("linear", "wide"), ("kernel", "gram")], indirect=["digest"])
def test_auto_goes_on_as_another_kind(kind, digest, monkeypatch):
    if kind == "linear":
        monkeypatch.setattr(kinds, "LEAST_GAIN", 0.1)  # so that chance does not pick the kind

    def rows(n, seed):
        X = bent(n, seed)[0]
        y = X.sum(axis=1) if kind == "linear" else 5 * np.exp(-2 * (X**2).sum(axis=1))
        return X, y + 0.3 * np.random.default_rng(seed + 1).normal(size=n)

    model = MADRRegressor(**AUTO | {"interactions": 0, "n_components": 40})
    model.partial_fit(*rows(1000, 0)).partial_fit(*rows(1000, 2))
    assert model.kernel_ in (["linear"] if kind == "linear" else ["rbf", "matern"])
    assert model.model_.parameters["kernel"] == "auto" and len(model.model_.summary.kinds) > 2
    assert error(model, *rows(2000, 4)) < 1.1


def test_a_stream_is_a_fit_at_first_and_resumes_bit_for_bit_at_any_stage(digest):
    X, y = visits(1600)
    model, test = MADRRegressor(**SPLINE), visits(1000, 1)
    model.partial_fit(X[:600], y[:600])
    np.testing.assert_allclose(model.predict(X), MADRRegressor(**SPLINE).fit(X[:600], y[:600]).predict(X))
    for start in range(600, 1600, 200):
        resumed = pickle.loads(pickle.dumps(model))
        for each in (model, resumed):
            each.partial_fit(X[start : start + 200], y[start : start + 200])
        np.testing.assert_array_equal(resumed.predict(test[0]), model.predict(test[0]))
    assert isinstance(model._stream, Stream) and model.model_.summary.rows == 1600
    assert error(model, *test) < 1.15


@pytest.mark.parametrize(
    ("digest", "full"), [("gram", False), ("gram", True), ("wide", True)], indirect=["digest"]
)
def test_a_stream_learns_days_levels_and_values_that_come_late(digest, full, monkeypatch):
    model = MADRRegressor(**SPLINE).partial_fit(*visits(1500))
    if full:  # a Gram matrix has no room for more features
        monkeypatch.setattr(gram_digest, "MOST_COLUMNS", model.model_.splines.n_features)

    def late(seed, step):
        X, y = visits(1500, seed, range(40 + 5 * step, 45 + 5 * step), range(7 + step))
        moved = X.b + 1 + step / 2
        return X.assign(b=moved), y + 2 * (np.sin(5 * moved) - np.sin(5 * X.b)).to_numpy()

    for step in range(2):
        model.partial_fit(*late(1 + step, step))
    assert max(error(model, *late(5, step)) for step in range(2)) < 1.25
    assert error(model, *visits(1000, 9)) < 1.25 and model._stream.wide == full


def test_the_update_command_adds_new_days_and_calibrates_again(cli):
    for name, (X, y) in {"old": visits(2000), "new": visits(2000, 1, range(40, 60), range(7))}.items():
        X.assign(y=y).to_csv(f"{name}.csv", index=False)
    cli("train old.csv --target y --kernel spline --interactions 1 --coverage 0.9")
    facts = cli("update old.madr new.csv -o new.madr --json")
    assert (facts["total_rows"], facts["learned_levels"]) == (4000, {"shop": 1})
    model, (X, y) = load_model("new.madr"), visits(2000, 2, range(60), range(7))
    assert error(model, X, y) < 1.2 and model.evaluate(X, y)["coverage"] == pytest.approx(0.9, abs=0.04)
    assert "shop" in cli("info new.madr").out


def test_wild_rows_are_skipped_and_named_in_the_users_terms(digest):
    def rows(n, seed):
        X, y = bent(n, seed)
        return pd.DataFrame(X, columns=["a", "b", "c"]), y

    model, (X, y) = MADRRegressor(**SPLINE).fit(*rows(1000, 0)), rows(500, 1)
    X.loc[7, "c"], y[20] = -9999, 1e6
    with pytest.warns(WildValueWarning, match="skipped 2 rows .* -9999 in column 'c' at row 1,007"):
        assert error(model.partial_fit(X, y), *rows(1000, 2)) < 1.1


@pytest.mark.parametrize("case", ["log", "twin", "sparse", "unscaled"])
def test_other_settings_and_weights(case, digest):
    parameters = {"log": {"log_target": True}, "unscaled": {"scale": "none", "C": 30}}.get(case, {})
    model = (TPISVR if case == "twin" else MADRRegressor)(**SPLINE, **parameters)
    for seed in range(4):
        X, y = bent(600, seed)
        weights = np.arange(600) % 6
        y[weights == 0] += 5
        model.partial_fit(
            sp.csr_array(X) if case == "sparse" else X, np.exp(y) if case == "log" else y, weights
        )
        model.predict(X[:1])
    X, y = bent(2000, 9)
    predictions = np.log(model.predict(X)) if case == "log" else model.predict(X)
    assert np.sqrt(np.mean((predictions - y) ** 2)) < 1.2 * 0.3


def test_what_a_later_fit_would_refuse_is_refused_at_once():
    X, y = bent(100)
    with pytest.raises(ParameterError, match="column 7"):
        MADRRegressor(kernel="spline", interactions=[(0, 7)]).partial_fit(X, y)
    with pytest.raises(ParameterError, match="coverage"):
        MADRRegressor(kernel="auto", coverage=0.9).partial_fit(X, y)
    model = MADRRegressor(**SPLINE, log_target=True).partial_fit(X, np.exp(y))
    with pytest.raises(DataError, match="negative"):
        model.partial_fit(X, y)
    with pytest.raises(ParameterError, match="cannot change interactions"):
        model.set_params(interactions=3).partial_fit(X, np.exp(y))
    assert model.model_.summary.rows == 100

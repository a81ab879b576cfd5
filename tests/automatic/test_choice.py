"""The strength and the mix that a fit chooses, against ridge regression and independent oracles."""

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.linear_model import Ridge, RidgeCV

from madr_stream import PINSVR, TPISVR, MADRRegressor, TwinSVR, load_model
from madr_stream.automatic.iterative import IterativePath
from madr_stream.automatic.leave_one_out import LeaveOneOutPath
from madr_stream.automatic.ridge import SummedPath
from madr_stream.data import as_dataset
from madr_stream.fit.data_statistics import gather_statistics
from madr_stream.fit.prepare import prepare
from madr_stream.fit.settings import FeatureSettings
from madr_stream.passes.local import Passes
from madr_stream.plan.planner import SolverSettings, plan_solver
from madr_stream.progress import Monitor
from madr_stream.system.resources import Resources
from tests import reference
from tests.fit.test_checkpoint import StopAfter
from tests.fit.test_training import awkward, distance, wide

pytestmark = pytest.mark.filterwarnings("error")


def linear(n, d, signal, seed=0, noise=np.random.Generator.standard_normal):
    """Training rows, then test rows."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(n + 2000, d))
    y = X @ random.normal(size=d) * signal / d**0.5 + noise(random, size=len(X))
    return X[:n], y[:n], X[n:], y[n:]


def rmse(model, X, y):
    return np.sqrt(np.mean((model.predict(X) - y) ** 2))


def claims(n=40_000):
    random = np.random.default_rng(0)
    X = random.normal(size=(n, 5))
    return X, (random.random(n) < 0.1 * np.exp(0.4 * X[:, 0])) * random.lognormal(7, 1.2, n)


def chosen(model):
    return {name: getattr(model, f"{name}_") for name in model.model_.summary.chosen}


@pytest.mark.parametrize("signal", [0.3, 2, 20])
@pytest.mark.parametrize("shape", [(600, 60), (500, 250), (300, 300), (200, 1000)], ids=str)
def test_the_default_is_as_good_as_tuned_ridge(shape, signal):
    ratios = []
    for seed in range(3):
        X, y, *test = linear(*shape, signal, seed)
        ridge = RidgeCV(np.logspace(-3, 6, 28)).fit(X, y)
        ratios.append(rmse(MADRRegressor().fit(X, y), *test) / rmse(ridge, *test))
    assert np.mean(ratios) < 1.02 and max(ratios) < 1.06


def test_each_path_gives_the_errors_of_refitting():
    X, y, *_ = linear(150, 40, 2)
    X, y, resources = np.vstack([X, X[:50]]), np.append(y, y[:50]), Resources()
    with as_dataset(X, y, resources=resources) as dataset, Passes(dataset, resources) as passes:
        features = FeatureSettings(scale="none")
        prepared = prepare(passes, gather_statistics(passes, features), features, None)
        (design,), keys = prepared.designs, prepared.keys()
        iterated = IterativePath(design, passes, keys, 15).fit(9.0)
        job = design.gram_job(
            plan_solver(design.shape, MADRRegressor()._settings().losses[0], SolverSettings(), resources), 200
        )
        design.set_gram(job, passes.run([job])[0])
        exact = LeaveOneOutPath(design, keys.view(dataset.read(dataset.spans(1 << 30)[0]))).fit(9.0)
    groups, ridge = np.arange(200) % 150, Ridge(9.0).fit(X, y)
    refits = [Ridge(9.0).fit(X[groups != i], y[groups != i]).predict(X[i : i + 1])[0] for i in range(150)]
    expected = np.mean((np.array(refits)[groups] - y) ** 2)
    assert exact.error == pytest.approx(expected, rel=1e-6)
    assert iterated.error == pytest.approx(expected, rel=0.1)
    summed, centred = SummedPath(design, 200).fit(9.0), X - X.mean(axis=0)
    freedom = 1 + np.trace(np.linalg.solve(centred.T @ centred + 9 * np.eye(40), centred.T @ centred))
    assert summed.error == pytest.approx(rmse(ridge, X, y) ** 2 / (1 - freedom / 200) ** 2, rel=1e-6)
    for found, tolerance in ((exact, 1e-9), (summed, 1e-9), (iterated, 0.01)):
        np.testing.assert_allclose(found.coef, ridge.coef_, atol=tolerance)


def test_ordinary_tall_data_keeps_the_usual_loss_and_takes_no_more_passes():
    class Rows(Monitor):
        count = 0

        def rows_done(self, count):
            self.count += count

    X, y, *_ = linear(30_000, 10, 1)
    models, monitors = (MADRRegressor(), MADRRegressor(C=1)), (Rows(), Rows())
    with as_dataset(X, y, resources=Resources()) as dataset:
        for model, monitor in zip(models, monitors, strict=True):
            model._fit_dataset(dataset, monitor)
    assert chosen(models[0]) == {"C": 1, "lambda1": 0.5, "lambda2": 0.5, "outliers": "skip"}
    assert monitors[0].count == monitors[1].count
    np.testing.assert_allclose(models[0].coef_, models[1].coef_, rtol=1e-12)  # the moments' loops differ


def test_tall_data_gets_the_strength_that_collinear_columns_need():
    X, y, *_ = linear(20_000, 4, 1)
    y = y + 3 * X[:, 1]
    X[:, 1] = X[:, 0] + 0.003 * X[:, 1]
    assert rmse(MADRRegressor().fit(X, y), X, y) < 1.02 < 1.5 < rmse(MADRRegressor(C=1).fit(X, y), X, y)


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize("target", ["claims", "log-normal", "losses", "claims and refunds"])
def test_a_skewed_targets_total_is_kept(target, method):
    X, y = claims()
    y = {
        "claims": y,
        "log-normal": np.random.default_rng(1).lognormal(0.3 * X[:, 0], 1.5),
        "losses": -y,
        "claims and refunds": np.where(np.arange(len(y)) % 25, y, -y),
    }[target]
    model = getattr(MADRRegressor(), method)(X, y)
    assert model.predict(X).sum() == pytest.approx(y.sum(), rel=0.1)
    assert rmse(model, X, y) < 1.005 * rmse(Ridge().fit(X, y), X, y)
    assert MADRRegressor(C=1).fit(X, y).predict(X).sum() / y.sum() < 0.75


@pytest.mark.parametrize("freedom", [1, 2])
def test_heavy_tails_move_the_mix_to_the_tube(freedom):
    X, y, rows, actual = linear(1000, 100, 2, noise=lambda random, size: random.standard_t(freedom, size))
    model, ridge = MADRRegressor().fit(X, y), RidgeCV(np.logspace(-3, 6, 28)).fit(X, y)
    assert 3 * model.lambda2_ < model.C_
    ours, theirs = (np.median(np.abs(each.predict(rows) - actual)) for each in (model, ridge))
    assert ours < 0.97 * theirs


CASES = {
    "tall": lambda: awkward(40_000),
    "few rows": lambda: awkward(300),
    "dense and wide": lambda: linear(300, 500, 1)[:2],
    "sparse": wide,
    "claims": claims,
}


@pytest.mark.parametrize("case", CASES)
def test_defaults_ignore_the_weights_unit_and_units_order_storage_and_memory(case):
    X, y = CASES[case]()
    random, expected = np.random.default_rng(0), MADRRegressor().fit(X, y).predict(X)
    order, units = random.permutation(len(y)), 10.0 ** random.integers(-6, 6, X.shape[1])
    rescaled = X.multiply(units).tocsr() if sp.issparse(X) else X * units
    for found in (
        *(MADRRegressor().fit(X, y, np.full(len(y), unit)).predict(X) for unit in (1e-6, 1e6, 1 / len(y))),
        (MADRRegressor().fit(rescaled, 1e-4 * y + 3).predict(rescaled) - 3) * 1e4,
        MADRRegressor().fit(X[order], y[order]).predict(X),
        MADRRegressor().fit(X.astype("f4") if sp.issparse(X) else sp.csr_array(X), y).predict(X),
        MADRRegressor(memory="16MB", n_jobs=1).fit(X, y).predict(X),
    ):
        assert distance(found, expected, y) < 0.03


@pytest.mark.parametrize("kind", [MADRRegressor, TwinSVR, TPISVR, PINSVR])
@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_the_chosen_values_give_the_same_model_and_are_saved(kind, kernel, tmp_path):
    X, y, *_ = linear(300, 150, 1)
    model = kind(kernel=kernel, tol=1e-8).fit(X, y)
    again = kind(kernel=kernel, tol=1e-8, **chosen(model)).fit(X, y)
    assert again.objective_ == pytest.approx(model.objective_, rel=1e-7)
    model.save(tmp_path / "m")
    assert chosen(load_model(tmp_path / "m")) == chosen(model) == chosen(again)
    light = kind(kernel=kernel).fit(X, y, np.full(300, 1e-6))
    assert distance(light.predict(X), model.predict(X), y) < 0.03


def test_given_values_fit_their_own_objective():
    X, y, *_ = linear(60, 20, 1)
    for settings, terms in (
        ({"C": 2}, (2, 0.5, 0.5)),
        ({}, (1, 0.5, 0.5)),
        ({"lambda1": 0, "strength": 3}, (3, 0, 1.5)),
    ):
        model = MADRRegressor(scale="none", tol=1e-8, **settings).fit(X, y)
        terms = dict(zip(("C", "lambda1", "lambda2"), terms, strict=True))
        assert chosen(model) == terms | {"outliers": "keep"}
        assert model.objective_ == pytest.approx(reference.madr_optimum(X, y, **terms)[2], rel=1e-6)


@pytest.mark.parametrize("settings", [{"nu": 0.2}, {"epsilon": 0.1}, {"C": 1, "strength": "auto"}], ids=str)
def test_a_given_tube_or_mix_leaves_only_the_strength_to_choose(settings):
    X, y, *test = linear(400, 300, 0.3)
    model = MADRRegressor(**settings).fit(X, y)
    assert model.C_ == 2 * model.lambda1_ == 2 * model.lambda2_ < 0.1
    assert rmse(model, *test) < 0.95 * rmse(MADRRegressor(C=1).fit(X, y), *test)


def test_a_resumed_fit_keeps_its_choice(tmp_path):
    X, y = wide(20_000, 5000)
    model = MADRRegressor(checkpoint=tmp_path / "state")
    with as_dataset(X, y, resources=Resources()) as dataset, pytest.raises(KeyboardInterrupt):
        model._fit_dataset(dataset, StopAfter(2))
    whole = MADRRegressor().fit(X, y)
    assert chosen(model.set_params(memory="16MB").fit(X, y)) == chosen(whole)
    assert model.objective_ == pytest.approx(whole.objective_, rel=1e-4)


@pytest.mark.parametrize(
    "data", [lambda: linear(40_000, 20, 1)[:2], lambda: wide(30_000, 5000)], ids=["tall", "wide"]
)
def test_a_stream_ignores_the_weights_unit(data):
    X, y = data()
    plain, light = MADRRegressor(memory="32MB"), MADRRegressor(memory="32MB")
    for start in range(0, len(y), 5000):
        rows = X[start : start + 5000], y[start : start + 5000]
        plain.partial_fit(*rows), light.partial_fit(*rows, np.full(5000, 1e-6))
    assert pytest.approx(1e6 * plain.C_, rel=0.2) == light.C_
    assert distance(light.predict(X), plain.predict(X), y) < 0.03


def test_the_commands_show_the_choice_and_the_bias(cli):
    trained = cli("train data.h5 --json")
    assert trained["chosen"] == chosen(load_model("data.madr")) == cli("info data.madr --json")["chosen"]
    assert f"C={trained['chosen']['C']:.6g}" in cli("info data.madr").out
    assert cli("train data.h5 -C 0 --strength 4 --outliers skip --json")["chosen"]["lambda2"] == 2
    X, y, *_ = linear(50, 3, 1)
    model = load_model("data.madr")
    assert model.evaluate(X, y)["bias"] == pytest.approx(np.mean(model.predict(X) - y))

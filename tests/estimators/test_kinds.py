"""`kernel="auto"`."""

import numpy as np
import pytest
import scipy.sparse as sp

from madr_stream import MADRRegressor, load_model, open_dataset
from madr_stream.data import as_dataset
from madr_stream.errors import WildValueWarning
from madr_stream.estimators.race import Race, Trial
from madr_stream.estimators.training_rows import ALL_ROWS
from madr_stream.progress import Monitor
from tests.fit.test_splines import curved, error, shops

pytestmark = pytest.mark.filterwarnings("error")


def auto(**parameters):
    return MADRRegressor(kernel="auto", n_components=100, **parameters)


def tried(model):
    return [each["parameters"]["kernel"] for each in model.model_.summary.kinds]


def test_the_winner_is_that_kinds_own_fit_and_losers_end_the_race(tmp_path):
    frame, y = shops(800)
    model = auto().fit(frame, y)
    assert model.kernel == "auto" and tried(model) == [model.kernel_, "linear", "matern"] == [
        "spline",
        *tried(model)[1:],
    ]
    np.testing.assert_array_equal(
        model.predict(frame), MADRRegressor(kernel="spline").fit(frame, y).predict(frame)
    )
    model.save(tmp_path / "m.madr")
    loaded = load_model(tmp_path / "m.madr")
    assert (loaded.kernel, loaded.kernel_, tried(loaded)) == ("auto", "spline", tried(model))


def test_a_function_of_a_mixture_of_columns_gets_a_full_metric():
    random = np.random.default_rng(0)
    X = random.normal(size=(1000, 5))
    y = np.sin(X.sum(axis=1)) + 0.05 * random.normal(size=1000)
    model = auto().fit(X[:400], y[:400])
    assert model.model_.summary.kinds[0]["parameters"]["gamma"] == "learn-full"
    assert error(model, X[400:], y[400:]) < 0.12


@pytest.mark.parametrize(("late_error", "winner"), [(1.1, "rbf"), (3.0, "spline")])
def test_a_kernel_must_also_foretell_the_latest_rows(late_error, winner, monkeypatch):
    def run(race, kind, held):
        assert not (is_late := held is race.latest) or frame.date[held].min() > frame.date[~held].max()
        rmse = {"linear": 2.0, "spline": 1.0, "matern": 0.8, "rbf": late_error if is_late else 0.5}
        return Trial(linear, np.full(10, rmse[kind["kernel"]] ** 2 / 10))

    frame, y = shops(200)
    linear = MADRRegressor().fit(frame, y).model_
    monkeypatch.setattr(Race, "run", run)
    assert auto().fit(frame, y).kernel_ == winner


def test_a_kind_that_is_refused_loses_and_few_rows_need_no_race():
    X = sp.random(100, 2500, 0.01, "csr", random_state=0)
    model = auto().fit(X, X @ np.ones(2500))
    assert ["columns" in each.get("refused", "") for each in model.model_.summary.kinds].count(True) == 1
    assert tried(auto().fit(*curved(20))) == ["spline"]


def test_a_wild_target_does_not_decide_it():
    X, y = curved(400)
    y[::100] = 1e8
    with pytest.warns(WildValueWarning):
        model = auto().fit(X, y)
    assert model.kernel_ != "linear" and max(each["rmse"] for each in model.model_.summary.kinds) < 3


def test_copies_and_groups_stay_on_one_side_and_the_latest_rows_are_held_out():
    X, y = curved(300)
    with as_dataset(np.tile(X, (3, 1)), np.tile(y, 3), None, resources=auto()._resources()) as dataset:
        first, second = (fold.reshape(3, -1) for fold in Race.of(auto(), dataset, Monitor(), ALL_ROWS).folds)
    assert (first == first[0]).all() and not (first & second).any()
    assert first.mean() == pytest.approx(0.25, abs=0.01) == second.mean()
    frame, frame["y"] = shops(500)
    with open_dataset(frame, target="y", groups="shop") as dataset:
        held = Race.of(auto(), dataset, Monitor(), ALL_ROWS).folds[0]
    assert not set(frame.shop[held]) & set(frame.shop[~held])
    with open_dataset(frame, target="y", time="date") as dataset:
        (held,) = Race.of(auto(), dataset, Monitor(), ALL_ROWS).folds
    assert frame.date[held].min() > frame.date[~held].max()

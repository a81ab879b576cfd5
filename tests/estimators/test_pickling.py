"""Pickles name only public classes, and those of earlier releases open and go on."""

import copy
import gzip
import io
import pickle
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline

import madr_stream
from madr_stream import DataError, MADRRegressor, MADRRegressorCV, load_model
from madr_stream.estimators import pickling
from madr_stream.estimators.parameters import FLAG, parameter
from madr_stream.online.stream import Stream

from .pickle_cases import CASES, RBF, build, dense, results

KEPT = Path(__file__).parent / "pickles"
RELEASES = ["format-0", "format-1"]
# The kept pickles hold NumPy 2's arrays, which name numpy._core.
needs_numpy_2 = pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.0.0", reason="NumPy 1")


def named_globals(value):
    """All that the value's pickle names, other than NumPy's arrays."""
    names = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    Recorder(io.BytesIO(pickle.dumps(value))).load()
    return {name for name in names if not name.startswith("numpy.")}


def kept(release, name):
    return pickle.loads(gzip.decompress((KEPT / release / f"{name}.pickle.gz").read_bytes()))


def restored(cls, state):
    estimator = cls.__new__(cls)
    estimator.__setstate__(state)
    return estimator


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for when in found:
        np.testing.assert_array_equal(found[when], expected[when])


@pytest.mark.parametrize("name", CASES)
def test_a_pickle_names_only_public_classes_and_goes_on_bit_for_bit(name, tmp_path):
    estimator = build(name)
    public = {type(estimator), type(getattr(estimator, "best_estimator_", estimator))}
    public = {f"madr_stream.{cls.__name__}" for cls in public}
    assert named_globals(estimator) == public
    joblib.dump(make_pipeline(estimator), tmp_path / "m.joblib")
    copies = [pickle.loads(pickle.dumps(estimator, protocol)) for protocol in (0, 5)]
    copies += [copy.deepcopy(estimator), joblib.load(tmp_path / "m.joblib", mmap_mode="r")[0]]
    expected = results(estimator, name)
    assert named_globals(estimator) == public
    for each in copies:
        assert_same(results(each, name), expected)


def test_the_cases_hold_every_kind_of_record():
    text = "".join(repr(build(name).__getstate__()) for name in ("gram", "wide", "after_fit"))
    table = pd.DataFrame({"city": ["Oslo", "Rome"] * 5})
    text += repr(MADRRegressor().fit(table, np.arange(10.0)).__getstate__())
    text += repr(MADRRegressor(log_target=True).partial_fit(table, np.arange(10.0)).__getstate__())
    x = np.linspace(-1, 1, 200)[:, None]
    text += repr(MADRRegressor(kernel="spline").fit(x, np.abs(x[:, 0])).__getstate__())
    stream = MADRRegressor(kernel="spline").partial_fit(x, np.abs(x[:, 0]))
    text += repr(stream.partial_fit(x[:9], stream.predict(x[:9])).__getstate__())
    assert [key for key in pickling._RECORDS if f"'record': '{key}'" not in text] == []


def test_a_search_keeps_its_results_and_the_users_objects():
    search = MADRRegressorCV({"C": [0.1, 1]}, KFold(2), random_state=np.random.RandomState(0))
    search.fit(*dense(60, 0)).note = {"record": "mine"}
    assert named_globals(search) == {
        "madr_stream.MADRRegressor",
        "madr_stream.MADRRegressorCV",
        f"{KFold.__module__}.KFold",
    }
    loaded = pickle.loads(pickle.dumps(search))
    np.testing.assert_equal(loaded.cv_results_, search.cv_results_)
    assert loaded.note == search.note and loaded.best_params_ == search.best_params_
    assert loaded.random_state.rand() == search.random_state.rand()


def test_a_stream_keeps_its_drawn_seed_and_the_parameters_of_its_last_call():
    estimator = build("unfitted").set_params(random_state=None, **RBF).partial_fit(*dense(50, 0))
    loaded = pickle.loads(pickle.dumps(estimator.set_params(C=0.01)))
    assert_same(results(loaded, "fitted"), results(estimator, "fitted"))


@dataclass(eq=False, repr=False)
class Later(MADRRegressor):
    added: bool = parameter(True, FLAG, "a later release's parameter")


@dataclass(eq=False, repr=False)
class LaterStream(Stream):
    added: int = 7


def test_added_parameters_and_fields_take_their_defaults(monkeypatch):
    state = build("after_fit").__getstate__()
    monkeypatch.setitem(pickling._RECORDS, "Stream", LaterStream)
    later = restored(Later, state)
    assert later.added is True and later._stream.added == 7
    assert later.set_params(added=False).partial_fit(*dense(5, 0)).model_.parameters["added"] is False


def test_a_newer_pickle_is_refused():
    state = build("after_fit").__getstate__()
    with pytest.raises(DataError, match="MADRRegressor has pickle format 99, from a newer madr-stream"):
        restored(MADRRegressor, state | {"_pickle_version": 99})
    with pytest.raises(DataError, match="newer madr-stream.*'added'"):
        restored(MADRRegressor, state | {"_stream": state["_stream"] | {"added": 7}})


class Labelled(MADRRegressor):
    def __init__(self, label="mine", **parameters):
        super().__init__(**parameters)
        self.label, self.itself = label, self


class OwnState(Labelled):
    def __getstate__(self):
        return dict(vars(self))


@pytest.mark.parametrize("cls", [Labelled, OwnState])
def test_subclasses_pickle_as_themselves(cls):
    estimator = cls("other", C=2.0).partial_fit(*dense(50, 0))
    estimator.predict(dense(1, 0)[0])
    loaded = pickle.loads(pickle.dumps(estimator))
    assert type(loaded) is cls and loaded.label == "other" and loaded.itself is loaded
    assert_same(results(loaded, "fitted"), results(estimator, "fitted"))


@needs_numpy_2
@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("name", CASES)
def test_a_kept_pickle_goes_on_as_in_its_own_release(release, name, tmp_path):
    estimator, rows = kept(release, name), CASES[name][1]
    assert named_globals(estimator) <= {f"madr_stream.{each}" for each in madr_stream.__all__}
    assert {"unfitted": 2.0, "calibrated": 0.5, "wide": 3.0}.get(name, 1.0) == estimator.C
    with np.load(KEPT / release / "expected.npz") as expected:
        for when, found in results(estimator, name).items():
            # A stored model is exact but for the rounding of its offsets. A new solve is good to tol.
            stored = when == "now" and name in ("fitted", "calibrated", "search", "gram")
            np.testing.assert_allclose(found, expected[f"{name}_{when}"], atol=1e-6 if stored else 0.03)
    X, y = rows(300, 12)
    estimator.save(tmp_path / "m.madr")
    assert load_model(tmp_path / "m.madr").evaluate(X, y) == pytest.approx(estimator.evaluate(X, y))
    assert clone(estimator).get_params() == estimator.get_params() and estimator.fit(X, y).converged_


@needs_numpy_2
def test_old_pickles_open_in_a_fresh_process():
    script = """
import gzip, pickle, sys
for path in sys.argv[1:]:
    print(pickle.load(gzip.open(path)).n_features_in_)
"""
    paths = [KEPT / "format-0" / f"{name}.pickle.gz" for name in ("gram", "wide", "search")]
    done = subprocess.run([sys.executable, "-c", script, *paths], check=True, capture_output=True, text=True)
    assert done.stdout.split() == ["1000", "1100", "3"]

"""Model files. Those in files/ were written once and must load, unchanged, for ever."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest

from madr_stream import MADRRegressor, load_model
from madr_stream.errors import DataError
from madr_stream.estimators.loading import ESTIMATORS
from madr_stream.model import arrays
from madr_stream.model.file import from_bytes, is_model_file, read_model, save_model, to_bytes
from madr_stream.model.model import Summary
from tests.cli_helpers import rows

MODELS = Path(__file__).parent / "files"
EXPECTED = json.loads((MODELS / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED["intervals"])
def test_stored_models_predict_as_they_did(name, tmp_path):
    model, X = load_model(MODELS / name), np.array(EXPECTED["rows"])
    np.testing.assert_allclose(model.predict(X), EXPECTED["predictions"][name], rtol=1e-6)
    np.testing.assert_allclose(model.predict_interval(X), EXPECTED["intervals"][name], rtol=1e-6)
    model.save(tmp_path / "again.madr")
    again = load_model(tmp_path / "again.madr")
    assert (again.get_params(), again.duality_gap_) == (model.get_params(), model.duality_gap_)
    np.testing.assert_array_equal(again.predict_interval(X), model.predict_interval(X))


def timed_table(n, seed):
    """Two years of hours, of which a tenth are missing."""
    random = np.random.RandomState(seed)  # its draws are the same in every NumPy
    hours, shops = random.randint(24 * 800, size=n), random.randint(3, size=n)
    times = pd.Series(pd.Timestamp("2020-01-01") + pd.to_timedelta(hours, "h"))
    y = 20 + shops + 2 * (times.dt.weekday > 4) + np.sin(times.dt.hour / 4) + np.sin(hours / 1395)
    frame = pd.DataFrame({"time": times.mask(np.arange(n) % 10 == 0), "shop": np.array(list("abc"))[shops]})
    return frame, y.to_numpy() + 0.3 * random.normal(size=n)


def test_stored_splines_keep_their_rule_for_a_missing_time_and_go_on():
    """Format 4 gives it the middle of each cycle. The expected values are those of release 0.2.0."""
    model, X = load_model(MODELS / "v4-splines.h5"), timed_table(30, 1)[0]
    with np.load(MODELS / "v4-splines.npz") as expected:
        np.testing.assert_allclose(model.predict_interval(X), expected["intervals"], rtol=1e-6)
        model.partial_fit(*timed_table(300, 2))
        np.testing.assert_allclose(model.predict(X), expected["later"], atol=0.03)


@pytest.fixture(scope="module", params=[{}, {"kernel": "rbf", "n_components": 20}], ids=["linear", "kernel"])
def fitted(request):
    return MADRRegressor(coverage=0.9, **request.param).fit(*rows())


def test_a_model_is_an_hdf5_file_whose_checksum_is_as_documented(fitted, tmp_path):
    fitted.save(path := tmp_path / "m.madr")
    data = path.read_bytes()
    assert data.split(b"\n")[1].decode() == f"sha256 {hashlib.sha256(data[512:]).hexdigest()}"
    with h5py.File(path) as file:
        assert dict(file.attrs) == {"format": "madr-stream model", "version": 5}
        assert np.array_equal(file["coef/prediction"], fitted.model_.prediction.coef)
    again = from_bytes(data)
    assert to_bytes(again) == data
    assert (again.summary, again.schema) == (fitted.model_.summary, fitted.model_.schema)


def test_every_flipped_bit_and_zeroed_sector_is_refused_before_hdf5_sees_it(fitted, monkeypatch):
    data, random = to_bytes(fitted.model_), np.random.default_rng(0)
    monkeypatch.setattr(h5py, "File", lambda *_: pytest.fail("HDF5 was given a damaged file"))

    def damaged_copies():
        for bit in [*random.choice(8 * len(data), 2000, replace=False), *range(0, 8 * 100, 3)]:
            copy = bytearray(data)
            copy[bit // 8] ^= 1 << bit % 8
            yield copy
        for size in (512, 4096):
            for start in range(0, len(data), size):
                yield data[:start] + bytes(len(data[start : start + size])) + data[start + size :]
                yield data[: start + 100]
        yield from (data + b"\0", data[512:])

    for copy in damaged_copies():
        if copy != data:
            with pytest.raises(DataError, match="is damaged: its checksum does not match"):
                from_bytes(copy)


def test_a_model_that_lost_its_checksum_is_not_read_as_format_1(fitted):
    with pytest.raises(DataError, match="is damaged: its checksum is missing"):
        from_bytes(to_bytes(fitted.model_)[512:-1])


def test_a_model_that_would_be_refused_does_not_replace_a_sound_one(fitted, tmp_path):
    fitted.save(path := tmp_path / "m.madr")
    overflowed = replace(fitted.model_, prediction=replace(fitted.model_.prediction, intercept=np.nan))
    with pytest.raises(DataError, match="cannot be saved"):
        save_model(overflowed, path)
    assert path.read_bytes() == to_bytes(fitted.model_)


def test_a_newer_format_is_refused_by_name(fitted, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("madr_stream.model.file.VERSION", 99)
        data = to_bytes(fitted.model_)
    with pytest.raises(DataError, match="format 99, from a newer madr-stream"):
        from_bytes(data)


@pytest.mark.parametrize("zeroed", [1, 512, 4096])
def test_a_model_with_a_damaged_header_is_still_a_model(cli, zeroed):
    cli("train data.h5 -o model")
    intact = Path("model").read_bytes()
    Path("model").write_bytes(bytes(zeroed) + intact[zeroed:])
    for command in ("info model", "predict model data.h5", "evaluate model data.h5", "export model -o out"):
        assert "model is damaged" in cli(command, code=1).err
    cli("train data.h5 -o model")
    assert Path("model").read_bytes() == intact


def test_data_with_a_user_block_is_not_a_model(tmp_path):
    with h5py.File(tmp_path / "data.mat", "w", userblock_size=512) as file:
        file["X"] = np.eye(2)
    assert not is_model_file(tmp_path / "data.mat")


def test_reading_takes_no_lock(fitted, tmp_path):
    """HDF5's own lock would fail against ours, as it does on a file system that has none."""
    fitted.save(tmp_path / "new")
    shutil.copy(MODELS / "v1-linear.h5", tmp_path / "old")
    script = """
import fcntl
from madr_stream.model.file import is_model_file, read_model
for name in ("new", "old"):
    with open(name) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert is_model_file(name) and read_model(name).kind
"""
    environment = os.environ | {"HDF5_USE_FILE_LOCKING": "TRUE"}
    assert not subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment).returncode


def test_damaged_strings_of_format_1_never_reach_hdf5():
    data = (MODELS / "v1-linear.h5").read_bytes()
    start = data.index(b"GCOL") + 16
    with pytest.raises(DataError, match="damaged"):
        from_bytes(data[:start] + bytes(64) + data[start + 64 :])


def test_a_model_can_come_through_a_pipe(fitted):
    reading, writing = os.pipe()
    with open(writing, "wb") as file:
        file.write(to_bytes(fitted.model_))
    with open(reading):
        assert read_model(f"/dev/fd/{reading}").summary == fitted.model_.summary


def test_fields_are_restored_by_their_annotations(fitted, monkeypatch):
    @dataclass(frozen=True)
    class Longer(Summary):
        notes: tuple[str, ...] = ()
        counts: dict[str, tuple[int, float | None]] = field(default_factory=dict)

    summary = Longer(1, 2, notes=("a", "b"), counts={"c": (np.int64(3), None)})
    monkeypatch.setattr(arrays, "Summary", Longer)
    assert from_bytes(to_bytes(replace(fitted.model_, summary=summary))).summary == summary
    assert from_bytes(to_bytes(fitted.model_)).summary.notes == ()


def test_the_file_knows_every_kind_and_kernel():
    assert set(arrays.KINDS) == set(ESTIMATORS)
    kernels = MADRRegressor.__dataclass_fields__["kernel"].metadata["rule"].choices
    assert {"linear", "spline", "auto", *arrays.KERNELS} == set(kernels)


def described(*keys, value):
    def change(file):
        part = description = json.loads(file.pop("description")[()])
        for key in keys[:-1]:
            part = part[key]
        part[keys[-1]] = value
        file["description"] = json.dumps(description)

    return change


def stored(name, alter):
    return lambda file: file.update({name: alter(file.pop(name)[()])})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda file: file.attrs.modify("version", 99), "newer madr-stream"),
        (lambda file: file.attrs.pop("format"), "not a madr-stream model"),
        (lambda file: file.attrs.update(version="one"), "is damaged"),
        (lambda file: file.pop("coef/prediction"), "is damaged: .*coef/prediction"),
        (lambda file: file.pop("kernel/centre"), "is damaged: .*kernel/centre"),
        (lambda file: file.update(offsett=[0.0]), "is damaged: .*offsett"),
        (stored("description", lambda _: "[]"), "is damaged"),
        (stored("description", lambda _: 1.0), "is damaged"),
        (stored("kernel/centre", lambda old: old[:1]), "is damaged: kernel/centre has shape"),
        (stored("coef/prediction", lambda old: old * np.nan), "is damaged: coef/prediction holds NaN"),
        (stored("coef/prediction", lambda old: old.astype(complex)), "is damaged: .*complex"),
        (stored("kernel/values", lambda old: old + np.inf), "is damaged: kernel/values holds NaN"),
        (stored("kernel/indices", lambda old: old + 1000), "is damaged: .*indices"),
        (stored("kernel/indices", lambda old: old - 1000), "is damaged: .*indices"),
        (stored("kernel/indices", np.zeros_like), "is damaged: .*indices"),
        (stored("kernel/indices", lambda old: old + 0.5), "is damaged: .*indices"),
        (stored("kernel/indptr", lambda old: old[::-1]), "is damaged: .*offsets"),
        (stored("kernel/indptr", lambda old: old[:0]), "is damaged: .*offsets"),
        (described("intercepts", "prediction", value=np.nan), "is damaged: .*prediction is nan"),
        (described("kind", value="mader"), "is damaged: its kind is 'mader'"),
        (described("kernel", "name", value="rbg"), "is damaged: its kernel is 'rbg'"),
        (described("kernel", "gamma", value=-1.0), "is damaged: .*gamma"),
        (described("kernel", "degree", value=2.5), "is damaged: degree"),
        (described("band", "factor", value=np.inf), "is damaged: .*factor"),
        (described("band", "level", value=9), "is damaged: .*level"),
        (described("schema", "feature_names", value=["a"]), "is damaged: .*names"),
        (described("schema", "target", value=3), "is damaged: target"),
        (described("summary", "rows", value="many"), "is damaged: rows"),
        (described("summary", "gaps", value=[[1]]), "is damaged: gaps"),
        (described("parameters", "tol", value="small"), "is damaged: tol"),
        (described("parameters", "C", value="one"), "is damaged: C must be"),
        (described("parameters", "D", value=1), "is damaged: .*'D'"),
    ],
)
def test_values_that_no_model_has_are_refused(change, message, tmp_path):
    path = shutil.copy(MODELS / "v1-sparse-rbf.h5", tmp_path)
    with h5py.File(path, "r+") as file:
        change(file)
    with pytest.raises(DataError, match=message):
        load_model(path)

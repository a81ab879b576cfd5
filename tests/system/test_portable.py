"""Nothing needs the calls that only Linux has."""

import errno
import os
import re
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import madr_stream
from madr_stream import MADRRegressor
from madr_stream.data.storage.scratch import RowState, release
from madr_stream.system import calls
from tests.data_helpers import rows, write
from tests.system.linux_hidden import hide_linux

X, Y, _ = rows(40_000, 12)


def test_such_calls_stand_in_one_module():
    uses = r"\bos\.(posix_|sched_|pread|pwrite|sysconf|fsync|O_TMPFILE)"
    uses += r"|mmap\.(mmap\(|MA|PAGE)|madvise|fcntl|CDLL|proc/self|fs/cgroup"
    files = Path(madr_stream.__file__).parent.rglob("*.py")
    assert [file.name for file in files if re.search(uses, file.read_text(encoding="utf-8"))] == ["calls.py"]


@pytest.mark.parametrize("memory", ["16MB", "1GB"])  # rows in temporary files, and in memory that grows
@pytest.mark.parametrize("kind", ["chunked", "sparse", "table"])
def test_fits_are_the_same_without_them(kind, memory, tmp_path, monkeypatch):
    path = tmp_path / "data"
    if kind == "table":
        pd.DataFrame(X).add_prefix("c").assign(word=["a", "b"] * 20_000, y=Y).to_parquet(path)
    elif kind == "sparse":
        write(path, None, {"compression": "lzf"}, X=sp.csc_array(X), y=Y)
    else:
        write(path, None, {"chunks": (30_000, 2)}, X=X, y=Y)
    model = MADRRegressor(C=1, memory=memory, n_jobs=2, random_state=0)
    expected = model.fit(path).coef_
    hide_linux(monkeypatch)
    assert_allclose(model.fit(path).coef_, expected, 1e-9)


def test_commands_run_without_them(cli, monkeypatch):
    hide_linux(monkeypatch)
    cli("convert data.csv -o c.h5")
    assert cli("train c.h5 --checkpoint state --json")["converged"]
    cli("predict c.madr data.csv -o p.h5")
    with h5py.File("p.h5") as file:
        assert_allclose(file["prediction"], madr_stream.load_model("c.madr").predict("c.h5"))


def test_state_in_a_file_is_kept_without_them(monkeypatch):
    hide_linux(monkeypatch)
    state = RowState((2, 5000), np.dtype(float), memory=0)
    state.array[:] = expected = np.arange(10_000.0).reshape(2, -1)
    release(state.array)
    with state.window([10, 4000], [5, 7]) as (held, _):
        held *= -1
    expected[:, np.r_[10:15, 4000:4007]] *= -1
    assert_array_equal(state.array, expected)


def test_a_file_system_need_not_reserve_blocks(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EOPNOTSUPP, "not supported")

    monkeypatch.setattr(os, "posix_fallocate", refuse, raising=False)
    with open(tmp_path / "file", "wb") as file:
        calls.reserve(file.fileno(), 5000)
    assert (tmp_path / "file").stat().st_size == 5000

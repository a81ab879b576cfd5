"""Binary files that change while they are read."""

import os
import signal
import subprocess
import sys

import h5py
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal

from madr_stream import MADRRegressor
from madr_stream.data import as_dataset, open_dataset
from madr_stream.errors import DataError
from madr_stream.passes.local import Passes
from tests.data_helpers import SMALL, read_all, rows, write

X, Y, W = rows()
WRITERS = {
    "dense.h5": lambda path, X: write(path, X=X, y=Y),
    "gzip.h5": lambda path, X: write(path, None, {"compression": "gzip"}, X=X, y=Y),
    "csr.h5": lambda path, X: write(path, X=sp.csr_array(X), y=Y),
    "csc.h5": lambda path, X: write(path, X=sp.csc_array(X), y=Y),
    "table.npy": lambda path, X: np.save(path, np.rec.fromarrays([*X.T, Y])),
    "plain.npz": lambda path, X: np.savez(path, X=X, y=Y),
    "packed.npz": lambda path, X: np.savez_compressed(path, X=X, y=Y),
}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(name, matrix=X):
    WRITERS[name](name, matrix)
    os.utime(name, (0, 0))  # a clock may not tick between two writes
    return name


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("change", ["rewrite", "truncate", "replace"])
def test_a_changed_file_is_refused(name, change):
    WRITERS[name](f"new-{name}", 2 * X)
    with open_dataset(written(name)) as dataset:
        read_all(dataset)
        if change == "replace":
            os.replace(f"new-{name}", name)
        with open(name, "r+b") as file:
            if change != "replace":
                file.truncate(100) if change == "truncate" else file.write(b"\xff" * os.path.getsize(name))
        with pytest.raises(DataError, match=f"{name} has changed since it was opened"):
            MADRRegressor().fit(dataset)


@pytest.mark.parametrize("changed", ["y.npy", "dense.h5", "raw.bin"])
def test_the_other_files_of_a_data_set_are_watched(changed):
    np.save("y.npy", Y)
    write("raw.h5", None, {"external": "raw.bin"}, X=X)
    links = {"X": h5py.ExternalLink("raw.h5", "X"), "w": h5py.ExternalLink(written("dense.h5"), "y")}
    with h5py.File("d.h5", "w") as file:
        file.update(links)
    with open_dataset("d.h5", target="y.npy", weights="w") as dataset:
        os.truncate(changed, 0)
        with pytest.raises(DataError, match=f"{changed} has changed"):
            read_all(dataset)


@pytest.mark.parametrize("name", ["dense.h5", "csr.h5"])
@pytest.mark.parametrize("moved", [False, True])
def test_a_file_cut_short_under_a_chunk_in_use(name, moved):
    with open_dataset(written(name)) as dataset:
        chunks = dataset.chunks()
        chunk = next(chunks)
        os.truncate(name, 0)
        if moved:
            os.remove(name)
        chunk.values.sum()  # SIGBUS
        with pytest.raises(OSError if moved else DataError, match=name):
            next(chunks)


@pytest.mark.parametrize("method", ["run", "run_windows", "map"])
def test_a_change_after_the_last_read_of_a_pass(method):
    with open_dataset(write("d.h5", X=X[:9], y=Y[:9])) as dataset:
        passes = Passes(dataset, SMALL, on_rows=lambda _: os.truncate("d.h5", 0))
        with passes, pytest.raises(DataError, match="has changed"):
            list(getattr(passes, method)(id if method == "map" else []) or ())


CUT = "os.truncate('ours.npy', 0); assert ours[-1, -1] == 0"
FOREIGN = "other = numpy.load('other.npy', mmap_mode='r'); os.truncate('other.npy', 0); other[-1, -1]"
SENT = "os.kill(os.getpid(), signal.SIGBUS)"


@pytest.mark.parametrize(
    ("before", "after", "code"),
    [
        ("", FOREIGN, -signal.SIGBUS),
        ("", SENT, -signal.SIGBUS),
        ("faulthandler.enable()", f"{CUT}; {FOREIGN}", -signal.SIGBUS),
        ("faulthandler.enable()", f"faulthandler.disable(); map_npy('other.npy'); {CUT}", 0),
        ("signal.signal(signal.SIGBUS, print)", f"{SENT}; {CUT}", 0),
        ("", f"if os.fork(): os._exit(os.wait()[1] != 0)\n{CUT}", 0),
    ],
    ids=["foreign", "sent", "faulthandler", "disabled", "handled", "forked"],
)
def test_the_handler_of_bus_errors_works_with_others(before, after, code):
    np.save("ours.npy", X)
    np.save("other.npy", X)
    script = (
        "import faulthandler, os, signal, numpy\nfrom madr_stream.data.formats.numpy import map_npy\n"
        f"{before}\nours = map_npy('ours.npy')\n{after}"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, timeout=60)
    assert done.returncode == code
    assert done.stderr.count(b"Fatal Python error") == bool(before and code)


def test_mapped_files_hold_no_descriptors_and_may_be_deleted():
    names = [write(f"{number}.h5", X=X[number : number + 1], y=Y[:1]) for number in range(50)]
    before = len(os.listdir("/dev/fd"))
    with open_dataset(names) as dataset:
        assert len(os.listdir("/dev/fd")) <= before
        for name in names:
            os.remove(name)
        assert_array_equal(read_all(dataset)[0], X[:50])


@pytest.mark.parametrize("name", ["dense.h5", "gzip.h5"])
def test_the_caller_may_write_to_a_file_that_it_holds_open(name):
    with h5py.File(written(name), "a") as file, open_dataset(name) as by_path:
        with as_dataset(file["X"], file["y"], resources=SMALL) as by_object:
            file["predictions"] = W
            file.flush()
            for dataset in (by_path, by_object):
                assert_array_equal(read_all(dataset)[0], X)
        file.close()
        with pytest.raises(DataError, match="has changed"):
            read_all(by_path)


def test_the_caller_may_write_to_its_own_memory_map():
    matrix = np.lib.format.open_memmap("X.npy", "w+", float, X.shape)
    with as_dataset(matrix, Y, resources=SMALL) as dataset:
        matrix[:] = X
        matrix.flush()
        assert_array_equal(read_all(dataset)[0], X)

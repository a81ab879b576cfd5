"""Rows that are elsewhere or nowhere: virtual datasets, links, and parts that were never written."""

import ctypes
import os
import resource

import h5py
import numpy as np
import pytest
from h5py import h5d, h5p, h5s, h5t
from numpy.testing import assert_array_equal

from madr_stream.data import Span, as_dataset, open_dataset
from madr_stream.errors import DataError
from tests.data_helpers import SMALL, read, read_all, read_file, rows, write

X, Y, _ = rows(60, 4)
ALL = np.s_[...]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def virtual(parts, path="v.h5", **options):
    """Each part is (where it goes, the source's array, what is taken from it)."""
    layout = h5py.VirtualLayout(X.shape, "f8")
    for number, (where, array, taken) in enumerate(parts):
        source = h5py.VirtualSource(write(f"{number}{path}", part=array), "part", array.shape)
        layout[where] = source if taken is ALL else source[taken]
    with h5py.File(write(path, y=Y), "a") as file:
        file.create_virtual_dataset("X", layout, **options)
    return path


def assert_any_run_is_right(*given, expected=X):
    with as_dataset(*given, resources=SMALL) as dataset:
        for start, stop in [(0, 60), *np.sort(np.random.default_rng(0).choice(61, (10, 2), replace=False))]:
            assert_array_equal(dataset.read(Span(int(start), int(stop))).values, expected[start:stop])


@pytest.mark.parametrize(
    "parts",
    [
        [(np.s_[:25], X[:25], ALL), (np.s_[25:], X.astype(">i2"), np.s_[25:])],
        [(np.s_[:, j], X[:, j], ALL) for j in range(4)],
        [(np.s_[:, j], X.T, np.s_[j]) for j in range(4)],
        [(np.s_[j::3], X, np.s_[j::3]) for j in range(3)],
        [(np.s_[:, [0, 1, 3]], X, np.s_[:, [0, 1, 3]]), (np.s_[:, 2], X[:, 2], ALL)],
        [(ALL, X.reshape(8, 5, 6), ALL)],
        [(ALL, X, ALL), (np.s_[7, 2], np.array(X[7, 2]), ALL)],
    ],
)
def test_every_kind_of_mapping_gives_the_right_rows(parts, monkeypatch):
    monkeypatch.setattr("madr_stream.data.formats.hdf5.virtual._STRIDED_ROWS", 25)
    assert_any_run_is_right(virtual(parts))
    with h5py.File("v.h5") as file:
        assert_any_run_is_right(file["X"], Y)


def test_a_virtual_source_in_the_same_file_and_a_virtual_row_vector():
    with h5py.File(virtual([(np.s_[j::2], X[j::2], ALL) for j in range(2)]), "a") as file:
        for name, shape in (("X", X.shape), ("y", (1, 60))):
            file.move(name, f"inner/{name}")
            layout = h5py.VirtualLayout(shape, "f8")
            layout[:] = h5py.VirtualSource(".", f"inner/{name}", file["inner"][name].shape)
            file.create_virtual_dataset(name, layout)
    assert_any_run_is_right("v.h5")
    assert_array_equal(np.concatenate([chunk.y for chunk in open_dataset("v.h5").chunks(500)]), Y)


@pytest.mark.parametrize("numbered", [False, True])
def test_mappings_that_grow_with_their_sources(numbered):
    creation, space = h5p.create(h5p.DATASET_CREATE), h5s.create_simple((0, 4), (h5s.UNLIMITED, 4))
    space.select_hyperslab((0, 0), (h5s.UNLIMITED, 1), (20, 1), (20, 4))
    if numbered:
        for number in range(3):
            write(f"100%{number}.h5", part=X[20 * number : 20 * number + 20])
        creation.set_virtual(space, b"100%%%b.h5", b"part", h5s.create_simple((20, 4)))
    else:
        creation.set_virtual(space, write(b"all.h5", None, {"maxshape": (None, 4)}, part=X), b"part", space)
    with h5py.File(write("v.h5", y=Y), "a") as file:
        h5d.create(file.id, b"X", h5t.IEEE_F64LE, space, creation)
    assert_any_run_is_right("v.h5")


def test_more_sources_than_descriptors():
    virtual([(np.s_[i, j : j + 2], X[i, j : j + 2], ALL) for i in range(60) for j in (0, 2)])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 60, limits[1]))
    try:
        assert_array_equal(read("v.h5")[0], X)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("taken", [ALL, np.s_[:60]])
def test_a_short_source_is_named(taken):
    virtual([(ALL, X, taken)])
    write("0v.h5", part=X[:50])
    with pytest.raises(DataError, match=r"0v.h5: part has the shape \(50, 4\), which gives 200 elements"):
        open_dataset("v.h5")


def test_sources_are_kept_track_of_once_open(tmp_path):
    with open_dataset(virtual([(ALL, X, ALL)])) as dataset:
        os.chdir("/")
        os.rename(tmp_path / "0v.h5", tmp_path / "moved.h5")
        with pytest.raises(DataError, match="0v.h5 has changed .* put it back"):
            read_all(dataset)
        os.rename(tmp_path / "moved.h5", tmp_path / "0v.h5")
        assert_array_equal(read_all(dataset)[0], X)
        os.truncate(tmp_path / "0v.h5", 2100)
        with pytest.raises(DataError, match="0v.h5 has changed"):
            read_all(dataset)


def test_unmapped_rows_need_a_fill_value_that_says_what_they_are():
    parts = [(np.s_[:50], X[:50], ALL)]
    for fill in (None, -1):
        with pytest.raises(DataError, match="its sources leave a gap at row 50"):
            read(virtual(parts, fillvalue=fill))
    assert_array_equal(read_file(virtual(parts, fillvalue=np.nan), missing="drop")[2], np.arange(60) < 50)
    assert_array_equal(read_file(virtual(parts, fillvalue=0))[0], np.vstack([X[:50], 0 * X[50:]]))


@pytest.mark.parametrize(("chunks", "gap"), [(None, "0 to 59"), ((10, 2), "20 to 39")])
def test_rows_that_were_never_written_are_not_zeros(chunks, gap):
    def unfinished(**options):
        with h5py.File(write("d.h5", y=Y), "a") as file:
            matrix = file.create_dataset("X", X.shape, "f8", chunks=chunks, **options)
            if chunks:
                matrix[:20], matrix[40:, :2] = X[:20], X[40:, :2]
            return matrix[()]

    expected = unfinished()
    with pytest.raises(DataError, match=f"X: rows {gap} .* were never written"):
        open_dataset("d.h5")
    with h5py.File("d.h5", "a") as file:
        file["X"][20:40] = 0
    assert_array_equal(read("d.h5")[0], expected)
    unfinished(fillvalue=0)
    assert_array_equal(read("d.h5")[0], expected)


def test_an_undefined_fill_value():
    creation = h5p.create(h5p.DATASET_CREATE)
    # h5py does not wrap this call, but it links to the library that has it.
    ids = map(ctypes.c_int64, (creation.id, h5t.NATIVE_DOUBLE.id))
    assert ctypes.CDLL(h5py.defs.__file__).H5Pset_fill_value(*ids, None) >= 0
    with h5py.File(write("d.h5", y=Y), "a") as file:
        h5d.create(file.id, b"X", h5t.NATIVE_DOUBLE, h5s.create_simple(X.shape), creation)
        file["X"][...] = X
    assert_array_equal(read("d.h5")[0], X)


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}])
def test_a_soft_link_to_an_external_link(options):
    others = {"X": X + 1, "feature_names": list("wxyz")}
    write("raw.h5", None, options, **others, **{"v2/X": X, "v2/feature_names": list("abcd")})
    with h5py.File(write("d.h5", y=Y), "a") as file:
        file["all/v2"], file["X"] = h5py.ExternalLink("raw.h5", "/v2/X"), h5py.SoftLink("/all/v2")
    assert_array_equal(read("d.h5")[0], X)
    assert open_dataset("d.h5").schema.feature_names == tuple("abcd")

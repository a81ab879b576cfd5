"""Zarr stores and AnnData objects."""

import json
import os
import shutil
import subprocess
import sys
import warnings

import anndata
import numcodecs
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from zarr import codecs

from madr_stream import MADRRegressor, open_dataset
from madr_stream.errors import DataError
from tests.data_helpers import read, read_file, rows, write_zarr, zipped

pytestmark = pytest.mark.filterwarnings("ignore:.*([Cc]onsolidated|specification|zarr v2|Transforming)")
X, Y, W = rows(600)
GENES = [f"g{j}" for j in range(X.shape[1])]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "d.zarr"


def cells(matrix=X):
    obs = pd.DataFrame({"age": Y, "kind": pd.Categorical(["a", "b"] * 300), "n": pd.array(W * 4, "Int64")})
    obs.index = obs.index.astype(str)
    protein = pd.DataFrame({"q": Y, "p": W}, obs.index)
    return anndata.AnnData(
        matrix, obs, pd.DataFrame(index=GENES), layers={"twice": 2 * matrix}, obsm={"protein": protein}
    )


def coefficients(data, **options):
    with open_dataset(data, **options) as dataset:
        return MADRRegressor(C=1).fit(dataset).coef_


@pytest.mark.parametrize("layout", [np.asarray, sp.csr_matrix, sp.csc_matrix])
@pytest.mark.filterwarnings("ignore:.*obs/n/mask lacks")  # Zarr omits a mask with no gaps
def test_anndata_gives_one_model_wherever_it_is(tmp_path, layout):
    data, options = cells(layout(X)), {"target": "age", "weights": "obs/n", "drop": "g1"}
    data.write_h5ad(tmp_path / "d.h5ad")
    forms = [data, anndata.read_h5ad(tmp_path / "d.h5ad", backed="r")]
    for format in (2, 3):
        anndata.io.write_elem(zarr.open_group(tmp_path / f"{format}.zarr", zarr_format=format), "/", data)
        forms.append(tmp_path / f"{format}.zarr")
    expected = coefficients(tmp_path / "d.h5ad", **options)
    for form in forms:
        assert_allclose(coefficients(form, **options), expected, 1e-9)
        with open_dataset(form, "layers/twice", "obsm/protein") as dataset:
            assert (dataset.schema.feature_names, dataset.schema.targets) == (tuple(GENES), ("q", "p"))
            assert_array_equal(read(dataset)[0], 2 * X)
        with pytest.raises(DataError, match="kind is categorical"):
            open_dataset(form, target="kind")


@pytest.mark.parametrize("lost", ["var", "var/_index"])
def test_a_store_that_lost_its_genes_is_not_read_by_position(path, lost):
    anndata.io.write_elem(zarr.open_group(path, zarr_format=2), "/", cells())
    shutil.rmtree(path / lost)
    with pytest.raises(DataError, match="lacks the index of `var`"):
        open_dataset(path, target="age")


def test_stored_targets_are_matched_by_name_and_are_no_features(tmp_path):
    data, other = cells(), cells()
    other.obsm["protein"].columns = ["r", "s"]
    data.write_h5ad(first := tmp_path / "a.h5ad"), other.write_h5ad(second := tmp_path / "b.h5ad")
    model = MADRRegressor(C=1).fit(open_dataset(first, target="obsm/protein"))
    listed = ["obsm/protein/p", "obsm/protein/q"]
    assert model.score(open_dataset(first, target=listed)) == model.score(first)
    assert model.score(open_dataset(second, target="obsm/protein/r,obsm/protein/s")) == model.score(first)
    for use in (
        lambda: model.score(second),
        lambda: model.score(open_dataset(other, target="obsm/protein")),
        lambda: open_dataset([first, second], target="obsm/protein"),
    ):
        with pytest.raises(DataError, match="has the targets 'r', 's'"):
            use()
    for features, target in (("X", "X"), (["obs/age", listed[0]], "obsm/protein")):
        with pytest.raises(DataError, match="cannot also be a feature"):
            open_dataset(first, features, target)


def test_anndata_objects_are_matched_by_gene(tmp_path):
    data = cells(sp.csr_matrix(X))
    model = MADRRegressor(C=1).fit(data, Y)
    assert list(model.feature_names_in_) == GENES and model.model_.schema.target is None
    assert_allclose(model.predict(data[:50, ::-1]), model.predict(X[:50]))
    assert model.partial_fit(data, Y).score(data, Y) == pytest.approx(model.score(X, Y))
    with pytest.raises(DataError, match=r"could be any of .*obs/age"):
        model.fit(data)
    data.write_h5ad(tmp_path / "d.h5ad")
    assert_array_equal(read(anndata.read_h5ad(tmp_path / "d.h5ad", backed="r").X, Y)[0], X)


@pytest.mark.parametrize("seed", range(16))
def test_any_layout_reads_as_the_zarr_library_reads_it(path, seed):
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    values = random.integers(1, 99, (50, 4, 3)).astype(pick("f2", "<f4", ">f8", "u1", ">i4"))
    chunks = pick(17, 50, 64), pick(2, 4), pick(2, 3)
    if seed % 2:
        options = {
            "zarr_format": 2,
            "order": pick("C", "F"),
            "compressors": pick(None, numcodecs.Blosc(), numcodecs.Zlib(), numcodecs.LZ4()),
            "filters": pick(None, numcodecs.Shuffle(values.itemsize)),
            "chunk_key_encoding": {"name": "v2", "separator": pick(".", "/")},
        }
    else:
        scaled = {"name": "numcodecs.bitround", "configuration": {"keepbits": 9}}
        values = values.astype(values.dtype.newbyteorder("="))
        options = {
            "filters": pick(
                None, codecs.TransposeCodec(order=(2, 0, 1)), scaled if values.dtype.kind == "f" else None
            ),
            "serializer": codecs.BytesCodec(endian=pick("big", "little")),
            "compressors": pick(None, codecs.BloscCodec(), (codecs.GzipCodec(), codecs.Crc32cCodec())),
            "shards": pick(
                None, {"shape": tuple(2 * n for n in chunks), "index_location": pick("start", "end")}
            ),
        }
    array = zarr.create_array(path, shape=values.shape, dtype=values.dtype, chunks=chunks, **options)
    array[:] = values
    assert_array_equal(read_file(path, target=Y[:50])[0], values.reshape(50, -1))
    assert_array_equal(read(array, Y[:50])[0], values.reshape(50, -1))


def test_codecs_that_only_the_zarr_library_applies(path):
    filters = [
        {"name": "numcodecs.fixedscaleoffset", "configuration": {"offset": 1, "scale": 2, "dtype": "f8"}}
    ]
    with open_dataset(write_zarr(path, {"chunks": (256, 7), "filters": filters}, X=X, y=Y)) as dataset:
        assert_array_equal(read(dataset)[0], X)
        assert "zarr library" in dataset.describe()["read"]


@pytest.mark.parametrize("format", [2, 3])
def test_xarrays_packing_and_gaps(path, format):
    gaps = np.where(X == 7, np.nan, X / 2)
    data = xr.Dataset(
        {"a": (("t", "c"), gaps), "b": ("t", np.where(W == 1, np.nan, Y))}, {"t": np.arange(600.0)}
    )
    encoding = {"a": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}, "b": {"_FillValue": -999.0}}
    data.to_zarr(path, zarr_format=format, encoding=encoding)
    with open_dataset(path, missing="drop") as dataset:
        (chunk,) = dataset.chunks()
    assert_array_equal(chunk.dropped, np.isnan(gaps).any(axis=1) | (W == 1))
    assert_array_equal(chunk.values[~chunk.dropped], gaps[~chunk.dropped])


def test_a_folder_of_stores_and_a_zip_store(tmp_path):
    write_zarr(tmp_path / "a", X=X[:200], y=Y[:200])
    write_zarr(tmp_path / "b.zarr", {"zarr_format": 2}, X=X[200:400], y=Y[200:400])
    with zarr.storage.ZipStore(tmp_path / "c.zarr.zip", mode="w") as store:
        root = zarr.create_group(store)
        root.create_array("X", data=X[400:]), root.create_array("y", data=Y[400:])
    for given in (tmp_path, tmp_path / "*", tmp_path / "**"):
        assert_array_equal(read_file(given)[0], X)


def test_chunks_of_zeros_are_left_out_and_reported(path):
    zeros = X * (np.arange(600) // 100 != 2)[:, None]
    for options in ({"chunks": (100, 7)}, {"chunks": (100, 7), "shards": (300, 7)}):
        with pytest.warns(UserWarning, match=r"X lacks .*X/c/[02]/0, which read as 0"):
            assert_array_equal(read_file(write_zarr(path, options, X=zeros, y=Y))[0], zeros)
    with warnings.catch_warnings(action="error"):
        read_file(
            write_zarr(path, {"chunks": (100, 7), "config": {"write_empty_chunks": True}}, X=zeros, y=Y)
        )


@pytest.mark.parametrize(
    ("matrix", "options", "lost", "message"),
    [
        (X, {"chunks": (100, 7)}, "X/c/5", "rows 500 to 599 .* are not in the store"),
        (X, {"chunks": (100, 7)}, "y/c", "y: rows 0 to 599"),
        (X, {"chunks": (100, 7), "fill_value": np.nan}, "X/c/2", "row 200"),
        (X, {"chunks": (100, 7), "fill_value": None, "zarr_format": 2}, "X/2.0", "X/2.0, and has no fill"),
        (X, {}, "sample_weight/zarr.json", "sample_weight is missing, or its metadata is"),
        (X, {}, "zarr.json", "is not a Zarr store"),
        (sp.csr_array(X), {"chunks": (256,)}, "X/data/c/1", "does not store zeros"),
        (sp.csr_array(X), {"chunks": (256,)}, "X/indices/c/1", "repeat a column"),
        (sp.csr_array(X), {"chunks": (256,)}, "X/indptr/c/1", "must rise"),
        (sp.csr_array(X), {"chunks": (256,)}, "X/indices", "`indices` is missing"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*which read as nan")
def test_what_was_lost_is_refused(path, matrix, options, lost, message):
    lost = write_zarr(path, options, X=matrix, y=Y, sample_weight=W) / lost
    shutil.rmtree(lost) if lost.is_dir() else lost.unlink()
    with pytest.raises(DataError, match=message):
        read_file(path)


@pytest.mark.parametrize("chunk_rows", [100, 600])
def test_a_lost_chunk_of_a_mask_is_reported(path, chunk_rows):
    data = cells()
    data.obs["n"] = data.obs["n"].mask(np.arange(600) % 50 == 0)
    data.write_zarr(path)
    group = zarr.open_group(path / "obs/n")
    group.create_array("mask", data=group["mask"][:], chunks=(chunk_rows,), overwrite=True)
    with warnings.catch_warnings(action="error"), open_dataset(path, target="obs/n", missing="drop") as whole:
        assert sum(chunk.dropped.sum() for chunk in whole.chunks()) == 12
    next((path / "obs/n/mask").rglob("0")).unlink()
    with pytest.warns(UserWarning, match="obs/n/mask lacks 1 of its . chunks.* read as False"):
        open_dataset(path, target="obs/n").close()


@pytest.mark.parametrize("kept", [0, 0.6])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compressors": None},
        {"compressors": codecs.BloscCodec()},
        {"shards": (600, 7)},
        {"shards": {"shape": (600, 7), "index_location": "start"}},
    ],
)
def test_a_chunk_that_is_cut_off_is_refused(path, options, kept):
    chunk = write_zarr(path, {"chunks": (300, 7)} | options, X=X, y=Y) / "X/c/0/0"
    os.truncate(chunk, int(kept * chunk.stat().st_size))
    with pytest.raises(DataError, match="X is damaged in its chunk X/c/0/0"):
        read_file(path)


def test_a_damaged_zip_is_refused(path):
    archive = zipped(write_zarr(path, {"compressors": None}, X=X, y=Y))
    whole = archive.read_bytes()
    at = whole.index(b"X/c/0/0") + 500
    for damaged in (whole[:-100], whole[:at] + bytes(9) + whole[at + 9 :]):
        archive.write_bytes(damaged)
        with pytest.raises(DataError, match="truncated, damaged"):
            read_file(archive)


@pytest.mark.parametrize("change", [os.unlink, lambda chunk: os.utime(chunk, (0, 2**32))])
def test_a_store_that_changes_is_refused(path, change):
    with open_dataset(write_zarr(path, {"chunks": (300, 7)}, X=X, y=Y)) as dataset:
        change(path / "X/c/1/0")
        with pytest.raises(DataError, match="has changed"):
            read(dataset)


def test_nothing_is_unpickled(path):
    file = write_zarr(path, {"zarr_format": 2}, X=X, y=Y) / "y/.zarray"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"compressor": {"id": "pickle"}}))
    with pytest.raises(DataError, match="y .*pickled"):
        read_file(path)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_store_ten_times_the_budget(path):
    block = np.random.default_rng(0).normal(size=(5000, 105))
    write_zarr(path, {"chunks": block.shape, "compressors": None}, X=block, y=np.tile(block.sum(axis=1), 40))
    zarr.open_array(path / "X").resize((200_000, 105))
    for band in range(1, 40):
        os.renames(shutil.copy(path / "X/c/0/0", path / "copy"), path / f"X/c/{band}/0")
    code = (
        "import sys, madr_stream; madr_stream.MADRRegressor(C=1, memory='16MB').fit(sys.argv[1]); "
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    assert int(subprocess.check_output([sys.executable, "-c", code, path])) / 1024 < 16 + 150

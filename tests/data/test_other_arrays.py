"""Arrays of other libraries are read in slices, with their masks. Other objects are refused at once."""

import dask.array as da
import dask.dataframe as dd
import hdf5plugin  # noqa: F401  (first, or h5py would take the Blosc filter that netCDF4 ships)
import netCDF4
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import zarr
from numpy.testing import assert_array_equal

from madr_stream import DataError, MADRRegressor, MADRRegressorCV, open_dataset
from madr_stream.data import Span, as_chunk, as_dataset
from madr_stream.data.formats.memory.blocks import row_blocks
from tests.data_helpers import SMALL, read, read_all, rows

X, Y, W = rows(40, 3)


class Watched:
    """An array that can only be sliced, and that notes how many bytes each slice took."""

    def __init__(self, array):
        self.array, self.sizes = array, []
        self.shape, self.dtype, self.chunks = array.shape, array.dtype, getattr(array, "chunks", None)

    def __getitem__(self, key):
        part = self.array[key]
        self.sizes.append(part.nbytes)
        return part


@pytest.mark.parametrize("chunks", [(7000, 4), (100_000, 1)])
def test_a_zarr_array_is_decoded_once_in_slices(chunks):
    big, y, _ = rows(100_000, 8)
    array = Watched(zarr.array(big, chunks=chunks))
    with as_dataset(array, zarr.array(y), resources=SMALL) as dataset:
        dataset.reuse()
        for _ in range(2):
            found = read_all(dataset)
            assert_array_equal(found[0], big)
            assert_array_equal(found[1], y)
    assert max(array.sizes) <= SMALL.memory / 16 and sum(array.sizes) < 1.5 * big.nbytes


def test_slices_that_are_views_are_not_copied():
    with as_dataset(Watched(X), resources=SMALL, need_target=False) as dataset:
        dataset.reuse()
        assert np.shares_memory(dataset.read(Span(5, 9)).values, X)


def test_netcdf_variables_are_unpacked_and_masked(tmp_path):
    with netCDF4.Dataset(tmp_path / "rows.nc", "w") as file:
        axes = file.createDimension("row", 40), file.createDimension("column", 3)
        values, target = file.createVariable("X", "i2", axes), file.createVariable("y", "f8", axes[:1])
        values.scale_factor = 0.25
        values[:-1], target[1:] = X[:-1] / 4, Y[1:]
        with pytest.raises(DataError, match="row 39 .*NaN"):
            read(values, Y)
        found, y, weights = read_all(open_dataset(values, target=target, missing="drop"))
    assert_array_equal(np.flatnonzero(weights == 0), [0, 39])
    assert_array_equal(np.c_[found, y][1:-1], np.c_[X / 4, Y][1:-1])


@pytest.mark.parametrize("lazy_X, lazy_y", [(True, False), (True, True), (False, True)])
def test_a_mask_holds_beside_dask(lazy_X, lazy_y):
    masked = np.ma.masked_array(Y, np.arange(40) == 33)
    given, y = da.from_array(X, 15) if lazy_X else X, da.from_array(masked, 7) if lazy_y else masked
    with pytest.raises(DataError, match="row 33 .*target y is NaN"):
        MADRRegressor().fit(given, y)
    assert_array_equal(read_all(open_dataset(given, target=y, missing="drop"))[2], ~masked.mask)


def test_dask_frames_and_series_of_unknown_lengths():
    frame = dd.from_pandas(pd.DataFrame(np.c_[X, Y], columns=list("abcy")), 4)
    kept = frame[frame.a > 0]
    for given in (kept[list("abc")], kept[list("abc")].values, X[X[:, 0] > 0]):
        found, y, weights = read(given, kept.y, 2)
        assert_array_equal(np.c_[found, y, weights], np.c_[X, Y, 0 * Y + 2][X[:, 0] > 0])


def numbered_rows():
    return dd.from_pandas(pd.DataFrame({"a": np.arange(600.0), "k": np.arange(600) % 7}), 4).eval("y = 2 * a")


REORDERINGS = {
    "merge": lambda frame: frame.merge(dd.from_pandas(pd.DataFrame({"k": range(7)}), 3), broadcast=False),
    "sort": lambda frame: frame.sort_values("k"),
    "shuffle": lambda frame: frame.shuffle("k").repartition(npartitions=5),
    "unseeded": lambda frame: frame.map_partitions(lambda part: part.sample(frac=1)),
}


@pytest.mark.parametrize("reordered", REORDERINGS.values(), ids=REORDERINGS)
def test_rows_that_dask_reorders_keep_their_targets_and_weights(reordered):
    frame = reordered(numbered_rows())
    features, array = frame.drop(columns=["y", "k"])[["a"]].fillna(0), frame[["a", "y"]].to_dask_array()
    for given in (features, frame.y, frame.a + 1), (array[:, :1], array[:, 1], array[:, 0] + 1):
        chunk, _ = as_chunk(*given)
        for found, y, weights in read(*given), (chunk.values, chunk.y, chunk.weights):
            assert_array_equal(np.sort(found[:, 0]), np.arange(600))
            assert_array_equal(np.c_[y, weights], np.c_[2 * found, found + 1])


@pytest.mark.parametrize("name", ["merge", "sort"])
def test_rows_of_separate_shuffles_are_paired_only_once_persisted(name):
    frame = REORDERINGS[name](numbered_rows())
    lazy, held = frame[["a"]].to_dask_array(), frame.compute()
    for given in (lazy, held.y), (lazy, frame.shuffle("a").y), (held, frame.y), (held, frame[["y", "k"]]):
        with pytest.raises(DataError, match="X and y cannot be paired.*persist"):
            read(*given)
    with pytest.raises(DataError, match="X and groups cannot be paired"):
        MADRRegressorCV().fit(frame[["a"]], frame.y, groups=frame.k)
    frame = frame.persist()
    found, y, _ = read(frame[["a"]], frame.y.compute())
    assert_array_equal(y, 2 * found[:, 0])


def test_a_dask_target_from_parquet_beside_an_array(tmp_path):
    numbered_rows().assign(text="wide" * 20).to_parquet(tmp_path)
    found, y, _ = read(np.arange(600.0)[:, None], dd.read_parquet(tmp_path).y)
    assert_array_equal(y, 2 * found[:, 0])


def test_dask_columns_are_not_joined_into_one_block():
    blocks, _ = row_blocks(da.zeros((1_000_000, 8), chunks=(-1, 1)), None, None, SMALL)
    assert len(blocks) == 8


@pytest.mark.parametrize("layout", ["coo", "csr", "csc"])
def test_a_repeated_bool_entry_is_true(layout):
    arrays = np.ones(3, bool), [1, 1, 0], [0, 2, 3]
    matrix = sp.csr_array(arrays, (2, 2))
    matrix = {"csr": matrix, "csc": matrix.T, "coo": sp.coo_array((arrays[0], ([0, 0, 1], arrays[1])))}[
        layout
    ]
    assert_array_equal(read(matrix, need_target=False)[0], [[0, 1], [1, 0]])


class Endless:
    def __len__(self):
        return 40

    def __getitem__(self, key):
        return self


@pytest.mark.parametrize(
    "given, remedy, follow",
    [
        (dict(enumerate(X.T)), "make a data frame", pd.DataFrame),
        (Endless(), "pass an array", lambda _: X),
        (object(), "pass an array", lambda _: X),
    ],
)
def test_other_objects_are_refused_with_a_remedy(given, remedy, follow):
    model = MADRRegressor().fit(X, Y)
    for call in (model.predict, open_dataset, lambda X: model.fit(X, Y), lambda X: model.partial_fit(X, Y)):
        with pytest.raises(DataError, match=f"cannot be read.*{remedy}"):
            call(given)
    with pytest.raises(DataError, match="y is of type"):
        model.fit(X, given)
    assert_array_equal(read(follow(given), Y)[0], X)


def test_masked_integers_stay_missing_when_their_columns_are_picked():
    import anndata

    data = anndata.AnnData(X, obsm={"a": Y[:, None], "b": np.ma.masked_equal(np.arange(40)[:, None], 3)})
    with open_dataset(data, target=["obsm/a", "obsm/b"], missing="drop") as dataset:
        assert_array_equal(next(dataset.chunks()).y[2:5, 1], [2, np.nan, 4])

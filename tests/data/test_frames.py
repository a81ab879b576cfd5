"""Frames of every library: matched by name, with nulls as missing values, and with `open_dataset`."""

from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

from madr_stream import DataError, MADRRegressor, load_model, open_dataset
from madr_stream.errors import ParameterError
from tests.data_helpers import read, read_all, rows, write

X, _, W = rows(60, 3)
Y = X @ [1, -5, 10] + np.sin(np.arange(60))
FRAME = pd.DataFrame(X, columns=list("abc"))
EXPECTED = MADRRegressor().fit(X, Y).predict(X)
LIBRARIES = {
    "pandas": lambda frame: frame,
    "polars": pl.from_pandas,
    "arrow": pa.table,
    "batch": pa.RecordBatch.from_pandas,
    "dask": lambda frame: dd.from_pandas(frame, 3),
    "records": lambda frame: frame.to_records(index=False),
}
each_library = pytest.mark.parametrize("make", LIBRARIES.values(), ids=LIBRARIES)


def assert_right(predictions, expected=EXPECTED):
    assert_allclose(predictions, expected, rtol=1e-6, atol=1e-6)


@each_library
def test_columns_are_matched_by_name(make):
    model = MADRRegressor().fit(make(FRAME), Y)
    assert model.feature_names_in_.tolist() == list("abc")
    other = make(FRAME[list("cab")].rename(columns={"a": " A"}).assign(note="text"))
    assert_right(model.predict(other))
    assert_right(np.concatenate(list(model.predict_chunks([other, other]))), np.tile(EXPECTED, 2))
    assert model.score(other, Y) == pytest.approx(model.score(X, Y))
    with pytest.raises(DataError, match="lacks the column 'b'"):
        model.predict(make(FRAME.rename(columns={"b": "z"})))


@each_library
def test_chunks_are_matched_by_name(make):
    chunks = [(make(FRAME[:30]), Y[:30]), (make(FRAME[list("cab")][30:]), Y[30:])]
    assert_array_equal(read(chunks)[0], X)
    online, plain = MADRRegressor(), MADRRegressor()
    for chunk, part in zip(chunks, np.split(X, 2), strict=True):
        online.partial_fit(*chunk)
        plain.partial_fit(part, chunk[1])
    assert_right(online.predict(X), plain.predict(X))
    with pytest.raises(DataError, match="chunk 2 and the first chunk differ in the columns 'd'"):
        read([*chunks, (make(FRAME.assign(d=1)), Y)])


@pytest.mark.parametrize("labels", [[0, 1, 2], [2, 0, 1], [10, 20, 30], ["a", 0, 1.5]], ids=str)
def test_labels_need_not_be_text(labels, tmp_path):
    frame = pd.DataFrame(X, columns=labels)
    MADRRegressor().fit(frame, Y).save(tmp_path / "model")
    model = load_model(tmp_path / "model")
    assert hasattr(model, "feature_names_in_") == (labels != [0, 1, 2])
    for order in ([2, 1, 0], [1, 2, 0]):
        assert_right(model.predict(frame.iloc[:, order]))
        assert_right(model.predict(open_dataset(frame.iloc[:, order])))
    assert_array_equal(read([(frame[:9], Y[:9]), (frame.iloc[9:, ::-1], Y[9:])])[0], X)


def test_rising_numbers_are_positions_beside_other_names():
    named = MADRRegressor().fit(FRAME, Y)
    assert_right(named.predict(pd.DataFrame(X)))
    assert_right(named.predict(pd.DataFrame(X, columns=[1, 2, 3])))
    assert_right(MADRRegressor().fit(pd.DataFrame(X), Y).predict(FRAME))
    assert_right(MADRRegressor().fit(X, Y).predict(pd.DataFrame(X, columns=[2, 0, 1])))
    for labels in ([2, 1, 0], ["c", 0, "a"]):
        with pytest.raises(DataError, match="lacks the column"):
            named.predict(pd.DataFrame(X, columns=labels))


@pytest.mark.parametrize("n_rows", [5, 9000])
@pytest.mark.parametrize("make", [pa.table, pl.from_arrow, lambda t: t.to_pandas(types_mapper=pd.ArrowDtype)])
def test_nulls_of_every_type_are_missing(make, n_rows):
    columns = {"int": 2**60 + 1, "bool": True, "decimal": Decimal("1.5"), "float": 0.25}
    table = pa.table({name: [value] * (n_rows - 1) + [None] for name, value in columns.items()})
    with open_dataset(make(pa.concat_tables([table, table])), missing="drop") as dataset:
        found, _, weights = read_all(dataset)
    assert_array_equal(np.flatnonzero(weights == 0), [n_rows - 1, 2 * n_rows - 1])
    assert_array_equal(found[weights > 0], [[2.0**60, 1, 1.5, 0.25]] * (2 * n_rows - 2))


def test_a_pandas_index_that_became_a_column_is_no_feature():
    for name in (None, "id"):
        table = pa.table(FRAME.set_axis(pd.Index(np.arange(60) ** 2, name=name)))
        assert table.num_columns == 4
        assert_array_equal(read(table, Y)[0], X)
    saved = pl.from_pandas(FRAME.assign(__index_level_0__=W))
    assert_array_equal(read(saved, Y)[0], X)
    model = MADRRegressor().fit(open_dataset(saved, saved.columns, Y))
    assert_right(model.predict(saved), model.predict(np.c_[X, W]))


@each_library
def test_the_remedy_for_a_missing_value_works(make):
    frame = make(FRAME.assign(b=FRAME.b.mask(FRAME.index == 41)))
    with pytest.raises(DataError, match=r"row 41 .*'b'.*open_dataset\(X, target=y, missing=\"drop\"\)"):
        MADRRegressor().fit(open_dataset(frame, target=Y, missing="error"))
    assert MADRRegressor().fit(frame, Y).get_feature_names_out().tolist() == ["a", "b", "b (missing)", "c"]
    model = MADRRegressor(tol=1e-9).fit(open_dataset(frame, target=Y, missing="drop"))
    expected = MADRRegressor(tol=1e-9).fit(np.delete(X, 41, 0), np.delete(Y, 41)).predict(X)
    expected[41] = np.nan
    assert_allclose(model.predict(open_dataset(frame, missing="drop")), expected, atol=0.01)
    with pytest.raises(DataError, match="or leave the row out"):
        model.partial_fit(FRAME.assign(b=np.inf), Y)


@pytest.mark.parametrize(
    "make",
    [list, lambda y: pd.Series(y, dtype=object), lambda y: pd.Series(y, dtype="Float64").to_frame()],
)
@pytest.mark.filterwarnings("ignore:A column-vector")
def test_pandas_na_in_the_target_is_missing(make):
    y = make([*Y[:3], pd.NA, *Y[4:]])
    with pytest.raises(DataError, match=r"row 3 .*target y is NaN.*open_dataset"):
        MADRRegressor().fit(X, y)
    assert_array_equal(read_all(open_dataset(X, target=y, missing="drop"))[2], np.arange(60) != 3)


@pytest.mark.parametrize("library", [name for name in LIBRARIES if name != "records"])
def test_text_columns_are_encoded_or_can_be_dropped(library):
    frame = LIBRARIES[library](FRAME.assign(city="Oslo", day=pd.Timestamp(0)).astype({"city": "string"}))
    model = MADRRegressor().fit(frame, Y)
    assert model.get_feature_names_out().tolist() == ["a", "b", "c", "city=Oslo", "day (trend)"]
    assert_right(model.predict(frame))
    assert_right(MADRRegressor().fit(open_dataset(frame, target=Y, drop=["city", "day"])).predict(frame))


@each_library
def test_open_dataset_gives_columns_their_roles(make):
    frame = make(FRAME.assign(price=Y, w=W, id=1)[["price", "c", "w", "b", "id", "a"]])
    with open_dataset(frame, "a,b,c", "price", "w") as dataset:
        for found, expected in zip(read_all(dataset), (X, Y, W), strict=True):
            assert_array_equal(found, expected)
    with open_dataset(frame, target="price", drop="id,w") as dataset:
        assert dataset.schema.feature_names == ("c", "b", "a")
        model = MADRRegressor().fit(FRAME, Y)
        assert model.score(dataset) == pytest.approx(model.score(X, Y))
    with pytest.raises(DataError, match="no target; give open_dataset a column's name or an array"):
        MADRRegressor().fit(open_dataset(frame))
    with pytest.raises(DataError, match="'a', cannot also be a feature"):
        open_dataset(frame, "a,b", "a")


@pytest.mark.parametrize("layout", [np.array, sp.csr_array])
def test_open_dataset_numbers_the_columns_of_an_array(layout):
    assert_array_equal(read_all(open_dataset(layout(X), [2, 0], Y))[0], X[:, [2, 0]])
    assert_array_equal(read_all(open_dataset(layout(X), drop=0))[0], X[:, 1:])
    with pytest.raises(DataError, match="give its target and weights as arrays"):
        open_dataset(layout(X), target="y")
    with pytest.raises(ParameterError, match="header describes files"):
        open_dataset(layout(X), header=True)


def test_open_dataset_takes_chunks():
    table = FRAME.assign(y=np.where(np.arange(60) == 50, np.nan, Y))
    found, y, weights = read_all(
        open_dataset(iter([table[:9], table.iloc[9:, ::-1]]), target="y", missing="drop")
    )
    assert_array_equal(weights, np.arange(60) != 50)
    assert_array_equal(np.c_[found, y][weights > 0], table.dropna())


def test_files_take_an_array_as_their_target(tmp_path):
    paths = [write(tmp_path / "a.h5", X=X[:20]), write(tmp_path / "b.h5", X=X[20:])]
    for given in (paths, iter(paths), pd.Series(paths)):
        with open_dataset(given, target=Y, weights=pd.Series(W)) as dataset:
            for found, expected in zip(read_all(dataset), (X, Y, W), strict=True):
                assert_array_equal(found, expected)
            assert_right(MADRRegressor().fit(X, Y).predict(dataset))
    with pytest.raises(DataError, match=r"60 rows, but the shape of the target is \(59,\)"):
        open_dataset(paths, target=Y[1:])
    FRAME.to_csv(path := tmp_path / "table.csv", index=False)
    with pytest.raises(DataError, match="gives its own target.*load its features as a frame"):
        open_dataset(path, target=Y)
    assert_right(MADRRegressor().fit(open_dataset(pd.read_csv(path), target=Y)).predict(X))


def test_the_column_coordinate_of_an_xarray_is_matched_by_name():
    xarray = pytest.importorskip("xarray")
    labelled = xarray.DataArray(FRAME, dims=("row", "band"))
    model = MADRRegressor().fit(labelled, Y)
    assert model.feature_names_in_.tolist() == list("abc")
    for other in (labelled.sel(band=list("cab")), FRAME[list("bca")], xarray.DataArray(X), X):
        assert_right(model.predict(other))


@pytest.mark.parametrize("columns", [["a"], ["a", "b"]])
def test_codes_for_gaps_apply_to_a_target_that_is_given_as_an_array(columns):
    frame = pd.DataFrame({"a": np.arange(60.0), "b": ["u", "v"] * 30})[columns]
    y = np.where(np.arange(60) % 3, 2 * frame.a, -999)
    model = MADRRegressor(C=1).fit(open_dataset(frame, target=y, missing_values=-999))
    assert model.n_skipped_ == 20 and model.score(frame, y) > 0.99


def test_codes_for_gaps_apply_to_the_weights_in_a_matrix_file(tmp_path):
    np.savez(tmp_path / "d.npz", X=np.eye(4), y=np.ones(4), sample_weight=[1, 999, 1, 1])
    with open_dataset(tmp_path / "d.npz", missing_values=999, missing="drop") as dataset:
        assert next(dataset.chunks()).weights.tolist() == [1, 0, 1, 1]


def test_labels_that_floats_would_merge_are_refused_in_a_matrix_and_kept_in_a_frame():
    rows = np.c_[np.arange(40), 2**60 + np.arange(40) % 2]
    with pytest.raises(DataError, match="row 0 .*column 1: .*may merge"):
        open_dataset(rows, categorical=1)
    assert open_dataset(pd.DataFrame(rows), categorical=1).n_features == 3

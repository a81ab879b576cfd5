"""One table gives one encoder and one model, wherever it lives."""

from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from pyarrow import dataset, feather, parquet

from madr_stream import open_dataset
from madr_stream.errors import DataError

from ..table_helpers import features, fitted, shops

FRAME = shops().sort_values("region", kind="stable", ignore_index=True)
TABLE = pa.Table.from_pandas(FRAME)
CSV = FRAME.to_csv(index=False)


def written(name, write):
    write(name)
    return name


def zstd(name):
    with pa.CompressedOutputStream(name, "zstd") as file:
        file.write(CSV.encode())


def stream(name):
    with pa.ipc.new_stream(name, TABLE.schema) as writer:
        writer.write_table(TABLE, 250)


def folder(name):
    """As Spark leaves one."""
    FRAME.to_parquet(name, partition_cols=["region"], index=False)
    parquet.write_table(TABLE.drop_columns("region")[:0], f"{name}/region=north/empty.parquet")
    for marker in ("_SUCCESS", "region=north/.part.crc", "_temporary/0/part.parquet", "region=south/nothing"):
        Path(name, marker).parent.mkdir(parents=True, exist_ok=True)
        Path(name, marker).write_bytes(b"\0" * ("nothing" not in marker))
    return name


def text_parts(name):
    Path(name).mkdir()
    for k, (start, stop) in enumerate([(0, 0), (0, 250), (250, 600)]):
        FRAME[start:stop][FRAME.columns[:: 1 - 2 * (k == 2)]].to_csv(f"{name}/{k}.csv.gz", index=False)


HOMES = {
    "csv": lambda: written("t.csv", lambda name: FRAME.to_csv(name)),
    "european": lambda: written("t.csv", lambda name: FRAME.to_csv(name, sep=";", decimal=",", index=False)),
    "zstd": lambda: written("t.csv.zst", zstd),
    "parquet": lambda: written("t.parquet", lambda name: FRAME.to_parquet(name, row_group_size=250)),
    "feather": lambda: written("t.feather", lambda name: feather.write_feather(TABLE, name, chunksize=250)),
    "arrow stream": lambda: written("t.arrow", stream),
    "folder": lambda: folder("t"),
    "pattern": lambda: folder("t") + "/**/*.parquet",
    "text folder": lambda: written("t", text_parts),
    "categoricals": lambda: FRAME.astype({"city": "category", "region": "string", "staff": "Int8"}),
    "arrow": lambda: TABLE,
    "polars": lambda: pl.from_arrow(TABLE).with_columns(pl.col("city").cast(pl.Categorical)),
    "lazy": lambda: pl.from_arrow(TABLE).lazy(),
    "data set": lambda: dataset.dataset(TABLE),
    "reader": lambda: TABLE.to_reader(250),
    "chunks": lambda: [FRAME[:1], FRAME[1:400], FRAME[400:]],
}


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def expected():
    model = fitted(FRAME)
    return features(FRAME, target="sales"), model, model.predict(FRAME)


@pytest.mark.parametrize("home", HOMES)
def test_the_same_features_and_predictions(home, expected):
    table, model, predictions = expected
    source = HOMES[home]()
    pd.testing.assert_frame_equal(features(source, target="sales"), table, check_like=True)
    assert_allclose(model.predict(HOMES[home]() if home == "reader" else source), predictions, rtol=1e-12)


def test_a_duckdb_relation(expected):
    _, model, predictions = expected
    relation = duckdb.connect().from_arrow(TABLE)
    assert_allclose(model.predict(relation), predictions, rtol=1e-12)
    assert fitted(relation).score(FRAME, FRAME.sales) > 0.9


def test_a_part_may_have_only_gaps_or_only_numbers():
    pd.DataFrame({"x": [np.nan] * 2, "c": [7, 8], "y": 1.0}).to_parquet("a.parquet")
    pd.DataFrame({"x": ["a", "a"], "c": "b", "y": 2.0}).loc[[0, 1, 1]].to_csv("b.csv", index=False)
    found = features(["a.parquet", "b.csv"])
    assert found.sum().to_dict() == {"x (missing)": 2, "x=a": 3, "c=7": 1, "c=8": 1, "c=b": 3}


def test_folders_that_cannot_be_read():
    Path("none").mkdir()
    with pytest.raises(DataError, match="none holds no data files"):
        open_dataset("none")
    Path(folder("t"), "README.md").write_text("Shops")
    with pytest.warns(UserWarning, match="left out 't/README.md'"):
        open_dataset("t").close()
    Path("t/_delta_log").mkdir()
    for path in ("t", "t/*/*.parquet"):
        with pytest.raises(DataError, match="Delta Lake"):
            open_dataset(path)


def test_an_array_is_paired_only_with_a_query_that_keeps_its_order():
    table = pa.table({"JOIN": np.arange(50.0), "k": np.arange(50) % 5, "y": np.arange(50.0) * 2})
    lazy, relation, y = pl.from_arrow(table).lazy(), duckdb.from_arrow(table), table["y"].to_numpy()
    kept = [lazy.filter(pl.col("k") >= 0), relation.filter("k >= 0")]
    kept += [lazy.unique("y", maintain_order=True), lazy.sort("y", maintain_order=True)]
    kept += [lazy.select(pl.all().sort_by("y", maintain_order=True))]
    kept += [lazy.with_columns(pl.col("k").sort_by("y").cum_sum().over("k"))]
    for query in kept:
        with open_dataset(query, features="JOIN", target=y) as dataset:
            assert next(dataset.chunks()).values[:, 0].tolist() == (y / 2).tolist()
    others = [lazy.sort("k"), lazy.unique("y"), lazy.group_by("y").max(), lazy.join(lazy.select("y"), "y")]
    others += [
        lazy.select(pl.struct(pl.all()).shuffle()).unnest("JOIN"),
        lazy.select(pl.struct(pl.all()).sample(fraction=1.0, shuffle=True)).unnest("JOIN"),
        lazy.select(pl.all().sort_by("k")),
        lazy.with_columns(pl.all().sort_by("k")),
        lazy.select(pl.all().top_k_by("k", 50)),
        lazy.select(pl.struct(pl.all()).unique()).unnest("JOIN"),
        relation.filter("random() < 0.999"),
        relation.order("k"),
        relation.distinct(),
        relation.join(relation.select("y").set_alias("b"), "y"),
    ]
    for query in others:
        with pytest.raises(DataError, match="X and y cannot be paired"):
            open_dataset(query, features="JOIN", target=y)
        with pytest.raises(DataError, match="X and sample_weight cannot be paired"):
            open_dataset(query, target="y", weights=y)
        with open_dataset(query, features="JOIN", target="y") as dataset:
            chunk = next(dataset.chunks())
            assert chunk.y.tolist() == (2 * chunk.values[:, 0]).tolist()

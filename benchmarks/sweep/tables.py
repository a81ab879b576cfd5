"""Raw tables as whole processes: each format, each kind of model, `update`, and models as SQL."""

import sys

import duckdb
import numpy as np
import pandas as pd

from madr_stream import load_model

from .. import workloads
from ..harness import MADR_STREAM, command, duration, header, row, versus
from ..real_data import rmse
from . import measured

USUAL = [sys.executable, "-m", "benchmarks.usual_tables"]
SIZES = 2_000, 250_000
FORMATS = "csv", "csv.gz", "tsv", "feather", "parquet"


def process(*words):
    return command(*words, patience=0.6)[0]


def run(scratch, real=None):
    for n_rows in SIZES:
        frame = workloads.orders(n_rows, seed=61)
        paths = [workloads.write_table(scratch / f"orders.{suffix}", frame) for suffix in FORMATS]
        beside_lightgbm(scratch, f"{n_rows:,} orders", paths)
        updates(scratch, frame)
        queries(scratch, frame)


def beside_lightgbm(scratch, name, paths):
    """Leaves a model of each kind."""
    header(name, "kernel", "`train`", "LightGBM", "ratio", "`predict`", "LightGBM", "ratio")
    output, peer_model = scratch / "out.csv", scratch / "peer.txt"
    for path in paths:
        peer_train = process(*USUAL, "train", path, peer_model)
        peer_predict = process(*USUAL, "predict", path, peer_model, output)
        for kind in ("linear", "spline", "matern", "auto") if path == paths[-1] else ("linear",):
            model = scratch / f"{kind}.madr"
            train = process(*MADR_STREAM, "train", path, "--kernel", kind, "-o", model)
            predict = process(*MADR_STREAM, "predict", model, path, "-o", output)
            row(path.name, kind, *versus(train, peer_train), *versus(predict, peer_predict))
    tune = process(*MADR_STREAM, "tune", path, "-o", scratch / "tuned.madr")
    row(path.name, "linear, by `tune`", *versus(tune, peer_train), "", "", "")


def updates(scratch, frame):
    header("a tenth more rows", "`update`", "`train` on all", "ratio", "RMSE over that one's")
    new, held = workloads.orders(len(frame) // 10, seed=62), workloads.orders(20_000, seed=63)
    new_path = workloads.write_table(scratch / "new.parquet", new)
    whole = workloads.write_table(scratch / "whole.parquet", pd.concat([frame, new], ignore_index=True))
    models = scratch / "updated.madr", scratch / "whole.madr"
    for kind in "linear", "spline", "matern":
        update = process(*MADR_STREAM, "update", scratch / f"{kind}.madr", new_path, "-o", models[0])
        train = process(*MADR_STREAM, "train", whole, "--kernel", kind, "-o", models[1])
        errors = [rmse(load_model(each).predict(held), held.y) for each in models]
        row(kind, *versus(update, train), f"{errors[0] / errors[1]:.3f}")


def queries(scratch, frame):
    """A query returns rows in any order, so each carries its number."""
    path = workloads.write_table(scratch / "numbered.parquet", frame.assign(number=np.arange(len(frame))))
    header("SQL", "`export`", "the query in DuckDB", "our `predict`", "ratio", "largest difference")
    with duckdb.connect() as database:
        database.execute("SET enable_progress_bar = false")
        database.read_parquet(str(path)).create("data")
        for kind in "linear", "spline":
            model_path, query = scratch / f"{kind}.madr", scratch / "model.sql"
            export, model = (
                process(*MADR_STREAM, "export", model_path, "--keep", "number", "-o", query),
                load_model(model_path),
            )
            time, found = measured(lambda query=query: database.execute(query.read_text()).fetchnumpy())
            direct, expected = measured(lambda model=model: model.predict(frame))
            difference = np.abs(found["prediction"] - expected[found["number"]]).max()
            row(kind, duration(export), *versus(time, direct), f"{difference:.0e}")

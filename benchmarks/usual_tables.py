"""What one would otherwise write for a raw table whose target is `y`, with PyArrow and LightGBM.

As a program: python -m benchmarks.usual_tables train DATA MODEL, or predict DATA MODEL OUTPUT
"""

import sys
from pathlib import Path

import lightgbm
import pyarrow as pa
from pyarrow import csv, feather, parquet


def load(path):
    if reader := {".parquet": parquet.read_table, ".feather": feather.read_table}.get(path.suffix):
        table = reader(path)
    else:
        table = csv.read_csv(
            path, parse_options=csv.ParseOptions(delimiter="\t" if path.suffix == ".tsv" else ",")
        )
    return table.to_pandas(strings_to_categorical=True)


def features(frame):
    """A time becomes a number, and the parts of the calendar."""
    X = frame.drop(columns="y")
    for name in X.select_dtypes("datetime"):
        times = X.pop(name).astype("M8[s]")
        X[name], X[f"{name}_weekday"] = times.astype("int64"), times.dt.dayofweek
        X[f"{name}_day"], X[f"{name}_hour"] = times.dt.dayofyear, times.dt.hour
    return X


def fit(frame):
    return lightgbm.train({"verbose": -1}, lightgbm.Dataset(features(frame), frame["y"]))


def main(job, data, model, output=None):
    if job == "train":
        fit(load(data)).save_model(model)
    else:
        predicted = lightgbm.Booster(model_file=model).predict(features(load(data)))
        csv.write_csv(pa.table({"prediction": predicted}), output)


if __name__ == "__main__":
    main(sys.argv[1], *map(Path, sys.argv[2:]))

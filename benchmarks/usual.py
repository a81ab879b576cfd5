"""What one would otherwise write, with h5py, PyArrow and scikit-learn. Each job imports only what it uses.

As a program it stands in for a command: python -m benchmarks.usual "COMMAND OPTIONS" DATA MODEL OUTPUT
"""

import pickle
import sys
from pathlib import Path

import numpy as np

SETTINGS = 30  # as many as `tune` tries on dense rows


def load(path):
    if path.suffix == ".h5":
        import h5py

        with h5py.File(path) as file:
            return file["X"][:], file["y"][:]
    if path.suffix == ".zarr":
        import zarr

        root = zarr.open_group(path, mode="r")
        return root["X"][:], root["y"][:]
    from pyarrow import csv, parquet  # several times as fast as pandas' own reader

    table = parquet.read_table(path) if path.suffix == ".parquet" else csv.read_csv(path)
    *columns, y = (column.to_numpy() for column in table.columns)
    return np.array(columns).T, y


def conformal(X, y):
    """A model of the first 90% of the rows, and the error that 90% of the others stay within."""
    from . import peers

    cut = len(y) * 9 // 10
    model = peers.sgd(X[:cut], y[:cut])
    return model, np.quantile(np.abs(model.predict(X[cut:]) - y[cut:]), 0.9)


def bounds(model, reach, X):
    predicted = model.predict(X)
    return np.array([predicted, predicted - reach, predicted + reach])


def scores(model, X, y):
    from sklearn import metrics

    predicted = model.predict(X)
    kinds = "root_mean_squared_error", "mean_absolute_error", "mean_absolute_percentage_error", "r2_score"
    return [getattr(metrics, kind)(y, predicted) for kind in kinds]


def train(line, X, y):
    from . import peers

    if "--coverage" in line:
        return conformal(X, y)
    if "--kernel" in line:
        return peers.nystroem_ridge(X, y, 0, n_components=int(line.split()[-1])), 0
    return peers.grid_search(X, y, SETTINGS).best_estimator_ if line == "tune" else peers.sgd(X, y), 0


def main(line, data, model_path, output):
    X, y = load(data)
    if line == "convert":
        import h5py

        with h5py.File(output, "w") as file:
            file["X"], file["y"] = X, y
    elif line.startswith(("train", "tune")):
        model_path.write_bytes(pickle.dumps(train(line, X, y)))
    elif line == "evaluate":
        print(scores(pickle.loads(model_path.read_bytes())[0], X, y))
    else:
        from pyarrow import csv, table

        model, reach = pickle.loads(model_path.read_bytes())
        columns = list(bounds(model, reach, X)) if "--interval" in line else [model.predict(X)]
        csv.write_csv(table(columns, ["prediction", "lower", "upper"][: len(columns)]), output)


if __name__ == "__main__":
    main(sys.argv[1], *map(Path, sys.argv[2:]))

"""Synthetic workloads, and writers for them.

Real data is harder than these: see real_data.py. Vary the seed and the shape as well.
"""

import h5py
import numpy as np
import scipy.sparse as sp


def tall(n_rows=3_600_000, n_features=100, seed=27):
    """Dense float32, correlated columns, heavy-tailed and input-dependent noise."""
    rng = np.random.default_rng(seed)
    rotation, _ = np.linalg.qr(rng.normal(size=(n_features, n_features)))
    mixing = rotation * np.arange(1, n_features + 1) ** -0.75
    mixing = (mixing / np.linalg.norm(mixing, axis=1, keepdims=True)).T.astype("f4")
    truth = rng.normal(size=n_features)
    truth /= np.linalg.norm(mixing @ truth)
    X, y = np.empty((n_rows, n_features), "f4"), np.empty(n_rows)
    for start in range(0, n_rows, 200_000):
        count = min(200_000, n_rows - start)
        size = np.exp(0.3 * rng.standard_normal((count, 1), dtype="f4") - 0.09)
        block = size * rng.standard_normal((count, n_features), dtype="f4") @ mixing
        noise = rng.standard_t(4, count) + 0.5 * (rng.exponential(size=count) - 1)
        X[start : start + count] = block
        y[start : start + count] = 0.7 * block @ truth + (0.3 + 0.2 * np.abs(block[:, 0])) * noise
    return X, y


def wide(n_rows=450_000, n_features=450_000, draws_per_row=55, seed=27):
    """Sparse float32 like tf-idf text: Zipf-distributed columns, rows of unit length."""
    rng = np.random.default_rng(seed)
    total = n_rows * draws_per_row
    rank = (np.exp(rng.random(total) * np.log(n_features)) - 1).astype("i4")
    columns = rng.permutation(n_features).astype("i4")[rank]
    values = (np.log(2.0 + rank) * (0.5 + rng.random(total))).astype("f4")
    X = sp.csr_matrix((values, columns, np.arange(0, total + 1, draws_per_row)), (n_rows, n_features))
    X.sum_duplicates()
    X.data /= np.repeat(np.sqrt(np.add.reduceat(X.data**2, X.indptr[:-1])), np.diff(X.indptr))
    signal = X @ (rng.normal(size=n_features) * (rng.random(n_features) < 0.3))
    return X, 0.8 * (signal - signal.mean()) / signal.std() + 0.4 * rng.standard_t(4, n_rows)


def curved(n_rows=500_000, n_features=16, seed=27):
    """Friedman's first function with heavy-tailed noise, standardised: work for a kernel."""
    rng = np.random.default_rng(seed)
    X = rng.random((n_rows, n_features), dtype="f4")
    y = 10 * np.sin(np.pi * X[:, 0] * X[:, 1]) + 20 * (X[:, 2] - 0.5) ** 2 + 10 * X[:, 3] + 5 * X[:, 4]
    y = y + rng.standard_t(4, n_rows)
    return (X - np.float32(0.5)) * np.float32(12**0.5), (y - y.mean()) / y.std()


def orders(n_rows, seed=0):
    """A raw table of sales, with text, times, gaps, curves and a pair. All seeds share the effects."""
    import pandas as pd

    world, rng = np.random.default_rng(2027), np.random.default_rng(seed)
    table, y = {}, rng.standard_t(5, n_rows)
    for name, count in ("channel", 4), ("store", 120), ("product", 3000):
        codes = (count * rng.random(n_rows) ** 2).astype(int)
        table[name] = pd.Categorical.from_codes(codes, [f"{name} {code}" for code in range(count)])
        y += 0.7 * world.normal(size=count)[codes]
    days, price, discount = 730 * rng.random(n_rows), rng.lognormal(3, 0.8, n_rows), rng.beta(1, 4, n_rows)
    weather, items = rng.normal(14, 9, n_rows), rng.poisson(2, n_rows) + 1
    y += np.sin(2 * np.pi * days / 365) + 0.5 * (days % 7 >= 5) - np.log(price) + np.sqrt(items)
    y += 2 * discount * table["channel"].codes - ((weather - 18) / 12) ** 2
    weather[rng.random(n_rows) < 0.07] = np.nan
    table["placed"] = np.datetime64("2023-01-02") + (86_400 * days).astype("m8[s]")
    numbers = {"price": price, "discount": discount, "weather": weather, "items": items, "y": y}
    return pd.DataFrame(table | {name: values.round(2) for name, values in numbers.items()})


def frame(X):
    import pandas as pd

    return pd.DataFrame({f"x{j}": column for j, column in enumerate(X.T)})


def write(path, X, y):
    """In the format that the suffix names. Returns the path."""
    writer = {".h5": write_hdf5, ".svm": write_libsvm, ".zarr": write_zarr}.get(path.suffix)
    if writer is None:
        return write_table(path, frame(X).assign(y=y))
    writer(path, X, y)
    return path


def write_table(path, table):
    """A data frame as Parquet, Feather, TSV or CSV, which may be compressed. Returns the path."""
    import pyarrow as pa
    from pyarrow import csv, feather, parquet

    table = pa.table(table)
    plain = [
        each.with_type(pa.string()) if pa.types.is_dictionary(each.type) else each for each in table.schema
    ]
    table = table.cast(pa.schema(plain))
    if writer := {".parquet": parquet.write_table, ".feather": feather.write_feather}.get(path.suffix):
        writer(table, path)
    else:
        with pa.output_stream(path) as file:
            csv.write_csv(table, file, csv.WriteOptions(delimiter="\t" if path.suffix == ".tsv" else ","))
    return path


def write_zarr(path, X, y):
    import zarr

    root = zarr.open_group(path, mode="w")
    root.create_array("X", data=X)
    root.create_array("y", data=y)


def write_hdf5(path, X, y, **dataset_options):
    with h5py.File(path, "w") as file:
        file["y"] = y
        if not sp.issparse(X):
            file.create_dataset("X", data=X, **dataset_options)
            return
        group = file.create_group("X")
        group.attrs.update({"encoding-type": "csr_matrix", "shape": X.shape})
        for name in ("data", "indices", "indptr"):
            group.create_dataset(name, data=getattr(X, name), **dataset_options)


def write_libsvm(path, X, y, digits=6):
    X = sp.csr_matrix(X)
    with open(path, "w") as file:
        for target, start, stop in zip(y.tolist(), X.indptr[:-1], X.indptr[1:], strict=False):
            pairs = zip(X.indices[start:stop].tolist(), X.data[start:stop].tolist(), strict=False)
            file.write(
                f"{target:.{digits}g} " + " ".join([f"{j + 1}:{v:.{digits}g}" for j, v in pairs]) + "\n"
            )

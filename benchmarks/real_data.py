"""Real data sets from a folder that the user gives, and what the studies of them share.

A set is NAME.csv.gz (a header, and the target last) or NAME.svm.gz (LIBSVM text), at any depth.
"""

import argparse
import gzip
from functools import cache
from pathlib import Path

import numpy as np
from sklearn.datasets import load_svmlight_file

LARGE_ROWS = 22_000  # above the largest set of the nu-MADR paper


def find(folder):
    """Each set's path, by name."""
    paths = [path for suffix in ("csv", "svm") for path in Path(folder).rglob(f"*.{suffix}.gz")]
    if not paths:
        raise SystemExit(f"{folder} holds no .csv.gz or .svm.gz file")
    return dict(sorted((path.name.rsplit(".", 2)[0], path) for path in paths))


@cache
def load(path):
    if path.name.endswith(".svm.gz"):
        return load_svmlight_file(path)
    table = np.loadtxt(path, delimiter=",", skiprows=1)
    return np.ascontiguousarray(table[:, :-1]), table[:, -1].copy()


def sets(folder, names=None):
    """(name, X, y) of every set, or of those among `names` that the folder has."""
    paths = find(folder)
    for name in names or paths:
        if name in paths:
            yield name, *load(paths[name])


def large_sets(folder):
    return (each for each in sets(folder) if len(each[2]) >= LARGE_ROWS)


def unpacked(path, folder):
    copy = folder / path.stem
    copy.write_bytes(gzip.decompress(path.read_bytes()))
    return copy


def standardised(X, y):
    """As scikit-learn's solvers need them. Sparse columns stay as they are, with 32-bit indices."""
    if isinstance(X, np.ndarray):
        X = (X - X.mean(axis=0)) / np.where(np.ptp(X, axis=0) > 0, X.std(axis=0), 1)
    else:
        X = type(X)((X.data, X.indices.astype(np.int32), X.indptr.astype(np.int32)), X.shape)
    return X, (y - y.mean()) / y.std()


def split(X, y, seed=0, held=0.2):
    """(X, y) to train on and (X, y) to score, chosen at random and left in the file's order."""
    is_held = np.random.default_rng(seed).permutation(len(y)) < held * len(y)
    return (X[~is_held], y[~is_held]), (X[is_held], y[is_held])


def by_target(X, y):
    order = np.argsort(y, kind="stable")
    return X[order], y[order]


def rmse(predicted, y):
    return float(np.sqrt(np.mean((predicted - y) ** 2)))


def main(studies, description):
    """Run the studies that the command line names, or all of them."""
    by_name = {study.__name__: study for study in studies}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", help="where the .csv.gz and .svm.gz files are")
    parser.add_argument("--only", nargs="+", choices=by_name, default=by_name)
    arguments = parser.parse_args()
    for name in arguments.only:
        by_name[name](arguments.folder)

"""Running commands in this process, and small files to run them on."""

import json

import h5py
import numpy as np
import pytest

from madr_stream.cli import main

NAMES = ["age", "height", "rooms"]


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command beside data.h5 and data.csv, checks its exit code, and gives what it printed."""
    monkeypatch.chdir(tmp_path)
    X, y = rows()
    with h5py.File("data.h5", "w") as file:
        file["X"], file["y"] = X, y
    write_csv("data.csv", X, y)

    def run(command, *more, code=0):
        words = [*command.split(), *more]
        found, printed = main(words), capsys.readouterr()
        assert found == code, printed.err
        return json.loads(printed.out) if "--json" in words and not code else printed

    return run


def rows(n_rows=300):
    random = np.random.default_rng(0)
    X = random.normal(size=(n_rows, 3))
    return X, X @ [1.0, -5.0, 2.0] + 7 + 0.3 * random.normal(size=n_rows)


def write_csv(path, X, y, names=(*NAMES, "price")):
    np.savetxt(path, np.c_[X, y], "%.17g", ",", header=",".join(names), comments="", encoding="utf-8")


def write_libsvm(path, X, y, first=1):
    with open(path, "w") as file:
        for row, target in zip(X.tolist(), y.tolist(), strict=True):
            print(target, *(f"{j}:{value!r}" for j, value in enumerate(row, first) if value), file=file)

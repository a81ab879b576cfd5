"""How often the default fit reads a file.

`python -m benchmarks.reads FILE` writes a file larger than the machine's memory there, times a fit of it
beside `dd`, and deletes it.
"""

import os
import resource
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

from madr_stream import MADRRegressor
from madr_stream.data import Dataset

from . import workloads
from .harness import MADR_STREAM, command, duration, evict, header, row, timed
from .memory import write_repeated
from .real_data import by_target, large_sets

TILED_ROWS = 20_000_000


def run(scratch, real=None):
    header("file", "`memory`", "reads", "passes", "gap")
    path = scratch / "reads.h5"

    def measure(name, X, y, memories=("1GB",)):
        workloads.write_hdf5(path, X, y)
        for memory in memories:
            model = MADRRegressor(memory=memory, random_state=0)
            reads = count(partial(model.fit, path)) / len(y)
            row(name, memory, f"{reads:.2f}", model.n_passes_, f"{model.duality_gap_:.0e}")

    X, y = workloads.tall()
    measure("`tall`", X, y, ("1GB", "32MB"))
    measure("`tall`, sorted by target", *by_target(X, y), ("1GB", "32MB"))
    for name, X, y in large_sets(real):
        if isinstance(X, np.ndarray):
            measure(f"{name}, tiled", *tiled(X, y))
            measure("… with noise on indicators too", *tiled(X, y, on_zeros=True))


def count(work):
    """The rows that `work()` reads."""
    counts, read = [], Dataset.read

    def counted(dataset, span):
        counts.append(span.stop - span.start)
        return read(dataset, span)

    with mock.patch.object(Dataset, "read", counted):
        work()
    return sum(counts)


def tiled(X, y, on_zeros=False):
    """Copies in order, with noise of 1% of each value, or `on_zeros` of each column's deviation."""
    rng, (n, d) = np.random.default_rng(0), X.shape
    table, noise = np.column_stack([X, y]).astype("f4"), rng.standard_normal((4 * n, d + 1), dtype="f4")
    sizes = 0.01 * (table.std(axis=0) if on_zeros else table)
    copies = np.empty((TILED_ROWS // n, n, d + 1), "f4")
    for copy, start in zip(copies, rng.integers(3 * n, size=len(copies)), strict=True):
        np.add(table, sizes * noise[start : start + n], out=copy)
    copies = copies.reshape(-1, d + 1)
    return copies[:, :-1], copies[:, -1].astype(float)


def beyond_memory(path):
    X, y = workloads.tall(1_000_000)
    size = 1.3 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    try:
        write_repeated(path, X, y, times=round(size / X.nbytes))
        compare_with_dd(path)
    finally:
        path.unlink(missing_ok=True)


def compare_with_dd(path):
    header("file", "`dd`", "`train`", "ratio", "read from the disk", "peak")
    size, model = path.stat().st_size, path.with_suffix(".madr")
    evict(path)
    once, _ = timed(
        partial(subprocess.run, ["dd", f"if={path}", "of=/dev/null", "bs=16M", "status=none"], check=True)
    )
    evict(path)
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock
    ours, peak = command(*MADR_STREAM, "train", path, "-o", model, repeats=1)
    read = 512 * (resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock - before)
    model.unlink()
    cells = (
        duration(once),
        duration(ours),
        f"{ours / once:.2f}× as long",
        f"{read / size:.2f}×",
        f"{peak:.0f} MB",
    )
    row(f"`tall`, {size / 1e9:.0f} GB", *cells)


if __name__ == "__main__":
    beyond_memory(Path(sys.argv[1]))

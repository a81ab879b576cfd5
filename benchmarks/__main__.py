"""Run the benchmarks, and print Markdown tables. Nothing else should run meanwhile."""

import argparse
import os
import platform
import tempfile
from importlib import import_module
from pathlib import Path

import scipy.linalg  # noqa: F401 (loads the BLAS libraries)
from threadpoolctl import threadpool_info

SWEEP = tuple(
    f"sweep.{name}" for name in ("shapes", "inputs", "features", "commands", "kernels", "tables", "matrices")
)
PARTS = (
    "headline",
    "serial",
    "memory",
    "scaling",
    "reads",
    *SWEEP,
    "tables",
    "kinds",
    "stores",
    "sparse",
    "streaming",
    "tuning",
    "targets",
    "cluster",
)

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--only", nargs="+", choices=(*PARTS, "sweep"), default=PARTS)
parser.add_argument("--real", type=Path, help="a folder of further real sets, as real_data.py describes")

if __name__ == "__main__":
    arguments = parser.parse_args()
    kernels = sorted({f"{each['internal_api']} {each.get('architecture', '')}" for each in threadpool_info()})
    print(
        platform.machine(),
        f"{os.cpu_count()} cores",
        f"Python {platform.python_version()}",
        *kernels,
        sep=", ",
    )
    for part in [part for name in arguments.only for part in (SWEEP if name == "sweep" else [name])]:
        with tempfile.TemporaryDirectory() as scratch:
            import_module(f"benchmarks.{part}").run(Path(scratch), arguments.real)

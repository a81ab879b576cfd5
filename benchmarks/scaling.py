"""Every command on a file and on one ten times as long, which is several times `memory`.

The time may grow 11 times, and the peak resident size may exceed `memory` by 150 MB.
"""

from . import workloads
from .harness import MADR_STREAM, duration, header, row, usage

MEMORY_MB, MOST_GROWTH, MOST_OVERHEAD_MB = 64, 11, 150
# A line that reads MODEL gets that of the last `train`.
USES = ["predict MODEL DATA -o PREDICTIONS", "evaluate MODEL DATA", "update MODEL DATA -o NEW"]
LINEAR = ["info DATA", "train DATA -o MODEL", *USES, "tune DATA -o NEW --grid nu=0.3,0.6 --cv 3"]
CONVERT = "convert DATA -o CONVERTED"  # for numbers only
CURVED = [
    "train DATA -o MODEL --kernel spline",
    *USES,
    "train DATA -o MODEL --kernel rbf --n-components 200",
    USES[0],
    "train DATA -o MODEL --kernel auto --n-components 200",
]


def dense(scratch, n_rows):
    return workloads.write(scratch / f"{n_rows}.h5", *workloads.curved(n_rows, 24, seed=41))


def table(scratch, n_rows):
    return workloads.write_table(scratch / f"{n_rows}.csv", workloads.orders(n_rows, seed=42))


def sparse(scratch, n_rows):
    return workloads.write(scratch / f"{n_rows}.h5", *workloads.wide(n_rows, 30_000, 40, seed=43))


CASES = [
    (dense, 2_500_000, [CONVERT, *LINEAR, *CURVED]),
    (table, 2_500_000, [f"{CONVERT} --features price,discount,items", *LINEAR, *CURVED]),
    (sparse, 800_000, [CONVERT, *LINEAR]),
]


def run(scratch, real=None):
    for write, n_rows, lines in CASES:
        paths = write(scratch, n_rows // 10), write(scratch, n_rows)
        name = f"{write.__name__}, {paths[1].stat().st_size / 1e6:.0f} MB, `--memory {MEMORY_MB}MB`"
        sizes = f"{n_rows // 10:,} rows", f"{n_rows:,} rows"
        header(name, *sizes, "growth", "processor seconds", "peaks, MB", "misses")
        for line in lines:
            compare(line, paths)


def compare(line, paths):
    (short, short_work, short_peak), (long, work, peak) = (usage(*words(line, path)) for path in paths)
    misses = {
        "time": long > MOST_GROWTH * short,
        "memory": max(short_peak, peak) > MEMORY_MB + MOST_OVERHEAD_MB,
    }
    row(
        f"`{' '.join(word for word in line.split() if not word.isupper() and word != '-o')}`",
        *map(duration, (short, long)),
        f"{long / short:.1f}×",
        f"{short_work:.1f}, {work:.1f}",
        f"{short_peak:.0f}, {peak:.0f}",
        ", ".join(name for name, missed in misses.items() if missed),
    )


def words(line, path):
    suffixes = {"MODEL": ".madr", "NEW": ".new.madr", "PREDICTIONS": ".npy", "CONVERTED": ".converted.h5"}
    files = {"DATA": path} | {word: path.with_suffix(suffix) for word, suffix in suffixes.items()}
    return [*MADR_STREAM, *(files.get(word, word) for word in line.split()), "--memory", f"{MEMORY_MB}MB"]

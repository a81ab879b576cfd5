"""Timing, peak memory and Markdown tables for the benchmarks."""

import math
import os
import statistics
import subprocess
import sys
import time

MADR_STREAM = [sys.executable, "-m", "madr_stream"]

# A small process starts the command, because a child's peak size begins at that of its parent.
_MEASURE = """
import os, subprocess, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
sys.exit(os.waitstatus_to_exitcode(status))
"""


def timed(work):
    """The seconds that `work()` takes, and its result."""
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def seconds(work, repeats=5, patience=3.0, before=lambda: None):
    """The median time of `work()`, repeated until `patience` seconds have gone. `before()` is not timed."""
    times = []
    while len(times) < repeats and sum(times) < patience:
        before()
        times.append(timed(work)[0])
    return statistics.median_low(times)


def usage(*words):
    """The seconds, the processor seconds and the peak resident MB of a whole process."""
    line = [sys.executable, "-S", "-c", _MEASURE, *map(str, words)]
    return tuple(map(float, subprocess.run(line, check=True, stdout=subprocess.PIPE).stdout.split()))


def command(*words, repeats=3, patience=math.inf):
    """The median seconds and the peak resident MB of a whole process."""
    times, peaks = [], []
    while len(times) < repeats and sum(times) < patience:
        elapsed, _, peak = usage(*words)
        times.append(elapsed)
        peaks.append(peak)
    return statistics.median_low(times), max(peaks)


def evict(path):
    """Drop a file from the page cache."""
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def header(*names):
    print()
    row(*names)
    row(*["---"] * len(names))


def row(*cells):
    texts = (f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(texts), "|", flush=True)


def duration(value):
    if value >= 0.9995:
        return f"{value:.2f} s" if value < 10 else f"{value:.1f} s"
    return f"{value * 1e3:.3g} ms" if value >= 0.9995e-3 else f"{value * 1e6:.3g} µs"


def versus(ours, peer):
    """The cells: our time, the peer's, and how many times as fast we are."""
    return duration(ours), duration(peer), f"{peer / ours:.{1 if peer > ours / 10 else 2}f}×"

"""Targets that train on the same rows. Those with gaps or wild values in other rows share no sums."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..data.chunk import Array, Chunk
from ..passes.jobs import MapReduceJob, scramble

MOST_JUDGING = 64  # targets that have a say in what all share, such as a kernel's metric


def judging_numbers(count: int, most: int = MOST_JUDGING) -> Array:
    """Targets from all over."""
    return np.unique(np.linspace(0, count - 1, most).astype(int))


class TargetsDiffer(Exception):
    """These targets cannot be fitted together. Those with equal `labels` may be."""

    def __init__(self, labels: Array):
        self.labels = labels


def require_alike(facts: Array) -> None:
    """`facts` has an entry or a row for each target."""
    if (facts != facts[0]).any():
        raise TargetsDiffer(np.unique(facts, axis=0, return_inverse=True)[1].ravel())


@dataclass(frozen=True, eq=False)
class Patterns(MapReduceJob):
    """For each column of `flags`: a hash of the rows with a weight that it flags, and their count."""

    flags: Callable[[Chunk], Array]
    width: int

    def start(self) -> Array:
        return np.zeros((2, self.width), np.int64)

    def add(self, sums: Array, chunk: Chunk) -> None:
        flags = self.flags(chunk)
        rows = np.flatnonzero(flags.any(axis=1) & (chunk.row_weights() > 0))
        sums[0] += np.einsum("i,ij->j", scramble(rows + chunk.start, 5), flags[rows])
        sums[1] += flags[rows].sum(axis=0)

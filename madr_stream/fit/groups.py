"""Several targets in groups. A group's targets train on the same rows, and have room for their sums."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np

from ..automatic.patterns import MOST_JUDGING, Patterns, TargetsDiffer, judging_numbers
from ..data import Schema
from ..data.chunk import Array, Chunk
from ..data.validation import without
from ..errors import DataError
from ..linalg import even_parts
from ..model.targets import target_names
from ..passes.jobs import MapReduceJob
from ..passes.local import Passes

T = TypeVar("T")


@dataclass(frozen=True)
class Group:
    numbers: Array
    n_lacking: int  # rows that other targets have, and these do not

    def view(self, passes: Passes) -> Passes:
        """The passes with only this group's targets, and with no weight on rows that lack them."""
        passes = _of_targets(passes, self.numbers)
        return passes.viewed(_complete) if passes.dataset.may_lack_targets else passes


def in_groups(
    passes: Passes, schema: Schema, most: int, work: Callable[[Group], T]
) -> Iterator[tuple[Group, T]]:
    """Do the work for groups of at most so many. A group is split where the work raises `TargetsDiffer`."""
    count = passes.shape.n_targets
    patterns, lacking = np.zeros((2, count), np.int64)
    if passes.dataset.may_lack_targets:
        patterns, lacking = passes.run([Patterns(_gaps, count)])[0]
    alike = _by_label(np.arange(count), patterns)
    waiting = deque(part for each in alike for part in even_parts(each, most))
    while waiting:
        numbers = waiting.popleft()
        group = Group(numbers, int(lacking[numbers[0]]))
        try:
            result = work(group)
        except TargetsDiffer as found:
            waiting.extendleft(_by_label(numbers, found.labels))
        except DataError as error:
            if not group.n_lacking:
                raise
            name = target_names(schema, count)[numbers[0]]
            raise DataError(f"the target {name!r} is missing in {group.n_lacking:,} rows: {error}") from None
        else:
            yield group, result


def judging_targets(passes: Passes, most: int = MOST_JUDGING) -> Passes:
    """The passes with evenly spaced targets, whose gaps hold their means. For choices that all share."""
    if (count := passes.shape.n_targets) == 1:
        return passes
    passes = _of_targets(passes, judging_numbers(count, most))
    if not passes.dataset.may_lack_targets:
        return passes
    totals, weights = passes.run([_KnownSums(passes.shape.n_targets)])[0]
    return passes.viewed(partial(_filled, totals / (weights + (weights == 0))))


def _of_targets(passes: Passes, numbers: Array) -> Passes:
    if len(numbers) < passes.shape.n_targets:
        passes = passes.viewed(partial(Chunk.with_targets, numbers=numbers))
        passes.shape = replace(passes.shape, n_targets=len(numbers))
    return passes


def _by_label(numbers: Array, labels: Array) -> list[Array]:
    order = np.argsort(labels, kind="stable")
    return np.split(numbers[order], 1 + np.flatnonzero(labels[order][1:] != labels[order][:-1]))


def _gaps(chunk: Chunk) -> Array:
    return np.isnan(np.asarray(chunk.y)).reshape(chunk.n_rows, -1)


def _complete(chunk: Chunk) -> Chunk:
    lacking = np.asarray(_gaps(chunk).any(axis=1))
    return without(chunk, lacking) if lacking.any() else chunk


def _filled(means: Array, chunk: Chunk) -> Chunk:
    y = np.asarray(chunk.y)
    return replace(chunk, y=np.where(np.isnan(y), means, y))


@dataclass(frozen=True)
class _KnownSums(MapReduceJob):
    """For each target, the sums of weight * y and of the weights, over the rows that have it."""

    count: int

    def start(self) -> Array:
        return np.zeros((2, self.count))

    def add(self, sums: Array, chunk: Chunk) -> None:
        known = ~_gaps(chunk)
        y = np.asarray(chunk.y).reshape(known.shape)
        sums += chunk.row_weights() @ np.array([np.where(known, y, 0), known])

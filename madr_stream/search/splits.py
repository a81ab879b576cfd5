"""Splits that keep rows together: by group, by time, or as copies. Each row is in one of 65,536 blocks.

Blocks are in a random order, or in that of time. Some are held out, and folds share the rest.
"""

import heapq
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from ..data import Chunk, Dataset
from ..data.chunk import Array
from ..errors import DataError, ParameterError
from ..passes.cluster import open_passes
from ..passes.jobs import Broadcast, MapReduceJob, scramble, selected
from ..passes.local import Passes
from .folds import Fold

N_BLOCKS = 1 << 16
_MEMORY_PER_ROW = 8  # so that the blocks' numbers take at most a quarter of it


def _hashed(seed: int, keys: Array) -> Array:
    return (scramble(keys, seed + 0xB10C) % N_BLOCKS).astype(np.uint16)


def _by_place(n_rows: int, row_numbers: Array) -> Array:
    return row_numbers * N_BLOCKS // n_rows


@dataclass(frozen=True, eq=False)
class _Table(Broadcast):
    blocks: Array

    @classmethod
    def of(cls, dataset: Dataset, parts: Iterable[Array]) -> "_Table":
        dataset.resources.require(_MEMORY_PER_ROW * dataset.n_rows, f"splitting {dataset.n_rows:,} rows")
        blocks, start = np.empty(dataset.n_rows, np.uint16), 0
        for part in parts:
            blocks[start : start + len(part)], start = part, start + len(part)
        return cls(blocks)

    def __call__(self, row_numbers: Array) -> Array:
        return self.blocks[row_numbers]


@dataclass(frozen=True, eq=False)
class BlockRows:
    """The selection of some blocks' rows."""

    block_of: Callable[[Array], Array]
    belongs: Array

    def __call__(self, row_numbers: Array) -> Array:
        return self.belongs.take(self.block_of(row_numbers))

    def view(self, chunk: Chunk) -> Chunk:
        return selected(chunk, self)


@dataclass(frozen=True, eq=False)
class Blocks:
    block_of: Callable[[Array], Array]  # from row numbers
    counts: Array  # of each block's rows, without dropped ones
    noun: str  # what is kept together
    in_time: bool = False

    @classmethod
    def at_random(cls, passes: Passes, keys: Callable[[Chunk], Array] | None, seed: int) -> "Blocks":
        """Rows with equal `keys` share a block."""
        block_of: Any = partial(_hashed, seed)
        if keys:
            block_of = _Table.of(passes.dataset, map(block_of, passes.map(keys)))
        return cls._counted(passes.dataset, block_of, "distinct rows")

    @classmethod
    def in_order(cls, dataset: Dataset) -> "Blocks":
        """The rows' order stands for time."""
        return replace(cls._counted(dataset, partial(_by_place, dataset.n_rows), "rows"), in_time=True)

    @classmethod
    def of_labels(cls, dataset: Dataset, groups: Any, seed: int) -> "Blocks":
        labels = np.asarray(groups)
        if labels.shape != (dataset.n_rows,):
            raise ParameterError(f"groups must have one label for each of the {dataset.n_rows:,} rows")
        codes = np.unique(labels.astype(str) if labels.dtype == object else labels, return_inverse=True)[1]
        return cls._counted(dataset, _Table.of(dataset, [_hashed(seed, codes)]), "groups")

    @classmethod
    def of_column(cls, dataset: Dataset, seed: int) -> "Blocks":
        """By the column that the data set's options name. A row without a time counts as the earliest."""
        from ..data.encoding.side import group_hashes, time_pieces

        if name := dataset.options.groups:
            table = _Table.of(dataset, map(partial(_hashed, seed), group_hashes(dataset)))
            return cls._counted(dataset, table, f"groups in {name!r}")
        pieces, step = time_pieces(dataset), -(-dataset.n_rows // (4 * N_BLOCKS))
        sample = np.concatenate([piece.values()[::step].astype(float) for piece in pieces])
        edges = np.unique(sample := np.sort(sample[~np.isnan(sample)]))
        edges = edges if len(edges) < N_BLOCKS else np.unique(sample[:: len(sample) // (N_BLOCKS - 1) + 1])
        times = (np.nan_to_num(piece.values().astype(float), nan=-np.inf) for piece in pieces)
        table = _Table.of(dataset, (edges[1:].searchsorted(each, "right") for each in times))
        return replace(cls._counted(dataset, table, f"times in {dataset.options.time!r}"), in_time=True)

    @classmethod
    def _counted(cls, dataset: Dataset, block_of: Callable[[Array], Array], noun: str) -> "Blocks":
        with open_passes(dataset, dataset.resources) as passes:
            return cls(block_of, passes.run([_Counts(block_of)])[0], noun)

    @property
    def n_rows(self) -> int:
        return int(self.counts.sum())

    def rows(self) -> BlockRows:
        return BlockRows(self.block_of, self.counts > 0)

    def split(self, share: float) -> tuple["Blocks", "Blocks"]:
        """The blocks to train on and those to hold out, which have about this share of the rows."""
        held, used = np.zeros(N_BLOCKS, bool), self._used(2, "--holdout")
        if self.in_time:
            held[self._cuts([1 - share], "--holdout")[0] :] = True
        else:
            wanted = share * self.n_rows
            for block, count in zip(used.tolist(), self.counts[used].tolist(), strict=True):
                if count < 2 * wanted:  # it brings the share nearer
                    held[block], wanted = True, wanted - count
            if held[used].all() == held.any():  # one side is empty
                held[used[self.counts[used].argmin()]] ^= True
        return replace(self, counts=self.counts * ~held), replace(self, counts=self.counts * held)

    def folds(self, count: int) -> list[Fold]:
        """As scikit-learn's TimeSeriesSplit; or as its GroupKFold, where the least fold gets each group."""
        rows, numbers = partial(BlockRows, self.block_of), np.arange(N_BLOCKS)
        if self.in_time:
            cuts = [*self._cuts(np.arange(1, count + 1) / (count + 1), f"cv={count}"), N_BLOCKS]
            return [Fold(rows(numbers < a), rows((a <= numbers) & (numbers < b))) for a, b in pairwise(cuts)]
        used, hands, sizes = self._used(count, f"cv={count}"), 0 * numbers, [(0, k) for k in range(count)]
        for block in used[np.argsort(-self.counts[used], kind="stable")].tolist():
            size, hands[block] = smallest = sizes[0]
            heapq.heapreplace(sizes, (size + int(self.counts[block]), smallest[1]))
        return [Fold(rows(hands != hand), rows(hands == hand), count) for hand in range(count)]

    def _cuts(self, shares: Any, purpose: str) -> list[int]:
        """The blocks before which about these shares of the rows lie. No run between them is empty."""
        used = self._used(len(shares) + 1, purpose)
        before, places = np.cumsum(self.counts[used])[:-1] / self.n_rows, [-1]
        for k, share in enumerate(shares):
            nearest = int(np.abs(before - share).argmin())
            places.append(min(max(nearest, places[-1] + 1), len(before) - len(shares) + k))
        return used[np.add(places[1:], 1)].tolist()

    def _used(self, fewest: int, purpose: str) -> Array:
        if len(used := np.flatnonzero(self.counts)) < fewest:
            raise DataError(f"{purpose} needs at least {fewest} {self.noun}, but has {len(used)} to split")
        return used


@dataclass(frozen=True)
class _Counts(MapReduceJob):
    block_of: Callable[[Array], Array]
    lane_bytes = 8.0 * N_BLOCKS

    def start(self) -> Array:
        return np.zeros(N_BLOCKS, np.int64)

    def add(self, sums: Array, chunk: Chunk) -> None:
        blocks = self.block_of(chunk.row_keys())
        sums += np.bincount(blocks if chunk.dropped is None else blocks[~chunk.dropped], minlength=N_BLOCKS)

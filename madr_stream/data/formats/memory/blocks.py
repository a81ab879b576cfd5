"""Dask arrays and frames as blocks of whole rows.

After a merge, a sort or a shuffle, Dask may order the rows differently in each computation. So the features,
the target and the weights must come from one run of the tasks that they share. Optimising would give each its
own copy of those.
"""

import pickle
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.base import get_scheduler

from ....errors import DataError
from ....system.resources import Resources
from ....system.temporary import ScratchFolder, scratch_space
from ...storage.matrix import read_vector, require_one_for_each_row
from . import vectors
from .order import is_lazy, shuffles, unpaired


def row_blocks(X: Any, y: Any, weights: Any, resources: Resources) -> tuple[list[tuple[Any, ...]], int]:
    """(X, y, weights) for each block, some of them delayed, and about how many bytes X takes.

    y and the weights may be None, or arrays of any library.
    """
    alone = not any(map(is_lazy, (y, weights)))
    if isinstance(X, da.Array):
        X = _whole_rows(sized(X), resources)
        blocks, lengths, nbytes = _delayed(X, alone), X.chunks[0], X.nbytes
    else:
        blocks = _delayed(X, alone)
        lengths = _lengths(blocks)
        nbytes = 8 * sum(lengths) * len(X.columns)
    columns = [_cut(y, "target", lengths, resources), _cut(weights, "weights", lengths, resources)]
    _require_paired(blocks[0], (y, weights), [column[0] for column in columns])
    return list(zip(blocks, *columns, strict=True)), nbytes


def computed_blocks(X: Any, y: Any, weights: Any, resources: Resources) -> Iterator[tuple[Any, ...]]:
    blocks, _ = row_blocks(X, y, weights, resources)
    if not shuffles(blocks[0][0]):
        yield from (dask.compute(*block) for block in blocks)
    elif get_scheduler() in (None, dask.get, dask.threaded.get):
        # In one computation, or each block would come from a shuffle of its own.
        folder = ScratchFolder()
        paths = [Path(folder.path, str(number)) for number in range(len(blocks))]
        dask.compute(*(dask.delayed(_save)(path, *block) for path, block in zip(paths, blocks, strict=True)))
        for path in paths:
            yield pickle.loads(path.read_bytes())
            path.unlink()
    else:  # a client's workers hold the results
        yield from (dask.compute(*block) for block in dask.persist(*blocks))


def computed_whole(*things: Any) -> tuple[Any, ...]:
    """X, y and the weights in memory."""
    parts = [_one_block(each) if is_lazy(each) else each for each in things]
    _require_paired(parts[0], things[1:], parts[1:])
    return tuple(dask.compute(*parts, traverse=False))


def _cut(vector: Any, role: str, lengths: tuple[int, ...], resources: Resources) -> list[Any]:
    """The target or the weights, in blocks of these lengths."""
    if vector is None:
        return [None] * len(lengths)
    if hasattr(vector, "to_dask_array") and _lengths(parts := _delayed(vector)) == lengths:
        return parts
    labels = list(vector.columns) if len(getattr(vector, "columns", ())) > 1 else None
    vector, n_rows = sized(vector), sum(lengths)
    if isinstance(vector, da.Array):
        require_one_for_each_row("X", n_rows, role, vector.shape)
        several = vector.ndim == 2 and vector.shape[1] > 1
        parts = _delayed(vector.rechunk((lengths, -1)) if several else vector.ravel().rechunk((lengths,)))
    else:
        y, weights = (vector, None) if role == "target" else (None, vector)
        (held,) = filter(None, vectors(y, weights, n_rows, resources))
        require_one_for_each_row("X", n_rows, role, held.shape)
        parts = [read_vector(held, *run) for run in pairwise(accumulate(lengths, initial=0))]
    return [dask.delayed(_labelled)(part, labels) for part in parts] if labels else parts


def _require_paired(X: Any, given: Sequence[Any], parts: Sequence[Any]) -> None:
    for name, vector, part in zip(("y", "sample_weight"), given, parts, strict=True):
        if vector is not None and not np.isscalar(vector) and shuffles(X) != shuffles(part):
            raise unpaired(name)


def _delayed(thing: Any, optimize: bool = False) -> list[Any]:
    blocks = thing.to_delayed(optimize_graph=optimize)
    return list(blocks.ravel() if isinstance(thing, da.Array) else blocks)


def _one_block(thing: Any) -> Any:
    whole = sized(thing).rechunk(-1) if isinstance(thing, da.Array) else thing.repartition(npartitions=1)
    return _delayed(whole)[0]


def _lengths(blocks: list[Any]) -> tuple[int, ...]:
    return tuple(dask.compute(*map(dask.delayed(len), blocks)))


def _save(path: Path, *block: Any) -> None:
    with scratch_space():
        path.write_bytes(pickle.dumps(block))


def sized(array: Any) -> Any:
    """A Dask array or series as an array whose blocks have known lengths. Others are left as they are."""
    if hasattr(array, "to_dask_array"):  # its own `lengths` fail where Dask joins partitions of Parquet
        array = array.to_dask_array()
    unknown = isinstance(array, da.Array) and np.isnan(array.size)
    return array.copy().compute_chunk_sizes() if unknown else array


def _labelled(targets: Any, labels: list[Any]) -> Any:
    import pandas

    return pandas.DataFrame(targets, columns=labels)


def _whole_rows(X: Any, resources: Resources) -> Any:
    """Blocks that lie side by side are joined, and cut across so that the result is no larger than needed."""
    if X.ndim != 2:
        raise DataError(f"X must be a 2D array, but its shape is {X.shape}")
    fitting = max(1, resources.memory // (8 * X.dtype.itemsize * max(1, X.shape[1])))
    lengths = []
    for length in X.chunks[0]:
        # Dask computes its own blocks whole, so pieces smaller than one of them would save nothing.
        step = max(fitting, -(-length // X.numblocks[1]))
        lengths += [min(step, length - top) for top in range(0, length, step)] or [0]
    return X.rechunk((tuple(lengths), -1))

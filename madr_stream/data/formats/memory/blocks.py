"""Dask arrays and frames as blocks of whole rows."""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

import dask
import dask.array as da
import numpy as np

from ....errors import DataError
from ....system.resources import Resources
from ...storage.matrix import read_vector, require_one_for_each_row
from . import vectors


def row_blocks(X: Any, y: Any, weights: Any, resources: Resources) -> tuple[list[tuple[Any, ...]], int]:
    """(X, y, weights) for each block, some of them delayed, and about how many bytes X takes.

    y and the weights may be None, or arrays of any library.
    """
    if isinstance(X, da.Array):
        X = _whole_rows(sized(X), resources)
        blocks, lengths, nbytes = list(X.to_delayed().ravel()), X.chunks[0], X.nbytes
    else:
        blocks = X.to_delayed()
        lengths = dask.compute(*map(dask.delayed(len), blocks))
        nbytes = 8 * sum(lengths) * len(X.columns)
    n_rows, columns = sum(lengths), [blocks]
    labels = list(y.columns) if len(getattr(y, "columns", ())) > 1 else None
    y, weights = sized(y), sized(weights)
    held = vectors(_unless_lazy(y), _unless_lazy(weights), n_rows, resources)
    for role, given, vector in zip(("target", "weights"), (y, weights), held, strict=True):
        if given is None:
            columns.append([None] * len(blocks))
            continue
        require_one_for_each_row("X", n_rows, role, (vector or given).shape)
        if vector:
            runs = pairwise(accumulate(lengths, initial=0))
            columns.append([read_vector(vector, start, stop) for start, stop in runs])
        elif given.ndim == 2 and given.shape[1] > 1:
            columns.append(given.rechunk((lengths, -1)).to_delayed().ravel())
        else:
            columns.append(given.ravel().rechunk((lengths,)).to_delayed())
    if labels:
        columns[1] = [dask.delayed(_labelled)(block, labels) for block in columns[1]]
    return list(zip(*columns, strict=True)), nbytes


def computed_blocks(X: Any, y: Any, weights: Any, resources: Resources) -> Iterator[tuple[Any, ...]]:
    return (dask.compute(*block) for block in row_blocks(X, y, weights, resources)[0])


def sized(array: Any) -> Any:
    """A Dask array or series as an array whose blocks have known lengths. Others are left as they are."""
    if hasattr(array, "to_dask_array"):
        return array.to_dask_array(lengths=True)
    unknown = isinstance(array, da.Array) and np.isnan(array.size)
    return array.copy().compute_chunk_sizes() if unknown else array


def _labelled(targets: Any, labels: list[Any]) -> Any:
    import pandas

    return pandas.DataFrame(targets, columns=labels)


def _unless_lazy(array: Any) -> Any:
    return None if isinstance(array, da.Array) else array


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

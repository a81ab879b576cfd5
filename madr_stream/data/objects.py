"""Telling paths, chunks and matrices apart, and opening what is not a file."""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

import numpy as np

from ..errors import DataError
from ..system.resources import Resources
from .dataset import Dataset, common_target_count
from .encoding.decision import encoded, gap_rule
from .formats.memory import array_source, is_dask, with_remedies
from .formats.memory.arrays import is_tree
from .formats.memory.frames import is_query, is_records
from .formats.memory.labels import like_first
from .raw.store import Store
from .raw.table import RawTable, as_raw, detached, joined
from .source import ReadOptions, Schema, Source
from .storage.spool import Spool
from .validation import checked, require_finite

NO_TARGET = "fitting or scoring requires y to be passed, but the target y is None"


def require_own_target(y: Any, sample_weight: Any) -> None:
    if y is not None or sample_weight is not None:
        raise DataError(
            "files, data sets and chunks bring their own target and weights: leave out y and sample_weight, "
            "and give them in open_dataset(X, target=..., weights=...) or in each chunk"
        )


def is_paths(X: Any) -> bool:
    if isinstance(X, list | tuple):
        return bool(X) and all(isinstance(item, str | os.PathLike) for item in X)
    return isinstance(X, str | os.PathLike)


def is_stream(X: Any) -> bool:
    """Whether this is chunks, or a callable that gives them, rather than one matrix."""
    if isinstance(X, list | tuple):
        return bool(X) and _is_matrix(X[0][0] if isinstance(X[0], list | tuple) and X[0] else X[0])
    if isinstance(X, Dataset | Mapping | bytes) or is_paths(X) or is_query(X) or is_tree(X):
        return False
    # Asking the type runs nothing: the shape of a query is a count of its rows.
    if any(hasattr(type(X), name) for name in ("columns", "__array__")) or hasattr(X, "shape"):
        return False
    return callable(X) or isinstance(X, Iterable)


def as_paths(X: Any) -> tuple[Any, Any]:
    """(paths, None) if X is a path or an iterable of them, and else (None, X), with no item consumed."""
    if is_paths(X):
        return X, None
    if is_query(X):
        return None, X
    if (is_stream(X) and not callable(X)) or (len(getattr(X, "shape", ())) == 1 and not is_records(X)):
        items = iter(X)
        head = list(islice(items, 1))
        if is_paths(head):
            return [*head, *items], None
        if items is X:
            return None, chain(head, items)
    return ([], None) if isinstance(X, list | tuple) and not X else (None, X)


def _is_matrix(thing: Any) -> bool:
    if isinstance(thing, list | tuple):
        return bool(thing) and isinstance(thing[0], list | tuple | np.ndarray)
    return len(getattr(thing, "shape", ())) == 2 or is_records(thing)


def is_empty(chunk: Any) -> bool:
    """Whether a matrix, or a tuple that starts with one, has no rows."""
    if isinstance(chunk, list | tuple):
        return not chunk or (isinstance(chunk, tuple) and is_empty(chunk[0]))
    return not is_dask(chunk) and getattr(chunk, "shape", ())[:1] == (0,)


def open_objects(
    X: Any,
    y: Any,
    weights: Any,
    options: ReadOptions,
    resources: Resources,
    model: Schema | None,
    need_target: bool,
) -> Dataset:
    """A data set of anything but files. Chunks and Dask's blocks are read once, into a spool."""
    if is_stream(X):
        require_own_target(y, weights)
        chunks = _chunks(X, need_target, use_target=need_target or model is None)
        source = _spooled(chunks, options, resources, model, check=options.missing in (None, "error"))
        if source is None:
            raise DataError("the chunks hold no rows; a generator can be read only once")
        source.name = "the chunks"
    elif need_target and y is None and not options.target and not is_tree(X):
        raise DataError(NO_TARGET)
    elif is_dask(X):
        from .formats.memory.blocks import computed_blocks

        blocks = (("X", *block) for block in computed_blocks(X, y, weights, resources))
        source = _spooled(blocks, options, resources, model, check=False)
    else:
        source = array_source(X, y, weights, model, resources, "X", options, need_target=need_target)
    if source is None or not source.n_rows:
        shape = (0, source.schema.n_features if source else X.shape[1])
        raise DataError(f"X has 0 sample(s) (shape={shape}) while a minimum of 1 is required.")
    return Dataset(
        encoded([source], options, resources, model, for_any_use=not need_target), resources, options
    )


def _chunks(chunks: Any, need_target: bool, use_target: bool) -> Iterator[tuple[str, Any, Any, Any]]:
    """The name, X, y and weights of each chunk that has rows."""
    for number, item in enumerate(chunks() if callable(chunks) else chunks):
        name = f"chunk {number}"
        packed = isinstance(item, tuple | list) and len(item) > 0 and _is_matrix(item[0])
        if is_empty(item):
            continue
        X, y, weights, *extra = (*item, None, None) if packed else (item, None, None)
        if (need_target and y is None) or len(extra) > 2:
            raise DataError(f"{name} must be (X, y) or (X, y, weights)")
        yield (name, X, y, weights) if use_target else (name, X, None, None)


def _spooled(
    chunks: Iterator[tuple[Any, ...]],
    options: ReadOptions,
    resources: Resources,
    model: Schema | None,
    check: bool,
) -> Source | None:
    """The chunks as one source, or None if they have no rows. With `check`, errors name the chunk."""
    first: Source | None = None
    store, parts, is_table = Store.within(resources), list[RawTable](), False

    def add_spooled() -> None:
        """At the first chunk that needs an encoder, make a raw table of the rows spooled so far."""
        if first and spool.n_rows and not parts:
            parts.append(as_raw(spool.finish("the chunks", first.schema), store, resources))

    with Spool(resources.room) as spool:
        for name, X, y, weights in chunks:
            source = array_source(X, y, weights, model, resources, name, options, store)
            first = first or source
            if source.has_target != first.has_target:
                raise DataError(f"of {name} and the first chunk, only one has a target")
            common_target_count([first, source])
            source = source if model else like_first(source, first.schema)
            is_table |= source.is_table
            check = check and gap_rule(options, is_table, model) == "error" and not options.missing_values
            if source.is_raw or parts:
                add_spooled()
                parts += [detached(as_raw(source, store, resources))] if source.n_rows else []
                continue
            for start, stop in source.runs(resources.chunk_bytes):
                chunk = source.read(start, stop)
                if check:
                    chunk = checked(chunk, source, start)
                    require_finite(chunk, source, start)
                spool.append(chunk)
                source.release(start, stop)
        if parts:
            return with_remedies(joined("X", parts))
        if not first or not spool.n_rows:
            return None
        spooled = spool.finish("X", first.schema)
    spooled.trusted, spooled.is_table = check, is_table
    return with_remedies(spooled)

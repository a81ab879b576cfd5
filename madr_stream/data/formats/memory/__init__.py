"""Arrays, sparse matrices and data frames that the caller holds, as sources."""

import sys
import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from ...._core.checks import first_not_finite
from ....errors import DataError
from ....system.resources import Resources
from ...chunk import Chunk
from ...columns.matching import ColumnFinder, column_order, target_order
from ...columns.roles import needs_raw_columns
from ...columns.selection import Selected
from ...encoding.decision import encoded
from ...raw.store import Store
from ...raw.table import RawTable
from ...source import ReadOptions, Schema, Source, listing
from ...storage.matrix import CsrSource, DenseSource, require_one_for_each_row
from ...storage.stored import FLOAT64, Stored, is_plain, stored
from ...validation import checked, has_nan, require_finite
from ..tables import require_arrow
from .arrays import csr_arrays, is_instance, is_row, is_sparse, is_tree, numbers
from .frames import as_frame, is_query
from .labels import choose_columns, for_model
from .order import is_lazy, require_fixed_order

NO_OPTIONS = ReadOptions()
_RESOURCES = Resources().with_room()


class NotPlain(Exception):
    """Rows that need an encoder, where only plain numbers were asked for."""


def array_source(
    X: Any,
    y: Any,
    weights: Any,
    schema: Schema | None,
    resources: Resources = _RESOURCES,
    name: str = "X",
    options: ReadOptions = NO_OPTIONS,
    store: Store | None = None,
    need_target: bool = False,
) -> Source:
    """The caller's objects, with the raw columns of a model's `schema`. Numbers are read in place."""
    source: Source
    model, schema = schema, schema and schema.raw
    if is_dask(X):  # one chunk; a whole data set goes through `row_blocks`
        from .blocks import computed_whole

        X, y, weights = computed_whole(X, y, weights)
    y, target_names = labelled_targets(y, model, resources)
    if model and schema and schema.feature_names and is_row(X):
        require_arrow(name)
        from .raw import one_row

        X = one_row(X, name, model)
    if is_tree(X):
        from .annotated import tree_source

        given = vectors(y, weights, X.shape[0] if hasattr(X, "shape") else 0, resources)
        source = tree_source(X, given, schema, resources, name, options, need_target)
        source = for_model(source, model) if model else source
    elif is_query(X):
        require_arrow(name)
        from .raw import from_query

        if y is not None or np.ndim(weights):
            require_fixed_order("sample_weight" if y is None else "y", X)
        source = from_query(X, name, options, schema, resources, store or Store.within(resources))
        _attach(source, y, weights, resources)
    elif frame := as_frame(X, name, resources):
        unused = () if schema and schema.feature_names else frame.index_columns
        chosen = choose_columns(name, frame.labels, options, schema, unused)
        _require_features(name, (X.shape[0], chosen.schema.n_features))
        own = [j for j in (*chosen.targets, chosen.weights) if j is not None]
        used = [*(chosen.features or range(len(frame.labels))), *own]
        if frame.is_numeric(used) and not needs_raw_columns(chosen.schema, options):
            values = frame.values(chosen.features)
            target, row_weights = vectors(y, weights, values.shape[0], resources)
            target = frame.values(chosen.targets) if chosen.targets else target
            row_weights = row_weights if chosen.weights is None else frame.values([chosen.weights])
            source = DenseSource(name, chosen.schema, values, target, row_weights)
            source.is_table = True
        else:
            require_arrow(name)
            from .raw import from_frame

            source = from_frame(
                frame, X.shape[0], chosen, options, resources, store or Store.within(resources)
            )
            _attach(source, y, weights, resources)
    elif not (options.features or options.drop or options.target or options.weights):
        source = _matrix_source(X, y, weights, model and model.raw_columns(), resources, name)
    else:
        source = _some_columns(_matrix_source(X, y, weights, None, resources, name), options, schema)
    if target_names and not model:
        source.schema = replace(source.schema, targets=target_names)
    return with_remedies(source)


def labelled_targets(y: Any, model: Schema | None, resources: Resources) -> tuple[Any, tuple[str, ...]]:
    """A frame of several targets as numbers, in a model's order, and their names. Any other y as it is."""
    if y is None or type(y) is np.ndarray and not y.dtype.names:
        return y, ()
    require_fixed_order("y", y)
    frame = as_frame(y.compute() if is_instance(y, "dask.dataframe", "DataFrame") else y, "y", resources)
    if frame is None or len(frame.labels) < 2:
        return y, ()
    names = () if frame.labels == list(range(len(frame.labels))) else tuple(map(str, frame.labels))
    ColumnFinder("y", names).several(names)  # refuses a repeated name
    order = (model and target_order("y", names, model.targets)) or None
    if text := [frame.labels[j] for j in order or range(len(frame.labels)) if not frame.is_numeric([j])]:
        raise DataError(f"y must hold numbers, but these of its columns do not: {listing(text)}")
    return frame.values(order), names


def _attach(table: RawTable, y: Any, weights: Any, resources: Resources) -> None:
    for role, vector in zip(("target", "weights"), vectors(y, weights, table.n_rows, resources), strict=True):
        if vector:
            require_one_for_each_row(table.name, table.n_rows, role, vector.shape)
            table.attach(role, vector)
    if y is not None:
        table.mark_target_gaps(table.missing_values)


def with_remedies(source: Source, call: str = "open_dataset(X") -> Source:
    """Give a source the error messages' advice for Python objects, in place of that for files."""
    target = "target=y, " * source.has_target
    source.missing_remedy = f'fill it in, or skip such rows with {call}, {target}missing="drop")'
    source.no_target = "it has no target; give open_dataset a column's name or an array as target="
    return source


def vectors(y: Any, weights: Any, n_rows: int, resources: Resources) -> tuple[Stored | None, Stored | None]:
    """The target and the weights. One number is the weight of every row."""
    target = None if y is None else _vector(y, "y", resources)
    row_weights = None if weights is None else _vector(weights, "sample_weight", resources)
    if row_weights and not row_weights.shape:
        row_weights = stored(np.broadcast_to(np.asarray(weights, FLOAT64), n_rows))
    return target, row_weights


def is_dask(X: Any) -> bool:
    return is_instance(X, "dask.array", "Array") or is_instance(X, "dask.dataframe", "DataFrame")


def as_chunk(
    X: Any, y: Any = None, sample_weight: Any = None, schema: Schema | None = None, only_plain: bool = False
) -> tuple[Chunk, Schema]:
    """Rows in memory as one fully checked chunk, which may be empty, and their schema.

    Without a schema, they are the start of a stream. Rows of a table that have no target are left out.
    """
    usual = schema and not schema.encoder and not schema.missing_values
    if schema and usual and sample_weight is None and (plain := _plain_chunk(X, y, schema.n_features)):
        return plain, schema
    if only_plain and not usual:
        raise NotPlain
    source = array_source(X, y, sample_weight, schema)
    if y is not None:
        source.missing_remedy = "fill it in, or leave the row out"  # `partial_fit` takes no data set
    if not source.n_rows:
        width = (schema or source.schema).n_features
        return Chunk.dense(np.empty((0, width)), None if y is None else np.empty(0)), schema or source.schema
    chunk = None if source.is_raw else source.read(0, source.n_rows)
    if not (
        usual and chunk and not any(has_nan(part) for part in (chunk.values, chunk.y) if part is not None)
    ):
        if only_plain:
            raise NotPlain
        (source,) = encoded([source], NO_OPTIONS, _RESOURCES, schema, more=True)
        chunk = source.read(0, source.n_rows)
    assert chunk is not None
    chunk = checked(chunk, source, 0)
    require_finite(chunk, source, 0)
    if chunk.dropped is not None:
        chunk = replace(chunk.take(np.flatnonzero(~chunk.dropped)), dropped=None)
    if schema is None and source.schema.fills == () and chunk.n_rows:  # until the first model has means
        return chunk, replace(source.schema, fills=tuple(chunk.values.mean(axis=0, dtype=float).tolist()))
    return chunk, schema or source.schema


def _plain_chunk(X: Any, y: Any, n_features: int) -> Chunk | None:
    """The usual case, in a few microseconds: arrays that need no change and hold no fault."""
    if not (_is_plain(X) and X.shape[1:] == (n_features,) and first_not_finite(X.ravel()) < 0):
        return None
    if y is None:
        return Chunk(X, None, None, n_features)
    if _is_plain(y) and y.shape == X.shape[:1] and first_not_finite(y) < 0:
        return Chunk(X, None, None, n_features, y.astype(FLOAT64, copy=False))
    return None


def _is_plain(array: Any) -> bool:
    return type(array) is np.ndarray and is_plain(array)


def _matrix_source(
    X: Any, y: Any, weights: Any, schema: Schema | None, resources: Resources, name: str
) -> Source:
    values = None if is_sparse(X) else numbers(X, name, resources)
    shape = (values or X).shape
    if values and len(shape) > 2 and (is_instance(X, "h5py", "Dataset") or is_instance(X, "zarr", "Array")):
        shape = shape[0], values.width
    if len(shape) != 2:
        raise DataError(
            f"{name} must be a 2D array, but its shape is {shape}. Reshape your data with "
            "X.reshape(-1, 1) if it is one feature, or X.reshape(1, -1) if it is one row."
        )
    _require_features(name, shape)
    if schema and shape[1] != schema.n_features:
        column_order(name, Schema(shape[1]), schema)
    schema = schema or Schema(shape[1])
    target, row_weights = vectors(y, weights, shape[0], resources)
    if values:
        return DenseSource(name, schema, values, target, row_weights)
    return CsrSource(name, schema, csr_arrays(X, name, resources), target, row_weights)


def _some_columns(source: Source, options: ReadOptions, model: Schema | None) -> Source:
    """Apply `features` and `drop` to a matrix, whose columns are numbered from 0."""
    if options.target or options.weights:
        raise DataError(f"{source.name} has no column names, so give its target and weights as arrays")
    columns = choose_columns(source.name, list(range(source.schema.n_features)), options, None).features or []
    _require_features(source.name, (source.n_rows, len(columns)))
    schema = replace(source.schema, n_features=len(columns))
    if model:
        column_order(source.name, schema, model)
    return Selected(source, model or schema, columns)


def _require_features(name: str, shape: tuple[int, ...]) -> None:
    if not shape[1]:
        raise DataError(f"{name} has 0 feature(s) (shape={shape}) while a minimum of 1 is required.")


def _vector(thing: Any, name: str, resources: Resources) -> Stored:
    if isinstance(thing, Stored):
        return thing
    if is_sparse(thing):
        raise DataError(f"{name} must be dense, not a sparse matrix")
    if is_lazy(thing):
        from .blocks import sized

        require_fixed_order(name, thing)
        thing = sized(thing)
    vector = numbers(thing, name, resources)
    if (
        name == "y"
        and vector.shape[1:] == (1,)
        and "sklearn" in sys.modules
        and not is_instance(thing, "h5py", "Dataset")
    ):
        from sklearn.exceptions import DataConversionWarning

        message = "A column-vector y was passed when a 1d array was expected. Its one column is used."
        warnings.warn(message, DataConversionWarning, stacklevel=2)
    return vector

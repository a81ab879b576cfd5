"""Tables in memory: data frames of any library, and structured arrays."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import repeat
from numbers import Number
from typing import Any

import numpy as np

from ...._core.layout import copy_columns
from ....system.resources import Resources
from ...chunk import Array
from ...columns.roles import index_columns
from ...raw.pieces import LABELS, OBJECTS, TEXT
from ...storage.stored import FLOAT32, FLOAT64, Columns, Stored, float_type, stored
from .arrays import floats, is_instance, is_numeric, numbers, rows_of, unreadable

_OBJECT, _GAP_TYPES = np.dtype(object), ("NoneType", "NAType", "NaTType", "MaskedConstant")
_FEW_VALUES = 1 << 16  # a frame of this size is copied in one call
_QUERIES = (
    ("polars", "LazyFrame"),
    ("duckdb", "DuckDBPyRelation"),
    ("pyarrow", "RecordBatchReader"),
    ("pyarrow.dataset", "Dataset"),
    ("pyarrow.dataset", "Scanner"),
)
_LONG_COLUMNS = 4096  # rows from which a call for each column is quicker than a second copy


class Frame(ABC):
    """Columns with labels, which need not be text."""

    name: str
    labels: list[Any]
    index_columns: Sequence[int] = ()  # a pandas index that became a column: used only if asked for

    @abstractmethod
    def values(self, columns: list[int] | None) -> Stored:
        """These columns, or all, as a matrix. Nulls read as NaN."""

    def is_numeric(self, columns: list[int]) -> bool:
        """Whether `values` can give these columns."""
        return True

    def arrow(self, column: int, start: int, stop: int) -> tuple[Any, str | None]:
        """These cells as an Arrow array, and the form of any text, as for `piece_of`."""
        import pyarrow as pa

        return pa.array(self.values([column]).read(start, stop, FLOAT64).ravel()), None

    def _place(self, column: int) -> str:
        return f"{self.name}, column {self.labels[column]!r},"


def is_frame(X: Any) -> bool:
    """Whether this is a data frame with all its rows in memory."""
    return is_instance(X, "pandas", "DataFrame") or _in_narwhals(X) is not None


def as_frame(X: Any, name: str, resources: Resources) -> Frame | None:
    """X as a `Frame`, or None if it has no labelled columns."""
    if is_instance(X, "pandas", "DataFrame"):
        return _PandasFrame(X, name)
    if is_records(X):
        return _Records(X, name, resources)
    if is_instance(X, "xarray", "DataArray") and X.ndim == 2 and X.dims[1] in X.indexes:
        return _LabelledArray(X, name, resources)
    frame = _in_narwhals(X)
    if frame is None and hasattr(type(X), "columns") and not hasattr(X, "__array__"):
        raise unreadable(X, name)
    return None if frame is None else _NarwhalsFrame(frame, name)


def is_query(X: Any) -> bool:
    """Whether this is a table that gives its rows batch by batch."""
    return any(is_instance(X, *kind) for kind in _QUERIES)


def is_records(X: Any) -> bool:
    return bool(getattr(getattr(X, "dtype", None), "names", None)) and len(X.shape) == 1


def _in_narwhals(X: Any) -> Any:
    if not hasattr(type(X), "columns") or is_instance(X, "dask.dataframe", "DataFrame") or is_query(X):
        return None
    import narwhals.stable.v2 as narwhals

    if is_instance(X, "pyarrow", "RecordBatch"):
        X = sys.modules["pyarrow"].Table.from_batches([X])
    frame = narwhals.from_native(X, pass_through=True)
    return frame if isinstance(frame, narwhals.DataFrame) else None


class _SideBySide(Stored):
    """Columns that are copied into rows as they are read. `parts` gives a run of them, in arrays."""

    copied = True

    def __init__(self, shape: tuple[int, int], types: set[Any], parts: Callable[[int, int], list[Array]]):
        self.shape, self.dtype, self._parts = shape, _common_type(types), parts

    def parts(self, start: int, stop: int) -> list[Array]:
        return self._parts(start, stop)

    def view(self, start: int, stop: int) -> Array:
        out = np.empty((stop - start, self.shape[1]), self.dtype)
        if out.size:
            copy_columns(self._parts(start, stop), out)
        return out


def _common_type(types: set[Any]) -> np.dtype[Any]:
    return np.result_type(FLOAT32, *(float_type(t) if isinstance(t, np.dtype) else FLOAT64 for t in types))


def _holds_numbers(objects: Array) -> bool:
    """Whether Python objects are all numbers or gaps."""
    return all(isinstance(cell, Number | np.bool_) or _is_gap(cell) for cell in objects[:100]) and all(
        issubclass(kind, Number | np.bool_) or kind.__name__ in _GAP_TYPES for kind in set(map(type, objects))
    )


def _is_gap(cell: Any) -> bool:
    return type(cell).__name__ in _GAP_TYPES or (isinstance(cell, float) and cell != cell)


def _from_objects(objects: Array) -> tuple[Any, str]:
    """Objects of several types, such as numbers among text, are read as they would be from a CSV file."""
    import pyarrow as pa

    try:
        array = pa.array(objects, from_pandas=True)
        if not pa.types.is_temporal(array.type) or _are_uniform_times(objects[np.asarray(array.is_valid())]):
            return array, OBJECTS
    except (pa.ArrowException, OverflowError):
        first = next(cell for cell in objects if not _is_gap(cell))
        if isinstance(first, list | tuple | np.ndarray | dict):
            raise
    return pa.array([None if _is_gap(cell) else str(cell) for cell in objects], pa.string()), TEXT


def _are_uniform_times(cells: Array) -> bool:
    """Whether all have one type and no zone. Else Arrow coerces them: 45000 would become a time in 1970."""
    return len(set(map(type, cells))) == 1 and not any(map(getattr, cells, repeat("tzinfo"), repeat(None)))


class _PandasFrame(Frame):
    """Read without Narwhals, which refuses repeated labels and would add much to the cost of one row."""

    def __init__(self, frame: Any, name: str):
        self._frame, self.name, self.labels = frame, name, frame.columns.tolist()
        self._types = frame.dtypes.tolist()

    @cached_property
    def _series(self) -> list[Any]:
        return [column for _, column in self._frame.items()]

    def is_numeric(self, columns: list[int]) -> bool:
        types = {self._types[j] for j in columns}
        if not all(map(is_numeric, types)):
            return False
        objects = (j for j in columns if self._types[j] == _OBJECT) if _OBJECT in types else ()
        return all(_holds_numbers(self._series[j].to_numpy()) for j in objects)

    def arrow(self, column: int, start: int, stop: int) -> tuple[Any, str | None]:
        import pyarrow as pa

        cells = self._series[column].iloc[start:stop]
        if cells.dtype == _OBJECT:
            return _from_objects(cells.to_numpy())
        cells = cells.sparse.to_dense() if hasattr(cells, "sparse") else cells
        cells = cells.dt.to_timestamp() if str(cells.dtype).startswith("period") else cells
        if str(cells.dtype) != "category":
            # pandas 3 gives its type str to the columns that held Python strings before.
            return pa.array(cells, from_pandas=True), OBJECTS if cells.dtype.name == "str" else None
        codes, levels = cells.cat.codes.to_numpy(), cells.cat.categories
        plain = levels.dtype.kind in "fiubM" or levels.inferred_type == "string"
        levels = pa.array(levels if plain else levels.astype(str), from_pandas=True)
        return pa.DictionaryArray.from_arrays(pa.array(codes, mask=codes < 0), levels), LABELS

    def values(self, columns: list[int] | None) -> Stored:
        frame, dtypes = self._frame, self._types
        chosen = range(len(dtypes)) if columns is None else columns
        types = {dtypes[j] for j in chosen}
        if all(isinstance(dtype, np.dtype) and dtype.kind in "fiub" for dtype in types):
            if frame.size < _FEW_VALUES and len(chosen) == len(dtypes):
                values = frame.to_numpy(_common_type(types))
                return stored(values if columns is None else values[:, columns])
            head = frame.iloc[:1]
            if columns is None and np.may_share_memory(head.to_numpy(), head.to_numpy()):
                return stored(frame.to_numpy())  # pandas keeps it as one array
        series = self._series
        arrays = [
            series[j].to_numpy() if isinstance(dtypes[j], np.dtype) else series[j].array for j in chosen
        ]
        others = [
            (k, j) for k, j in enumerate(chosen) if not isinstance(dtypes[j], np.dtype) or dtypes[j] == "O"
        ]

        def parts(start: int, stop: int) -> list[Array]:
            runs = [array[start:stop] for array in arrays]
            for k, j in others:
                objects = isinstance(runs[k], np.ndarray)
                runs[k] = (
                    floats(runs[k], self._place(j)) if objects else runs[k].to_numpy(FLOAT64, na_value=np.nan)
                )
            return runs

        return _SideBySide((len(frame), len(chosen)), types, parts)


class _NarwhalsFrame(Frame):
    def __init__(self, frame: Any, name: str):
        self._frame, self.name, self.labels = frame, name, frame.columns
        metadata = frame.to_native().schema.pandas_metadata if frame.implementation.is_pyarrow() else None
        self.index_columns = index_columns(self.labels, metadata)

    def is_numeric(self, columns: list[int]) -> bool:
        import narwhals.stable.v2 as narwhals

        dtypes = self._frame.schema.dtypes()
        if self._frame.implementation.is_pyarrow():
            from ...raw.arrow_types import is_number

            types = self._frame.to_native().schema.types
            return all(is_number(types[j]) for j in columns)
        others = narwhals.Boolean, narwhals.Object, narwhals.Unknown  # the last is that of nulls alone
        return all(dtypes[j].is_numeric() or dtypes[j] in others for j in columns)

    def arrow(self, column: int, start: int, stop: int) -> tuple[Any, str | None]:
        import pyarrow as pa

        cells = self._frame[start:stop, column].to_arrow()
        return cells, LABELS if pa.types.is_dictionary(cells.type) else None

    def values(self, columns: list[int] | None) -> Stored:
        dtypes = self._frame.schema.dtypes()
        chosen = range(len(dtypes)) if columns is None else columns
        frame = self._frame if columns is None else self._frame[:, columns]

        def parts(start: int, stop: int) -> list[Array]:
            rows = frame[start:stop]
            if stop - start < _LONG_COLUMNS:
                return [floats(rows.to_numpy(), self.name)]
            return [
                floats(c.to_numpy(), self._place(j)) for j, c in zip(chosen, rows.iter_columns(), strict=True)
            ]

        narrow = "Float32 Float16 Int16 UInt16 Int8 UInt8 Boolean".split()  # noqa: SIM905
        types = {FLOAT32 if str(dtypes[j]) in narrow else FLOAT64 for j in chosen}
        return _SideBySide((len(frame), len(chosen)), types, parts)


class _LabelledArray(Frame):
    """An xarray matrix, whose coordinate along the second dimension labels the columns."""

    def __init__(self, array: Any, name: str, resources: Resources):
        self._matrix, self.name = numbers(array, name, resources), name
        self.labels = array.indexes[array.dims[1]].tolist()

    def values(self, columns: list[int] | None) -> Stored:
        return self._matrix if columns is None else Columns([(self._matrix, j) for j in columns])


class _Records(Frame):
    def __init__(self, array: Any, name: str, resources: Resources):
        self._rows, self.name, self.labels = rows_of(array, name, resources), name, list(array.dtype.names)

    def is_numeric(self, columns: list[int]) -> bool:
        def holds_numbers(label: str) -> bool:
            dtype = self._rows.dtype[label]
            return is_numeric(dtype) and (
                dtype != _OBJECT or _holds_numbers(self._rows.view(0, self._rows.shape[0])[label])
            )

        return all(holds_numbers(self.labels[j]) for j in columns)

    def arrow(self, column: int, start: int, stop: int) -> tuple[Any, str | None]:
        import pyarrow as pa

        cells = self._rows.view(start, stop)[self.labels[column]]
        if cells.dtype == _OBJECT:
            return _from_objects(cells)
        if cells.ndim == 2:
            return pa.FixedSizeListArray.from_arrays(cells.ravel(), cells.shape[1]), None
        return pa.array(cells, pa.string() if cells.dtype.kind in "SU" else None), None

    def values(self, columns: list[int] | None) -> Stored:
        rows, dtypes = self._rows, [self._rows.dtype[label] for label in self.labels]
        chosen = range(len(dtypes)) if columns is None else columns

        def parts(start: int, stop: int) -> list[Array]:
            records = rows.view(start, stop)
            return [floats(records[self.labels[j]], self._place(j)) for j in chosen]

        values = _SideBySide((rows.shape[0], len(chosen)), {dtypes[j] for j in chosen}, parts)
        vars(values).update(slow=rows.slow, release=rows.release)
        return values

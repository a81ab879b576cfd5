"""Predictions as Parquet, and input columns beside predictions in text."""

from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from pyarrow import compute as pc

from ..data import Dataset, Span
from ..data.chunk import Array
from ..errors import DataError, ParameterError
from .cells import FORMULA, NUMBER, SPECIAL


class KeptColumns:
    """The columns of --keep, which may be none. `n_marked` counts the cells that got an apostrophe."""

    def __init__(self, dataset: Dataset, outputs: Sequence[str], verbatim: bool):
        self._dataset, self._outputs, self._verbatim, self.n_marked = dataset, outputs, verbatim, 0
        self._schemas = [each.side_schema for each in dataset.sources if each.side_schema is not None]
        self.names: list[str] = self._schemas[0].names if self._schemas else []
        if both := set(self.names) & set(outputs):
            raise ParameterError(f"--keep {min(both)} would give the output two columns of that name")

    def write_parquet(self, file: BinaryIO, parts: Iterable[tuple[Span, Array]]) -> None:
        """Write the kept columns and the results. Each part has a row of results for each output."""
        from pyarrow import parquet

        kept = [self._common_field(k) for k in range(len(self.names))]
        fields = pa.schema([*kept, *((name, pa.float64()) for name in self._outputs)])
        repeating = [field.name for field in kept if field.type == pa.string()]
        with parquet.ParquetWriter(file, fields, use_dictionary=repeating) as writer:
            for span, results in parts:
                columns = [*(self._dataset.side(span).columns if kept else ()), *results]
                writer.write_table(pa.table(columns, fields.names).cast(fields))

    def lines(self, span: Span, results: Any, separator: str) -> Any:
        """Put the kept cells before each line of results."""
        ends = np.append(0, np.flatnonzero(np.frombuffer(results, np.uint8) == ord("\n")) + 1)
        lines = pa.LargeStringArray.from_buffers(len(ends) - 1, pa.py_buffer(ends), pa.py_buffer(results))
        side = self._dataset.side(span)
        cells = [self._cells(self._text(side, k)) for k in range(side.num_columns)]
        joined = pc.binary_join_element_wise(*cells, lines, _large(separator))
        return memoryview(joined.buffers()[2])[: np.frombuffer(joined.buffers()[1], np.int64)[len(joined)]]

    def _common_field(self, k: int) -> Any:
        """Column k's field. It is text where the files disagree beyond the width of their numbers."""
        fields = [schema[k].with_name(self.names[k]) for schema in self._schemas]
        if any(field.metadata != fields[0].metadata for field in fields):
            fields = [field.remove_metadata() for field in fields]
        try:
            return pa.unify_schemas([pa.schema([field]) for field in fields], promote_options="permissive")[0]
        except pa.ArrowException:
            return pa.field(self.names[k], pa.string())

    def _text(self, side: Any, k: int) -> Any:
        try:
            return side.column(k).combine_chunks().cast(pa.large_string())
        except pa.ArrowException:
            kind = side.column(k).type
            raise DataError(
                f"the column {self.names[k]!r} holds {kind}; to keep it, write .parquet"
            ) from None

    def _cells(self, texts: Any) -> Any:
        texts = texts.cast(pa.large_string()).fill_null("")
        if not self._verbatim and (risky := pc.match_substring_regex(texts, FORMULA)).true_count:
            risky = pc.and_not(risky, pc.match_substring_regex(texts, NUMBER))
            self.n_marked += risky.true_count
            texts = pc.if_else(risky, pc.binary_join_element_wise(_large("'"), texts, _large("")), texts)
        if (special := pc.match_substring_regex(texts, SPECIAL)).true_count:
            quote, escaped = _large('"'), pc.replace_substring(texts, '"', '""')
            texts = pc.if_else(special, pc.binary_join_element_wise(quote, escaped, quote, _large("")), texts)
        return texts


def _large(text: str) -> Any:
    return pa.scalar(text, pa.large_string())

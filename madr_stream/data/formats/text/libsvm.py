"""LIBSVM text, parsed once into a spool."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...._core.libsvm import Fault, Parser
from ....errors import DataError
from ....system.resources import MB, Resources
from ...chunk import Array, Chunk
from ...columns.selection import Selected
from ...source import MAX_FEATURES, ReadOptions, Schema, Source, excerpt
from ...storage.spool import Spool
from .lines import NOT_TEXT, Block, Lines

_Parsed = tuple[Block, Parser, int, Fault, Array]  # with the index base and the values
_WEIGHTS = "label:weight"
_MOST_COUNTED = 100_000  # distinct unseen features
_MALFORMED = (  # the first pattern that fits a token explains it
    (".*[\0\ufffd].*", f"cannot be read: {NOT_TEXT}"),
    (r"\d+:[-+]?[\d.]*,\d+([eE][-+]?\d+)?", "has a decimal comma; write numbers with a point"),
    (
        r"[-+\d.]+(,[-+\d.]+)+",
        "has a comma; a row has one label, written with a decimal point; for a table, pass --format csv",
    ),
    (r"[-+\d.eE]+([;|][-+\d.eE]+)+", "is several labels, and a row has one; keep the one to predict"),
    (r"\d+:([-+.]*|[-+\d.]+[eE][-+]?)", "is cut off; a value must follow the colon"),
    (r"-\d+:.*", "has a negative index"),
    (
        r"[-+\d.][-+\d.eE]*",
        "has no colon: a pair is cut off, or this is a dense table, which needs --format csv",
    ),
    (".*:.*", "is not an index:value pair of numbers"),
    (".*", "is neither a numeric label nor an index:value pair; for a table, pass --format csv"),
)


def open_libsvm(
    paths: Sequence[str], options: ReadOptions, schema: Schema | None, resources: Resources
) -> list[Source]:
    """A source for each file, all with one index base and one width. `schema` is a model's."""
    if options.features or options.target or options.weights or options.drop:
        raise DataError(
            f"{paths[0]} is read as LIBSVM text, which has no named columns: "
            "leave out --features, --target, --weights and --drop, or for a table pass --format csv"
        )
    reader = _Reader(options, schema)
    for path in paths:
        with Lines(path, resources) as lines, Spool(resources.room) as spool:
            reader.read(lines, spool)
    return reader.finish()


class _Reader:
    """Reads the files of one data set. Unless told the base, it takes 1 until it meets an index of 0."""

    def __init__(self, options: ReadOptions, model: Schema | None):
        told = model.zero_based if model and options.zero_based is None else options.zero_based
        # A model whose indices start at 1 may only have met no 0. So they are shifted only for a file that
        # is said to be zero-based and of the model's width. In one that is one wider, 0 is a new feature.
        one_based = model and model.zero_based is False and options.n_features != model.n_features
        self._renumber, self._stated_width = bool(one_based and options.zero_based), options.n_features
        self._model, self._told, self._finite = model, told, options.missing != "drop"
        self._base = int(not told)
        self._width = model.n_features + self._renumber if model else options.n_features
        self._most = MAX_FEATURES if model else options.n_features or MAX_FEATURES
        self._lowest, self._highest = int(told is False), self._most - bool(told)
        self._largest, self._has_zero = -1, False
        self._narrow = True
        self._sources: list[Source] = []
        self._parsers: dict[int, Parser] = {}
        self._unseen: set[int] = set()

    def read(self, lines: Lines, spool: Spool) -> None:
        n_weighted = n_doubtful = doubtful_line = 0

        def keep(parsed: _Parsed) -> None:
            nonlocal n_weighted, n_doubtful, doubtful_line
            block, parser, base, fault, values = parsed
            if fault:
                raise lines.error(parser.n_lines, self._explain(fault, block, parser))
            self._settle_base(parser, lines, spool)
            if base != self._base:
                parser.indices[: parser.n_values] += 1
            spool.append(self._chunk(parser, values))
            if parser.n_doubtful and not n_doubtful:
                doubtful_line = lines.line + parser.doubtful_line
            n_weighted += parser.n_weighted
            n_doubtful += parser.n_doubtful
            lines.line += parser.n_lines

        lines.parse(self._parse, keep)
        unexpected = n_weighted < spool.n_rows or (self._model and self._model.weights != _WEIGHTS)
        if n_weighted == n_doubtful > 0 and unexpected:
            raise lines.error(
                doubtful_line - lines.line,
                "the label seems to be missing; start every line with one (0 will do for prediction), "
                "or, if this is label:weight, write the label with a decimal point",
            )
        self._sources.append(spool.finish(lines.name))

    def finish(self) -> list[Source]:
        name = self._sources[0].name
        width = self._width or max(0, self._largest + 1 - self._base)
        if not width and any(source.n_rows for source in self._sources):
            raise DataError(f"{name} has labels, but no index:value pairs")
        if self._model and self._renumber and (self._stated_width or self._largest + 1) != width:
            raise DataError(f"{name}: --zero-based has two readings here; {_two_readings(self._model)}")
        if count := len(self._unseen):
            warnings.warn(
                f"{'at least ' * (count >= _MOST_COUNTED)}{count:,} feature{'s' * (count > 1)} that training "
                f"never saw (past index {width - 1 + self._base}) will count as zero",
                stacklevel=2,
            )
        weights = _WEIGHTS if any(source.has_weights for source in self._sources) else None
        schema = self._model or Schema(width, weights=weights)
        schema = replace(schema, n_features=width, zero_based=not self._base)
        for source in self._sources:
            source.schema, source.trusted, source.convert_helps = schema, True, True
            source.layout = f"LIBSVM text, indices from {self._base}"
        if not (self._model and self._renumber):
            return self._sources
        if self._has_zero:
            warnings.warn(
                "each index is taken to mean the feature that had it in training; "
                "training never saw the index 0, so it counts as zero",
                stacklevel=2,
            )
        return [Selected(each, self._model, shift=-1) if each.n_rows else each for each in self._sources]

    def _parse(self, block: Block) -> _Parsed:
        parser, base = self._parsers.get(block.slot), self._base
        if parser is None or parser.capacity < block.length:
            parser = Parser(len(block.text), self._lowest, self._highest, self._finite)
            self._parsers[block.slot] = parser
        fault = parser.parse(block.text, block.length, base)
        values = parser.values[: parser.n_values]
        if self._narrow:  # counts and one-hot columns are exact in half the bytes
            with np.errstate(over="ignore"):
                narrow = values.astype(np.float32)
            if np.array_equal(narrow, values):
                values = narrow
            else:
                self._narrow = False
        return block, parser, base, fault, values

    def _settle_base(self, parser: Parser, lines: Lines, spool: Spool) -> None:
        self._largest = max(self._largest, parser.largest)
        self._has_zero |= bool(parser.n_values) and parser.smallest == 0
        if self._base and self._has_zero:
            self._base = 0
            spool.shift_indices(1)
            self._sources = [_shifted(source) if source.n_rows else source for source in self._sources]
        width = self._width or MAX_FEATURES
        if self._told is None and not self._base and self._largest >= width:
            raise DataError(
                f"{lines.name}: the indices run from 0 to {self._largest}, more than {width:,} features"
                + ("; pass --zero-based to count the extra ones as zero" if self._model else "")
            )

    def _chunk(self, parser: Parser, values: Array) -> Chunk:
        indices = parser.indices[: parser.n_values]
        indptr, y = parser.indptr[: parser.n_rows + 1], parser.y[: parser.n_rows]
        if self._width and parser.largest - self._base >= self._width:
            known = indices < self._width
            unseen = np.flatnonzero(~known)
            if len(self._unseen) < _MOST_COUNTED:
                self._unseen.update(indices[unseen].tolist())
            values, indices, indptr = values[known], indices[known], indptr - unseen.searchsorted(indptr)
        weights = parser.weights[: parser.n_rows] if parser.n_weighted else None
        return Chunk(values, indices, indptr, 0, y, weights)

    def _explain(self, fault: Fault, block: Block, parser: Parser) -> str:
        if fault == Fault.REPEATED_INDEX:
            return f"the index {parser.repeated_index} is repeated; a row may give each feature once"
        start = parser.fault_offset
        token = block.text[start : min(start + 200, block.length)].splitlines()[0].split(b" ")[0]
        text = token.split(b"\t")[0].decode(errors="replace")
        if fault == Fault.NOT_FINITE:
            cause = "is not a finite number; fill it in, or skip such rows with --missing drop"
        elif fault == Fault.NEGATIVE_WEIGHT:
            cause = "has a negative weight"
        elif fault == Fault.MALFORMED:
            cause = next(cause for pattern, cause in _MALFORMED if re.fullmatch(pattern, text, re.DOTALL))
        elif re.match("0+:", text) and self._lowest:
            cause = f"has the index 0, but {'for this model ' * bool(self._model)}indices start at 1"
            cause += (
                f"; {_two_readings(self._model) if self._model else 'pass --zero-based if they start at 0'}"
            )
        else:
            cause = f"has an index past the limit of {self._most:,} features"
            cause += " that --n-features sets" * (self._most < MAX_FEATURES)
        return f"{excerpt(text)} {cause}"


def _two_readings(model: Schema) -> str:
    """The remedy for a zero-based file and a model whose indices start at 1."""
    return (
        f"pass --zero-based --n-features {model.n_features + 1} if each feature has the index that it had in "
        f"training, or --zero-based --n-features {model.n_features} if each index is one lower"
    )


def _shifted(source: Source) -> Source:
    with Spool() as spool:
        for run in source.runs(MB):
            spool.append(source.read(*run))
            source.release(*run)
        spool.shift_indices(1)
        return spool.finish(source.name)
